"""Speech data sets and their audio."""
