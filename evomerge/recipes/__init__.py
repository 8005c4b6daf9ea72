"""The recipe file: which models to merge, and how."""
