"""Merge methods, one file for each family."""
