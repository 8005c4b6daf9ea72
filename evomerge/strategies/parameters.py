"""How a merge method declares its parameters. Recipe checks, `evomerge methods` and search spaces all read this."""

import math
from dataclasses import dataclass

Value = float | bool


@dataclass(frozen=True)
class SearchRange:
    """The values of a parameter that a search tries, starting from `centre`."""

    low: float
    centre: float
    high: float
    shrinks: bool = False
    """Divide by √N for N models, which keeps the norm of a sum of unrelated task vectors."""

    log: bool = False
    steps: int | None = None
    """Move in this many steps, for a parameter each of whose values has precomputed results of its own."""

    def at(self, coordinate: float, models: int) -> float:
        """The value for a coordinate in [0, 1]. One half gives the centre."""
        if self.steps:
            coordinate = round(coordinate * self.steps) / self.steps
        if self.log:
            exponents = SearchRange(math.log(self.low), math.log(self.centre), math.log(self.high))
            return math.exp(exponents.at(coordinate, models))
        reach = self.high - self.centre if coordinate > 0.5 else self.centre - self.low
        return (self.centre + (2 * coordinate - 1) * reach) / (math.sqrt(models) if self.shrinks else 1)

    def find(self, value: float, models: int) -> float:
        """The coordinate whose value is nearest."""
        scale = math.log if self.log else float
        low, centre, high = (scale(self.at(coordinate, models)) for coordinate in (0, 0.5, 1))
        gap = scale(max(value, self.low) if self.log else value) - centre
        reach = high - centre if gap > 0 else centre - low
        return min(1.0, max(0.0, 0.5 + gap / reach / 2)) if reach else 0.5


@dataclass(frozen=True)
class Parameter:
    """A setting of a merge method, with its default and its limits."""

    name: str
    meaning: str
    default: Value | None = None
    """None if a recipe must give it. A boolean default makes the parameter a switch."""

    per_model: bool = False
    limits: tuple[float, float] = (-math.inf, math.inf)
    search: SearchRange | None = None
    in_search: Value | None = None
    """What a search sets it to, if it is not searched and its default is there only to agree with other tools."""

    since: int = 1
    """The format of recipes that brought it in. An earlier one has it only if it gives it."""

    @property
    def is_switch(self) -> bool:
        return isinstance(self.default, bool)


LAMBDA = Parameter("lambda", "scale of the merged task vector", 1.0, search=SearchRange(0.3, 1, 2))
RESTRAIN = Parameter("restrain", "depart from the published rule for parents that it would ruin", True, since=2)
