"""What a search leaves for its user: the summary, `best/` and exports."""
