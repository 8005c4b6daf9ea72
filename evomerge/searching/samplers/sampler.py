"""The plug-in point at which points are proposed."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import ClassVar

from evomerge.config.plugins import SAMPLERS, Plugin
from evomerge.errors import InputError
from evomerge.searching.trials import Trial
from evomerge.study.space import Continuous, Dimension, Point, Start

POPULATION = 8
"""The size of a generation of the built-in samplers."""


@dataclass(frozen=True)
class Opening:
    """What a search has tried before its sampler takes over."""

    starts: Sequence[Trial]
    """The trials of the starting points."""

    trials: Sequence[Trial]
    """Those, and the trials of the probes."""

    best: Point
    """The point to go on from."""

    is_refitted: bool = False
    """Whether the trials to come get a refit's corrections. Those suit only merges like the one that it corrected."""


class Sampler(Plugin):
    """Proposes a search's points, a round at a time, and is told how they did.

    What it asks must follow from the seed and from what it was told. Nothing of it is stored: a resumed search makes a
    new one, and tells it the stored trials again.
    """

    plugin_group = SAMPLERS
    probes_first: ClassVar[bool] = True
    """Whether the space's probes are tried before it."""

    def __init__(self, dimensions: Sequence[Dimension], opening: Opening, seed: int) -> None:
        self.dimensions = dimensions
        self.opening = opening
        self.seed = seed

    @abstractmethod
    def ask(self) -> Sequence[Start]:
        """The next round, whose points race side by side. Each has every dimension. An empty round ends the search."""

    def upcoming(self) -> Sequence[Start]:
        """After `ask`, what the round after will hold whatever it is told. Idle workers begin on that."""
        return ()

    @abstractmethod
    def tell(self, trials: Sequence[Trial]) -> None:
        """One for each point asked, in their order. A lower `value` is better, and a failed trial has None."""


def checked(sampler: Sampler, starts: Sequence[Start], dimensions: Sequence[Dimension]) -> list[Start]:
    """What a sampler has asked for, as plain values that lie in the space."""

    def value(start: Start, dimension: Dimension) -> float | str:
        given = start.point.get(dimension.name)
        if isinstance(dimension, Continuous) and isinstance(given, Real) and 0 <= float(given) <= 1:
            return float(given)
        if not isinstance(dimension, Continuous) and given in dimension.choices:
            return dimension.choices[dimension.choices.index(given)]
        allowed = "a number from 0 to 1" if isinstance(dimension, Continuous) else f"one of {dimension.choices}"
        raise InputError(f"the sampler {sampler.name} gives {dimension.name} the value {given!r}. Make it {allowed}.")

    starts = list(starts)
    if not all(isinstance(start, Start) for start in starts):
        raise InputError(f"the sampler {sampler.name} must return a list of `Start(label, point)` from `ask`.")
    return [Start(start.label, {d.name: value(start, d) for d in dimensions}) for start in starts]
