"""Which coordinates of the space affected the trials' results.

A sampler drifts, and so does the incumbent, so over a whole run every coordinate correlates with the error rate. Within
one generation the differences are random draws, judged on the same utterances. So only those are compared.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtr

from evomerge.searching.samplers.labels import BRED, DRAWN
from evomerge.searching.trials import Trial

_SIGNIFICANCE = 0.05
_LEAST_FREEDOM = 4


@dataclass(frozen=True)
class Importance:
    """How one coordinate, or one choice written as `NAME = CHOICE`, went with the trials' results."""

    name: str
    correlation: float
    """With the trials' ranks. Positive if more of it goes with more errors."""

    trials: int
    p_value: float
    is_testable: bool
    """Not among bred trials, in which a coordinate may only have come along with one that matters."""

    is_clear: bool
    """Even allowing for the number of coordinates."""


def importances(trials: Sequence[Trial]) -> list[Importance]:
    """The most significant first."""
    generations = defaultdict(list)
    for trial in trials:
        if trial.candidate.label in DRAWN + BRED and trial.outcome and trial.round is not None:
            generations[trial.round].append(trial)
    pairs = defaultdict(list)
    for generation in generations.values():
        values = np.array([trial.value for trial in generation])
        ranks = np.sign(values[:, None] - values).sum(axis=1)
        for name, column in _columns(generation):
            if np.ptp(column):
                pairs[name].append((column - column.mean(), ranks))
    found = []
    for name, parts in pairs.items():
        x, y = (np.concatenate(side) for side in zip(*parts, strict=True))
        if (freedom := len(x) - len(parts) - 1) >= _LEAST_FREEDOM:
            r = float(x @ y / math.sqrt((x @ x) * (y @ y))) if y.any() else 0.0
            t = abs(r) * math.sqrt(freedom / max(1 - r * r, 1e-12))
            found.append((name, r, len(x), 2 * float(stdtr(freedom, -t))))
    is_testable = not any(trial.candidate.label in BRED for trial in trials)
    found.sort(key=lambda one: one[3])
    return [
        Importance(*one, is_testable, is_clear=is_testable and one[3] * len(found) < _SIGNIFICANCE) for one in found
    ]


def _columns(generation: Sequence[Trial]) -> Iterator[tuple[str, np.ndarray]]:
    for name, first in generation[0].point.items():
        column = np.array([trial.point[name] for trial in generation])
        if isinstance(first, str):
            yield from ((f"{name} = {choice}", (column == choice).astype(float)) for choice in np.unique(column))
        else:
            yield name, column
