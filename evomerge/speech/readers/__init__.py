"""A file for each format in which data sets list their clips."""
