"""The sampler for several objectives: NSGA-II's subset, with offspring that suit a few dozen trials.

The usual operators redraw a coordinate or two from the whole range. Good merges lie close together, and what is between
two of them is mostly good too. So a child lies on the line through two survivors, and takes a step as CMA-ES would.
Like that sampler's, its state follows from the seed and what it was told.
"""

from collections.abc import Sequence

import numpy as np

from evomerge.searching.pareto import Values, best_spread
from evomerge.searching.samplers.cmaes import POPULATION, covariance
from evomerge.study.space import Categorical, Continuous, Dimension, Point

_STEPS = (0.03, 0.07, 0.15)
"""Each child draws one, since a small population cannot learn it."""

_OVERSHOOT = 0.25
_NEW_CHOICE = 0.1


class Nsga2Sampler:
    def __init__(self, seed: int) -> None:
        self._generator = np.random.default_rng(seed)
        self._survivors: list[tuple[Point, Values]] = []

    def tell(self, scored: Sequence[tuple[Point, Values]]) -> None:
        known = [*self._survivors, *scored]
        self._survivors = [known[index] for index in best_spread([values for _, values in known])[:POPULATION]]

    def ask(self, moving: Sequence[Dimension]) -> list[Point]:
        """The next generation. In the other dimensions a child is like its first parent."""
        continuous = [d for d in moving if isinstance(d, Continuous)]
        factor, generator = np.linalg.cholesky(covariance(continuous)), self._generator
        children: list[Point] = []
        for _ in range(POPULATION):
            first, second = self._parent(), self._parent()
            ours, theirs = (np.array([point[d.name] for d in continuous], dtype=float) for point in (first, second))
            between = ours + generator.uniform(-_OVERSHOOT, 1) * (theirs - ours)
            moved = between + generator.choice(_STEPS) * factor @ generator.normal(size=len(continuous))
            child = {**first, **{d.name: float(x) for d, x in zip(continuous, moved.clip(0, 1), strict=True)}}
            for dimension in moving:
                if isinstance(dimension, Categorical) and generator.random() < _NEW_CHOICE:
                    child[dimension.name] = str(generator.choice(dimension.choices))
            children.append(child)
        return children

    def _parent(self) -> Point:
        """The better of two."""
        return self._survivors[self._generator.integers(len(self._survivors), size=2).min()][0]
