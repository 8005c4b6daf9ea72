"""The labels that the built-in samplers give their trials, by which a report knows them."""

CMA_ES, CENTRE, NSGA_II, RANDOM = BY_SAMPLERS = ("CMA-ES", "CMA-ES centre", "NSGA-II", "random")
DRAWN, BRED = (CMA_ES, RANDOM), (NSGA_II,)
"""A generation's trials are independent draws, or children of earlier trials."""
