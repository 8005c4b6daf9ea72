"""The sampler for several objectives: NSGA-II's selection, with offspring that suit a few dozen trials.

The usual operators redraw a coordinate or two from the whole range. Good merges lie close together, and what is between
two of them is mostly good too. So a child lies on the line through two survivors, and takes a step as CMA-ES would.
"""

from collections.abc import Sequence
from itertools import cycle

import numpy as np

from evomerge.searching.pareto import Values, best_spread
from evomerge.searching.samplers.cmaes import covariance, stages
from evomerge.searching.samplers.labels import NSGA_II
from evomerge.searching.samplers.sampler import POPULATION, Opening, Sampler
from evomerge.searching.trials import Trial
from evomerge.study.space import Categorical, Continuous, Dimension, Point, Start, movable

_STEPS = (0.03, 0.07, 0.15)
"""Each child draws one, since a small population cannot learn it."""

_OVERSHOOT = 0.25
_NEW_CHOICE = 0.1


class Nsga2Sampler(Sampler):
    """Each generation moves one stage of the space. In the other dimensions a child is like its first parent."""

    name = "nsga2"

    def __init__(self, dimensions: Sequence[Dimension], opening: Opening, seed: int) -> None:
        super().__init__(movable(dimensions), opening, seed)
        self._stages = cycle(stages(self.dimensions))
        self._generator = np.random.default_rng(seed)
        self._survivors: list[tuple[Point, Values]] = []
        self.tell(opening.trials)

    def tell(self, trials: Sequence[Trial]) -> None:
        """Only trials that ran a whole race count: an estimate from a first sample would often survive by luck."""
        known = [*self._survivors, *((t.point, t.outcome.values) for t in trials if t.outcome and t.outcome.finished)]
        self._survivors = [known[index] for index in best_spread([values for _, values in known])[:POPULATION]]

    def ask(self) -> list[Start]:
        moving = next(self._stages)
        continuous = [d for d in moving if isinstance(d, Continuous)]
        factor, generator = np.linalg.cholesky(covariance(continuous)), self._generator
        children = []
        for _ in range(POPULATION):
            first, second = self._parent(), self._parent()
            ours, theirs = (np.array([point[d.name] for d in continuous], dtype=float) for point in (first, second))
            between = ours + generator.uniform(-_OVERSHOOT, 1) * (theirs - ours)
            moved = between + generator.choice(_STEPS) * factor @ generator.normal(size=len(continuous))
            child = {**first, **{d.name: float(x) for d, x in zip(continuous, moved.clip(0, 1), strict=True)}}
            for dimension in moving:
                if isinstance(dimension, Categorical) and generator.random() < _NEW_CHOICE:
                    child[dimension.name] = str(generator.choice(dimension.choices))
            children.append(Start(NSGA_II, child))
        return children

    def _parent(self) -> Point:
        """The better of two."""
        return self._survivors[self._generator.integers(len(self._survivors), size=2).min()][0]
