"""What proposes a search's points."""
