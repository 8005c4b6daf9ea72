"""Dominance among vectors of error rates."""

from collections.abc import Iterator, Sequence

import numpy as np

Values = Sequence[float]


def dominates(first: Values, second: Values) -> bool:
    """No worse anywhere, and better somewhere."""
    return all(a <= b for a, b in zip(first, second, strict=True)) and list(first) != list(second)


def fronts(values: Sequence[Values]) -> Iterator[list[int]]:
    """The indices of those that nothing dominates, then the same among the rest, and so on."""
    left = list(range(len(values)))
    while left:
        front = [one for one in left if not any(dominates(values[other], values[one]) for other in left)]
        yield front
        left = [one for one in left if one not in front]


def best_spread(values: Sequence[Values]) -> list[int]:
    """All indices in NSGA-II's order (Deb et al., 2002): by front, and within one the least crowded first."""
    order = []
    for front in fronts(values):
        room = np.zeros(len(front))
        for column in np.array([values[index] for index in front]).T:
            if span := np.ptp(column):
                ranks = np.argsort(column, kind="stable")
                room[ranks[[0, -1]]] = np.inf
                room[ranks[1:-1]] += (column[ranks[2:]] - column[ranks[:-2]]) / span
        order += [front[place] for place in np.argsort(-room, kind="stable")]
    return order


def clearance(values: Values, spreads: Values, rivals: Sequence[Values]) -> float:
    """By how many spreads all of `values` could worsen before a rival dominates. Negative if one does already."""
    margins = (np.array(rivals) - np.array(values)) / np.maximum(spreads, 1e-9)
    return float(margins.max(axis=1).min())
