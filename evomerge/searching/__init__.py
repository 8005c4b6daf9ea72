"""The schedule of a search: its samplers, races, finalists and budget."""
