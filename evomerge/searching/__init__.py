"""Studies, the search driver, its sampler and its Ray actors."""
