"""A candidate and a subset of the data become error counts, from the store or from the workers."""
