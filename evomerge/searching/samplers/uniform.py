"""Random search, for comparison."""

from collections.abc import Sequence

import numpy as np

from evomerge.searching.samplers.labels import RANDOM
from evomerge.searching.samplers.sampler import POPULATION, Opening, Sampler
from evomerge.searching.trials import Trial
from evomerge.study.space import Categorical, Dimension, Start


class RandomSampler(Sampler):
    """Draws every point uniformly from the space."""

    name = "random"
    probes_first = False

    def __init__(self, dimensions: Sequence[Dimension], opening: Opening, seed: int) -> None:
        super().__init__(dimensions, opening, seed)
        self._generator = np.random.default_rng(seed)

    def ask(self) -> list[Start]:
        return [Start(RANDOM, {d.name: self._draw(d) for d in self.dimensions}) for _ in range(POPULATION)]

    def tell(self, trials: Sequence[Trial]) -> None:
        """It learns nothing."""

    def _draw(self, dimension: Dimension) -> float | str:
        if isinstance(dimension, Categorical):
            return str(self._generator.choice(dimension.choices))
        return self._generator.random()
