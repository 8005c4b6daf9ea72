"""Numerical building blocks of the merge methods."""
