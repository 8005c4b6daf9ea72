"""What a search minimises, and what it must not break."""

from collections.abc import Mapping, Sequence

from evomerge.evaluation import bootstrap
from evomerge.evaluation.paired import Difference, weighted
from evomerge.study.domains import Domain, Group

Rates = Mapping[str, float]
"""Corpus error rates, by domain."""


class Objective:
    """The weighted mean that a search minimises, and its guards.

    A part is a domain or a group, by its name. None stands for all the domains that steer the search.
    """

    def __init__(self, domains: Mapping[str, Domain], groups: Mapping[str, Group], aims: Sequence[str] | None) -> None:
        self.groups = {name: group.domains for name, group in groups.items()}
        self._weights: dict[str | None, Mapping[str, float]] = {
            None: {name: domain.weight for name, domain in domains.items() if domain.dev and domain.weight},
            **{name: {name: 1.0} for name in domains},
            **{name: {d: domains[d].weight or 1.0 for d in members} for name, members in self.groups.items()},
        }
        parts: dict[str, Domain | Group] = {**domains, **groups}
        self.guards = {name: part.max_regression for name, part in parts.items() if part.max_regression is not None}
        self.guarded = [name for name in domains if any(name in self._weights[guard] for guard in self.guards)]
        """The domains that a guard covers."""

        self.is_multiple = bool(aims)
        self.aims = list(aims or (name for name, domain in domains.items() if domain.dev))
        """The parts over which one model dominates another."""

    def members(self, part: str | None) -> list[str]:
        return list(self._weights[part])

    def mean(self, rates: Rates, part: str | None = None) -> float | None:
        """None if none of the rates has any weight, which only test sets can bring about."""
        weights = self._weights_of(rates, part)
        total = sum(rates[name] * weight for name, weight in weights.items())
        return total / sum(weights.values()) if weights else None

    def value(self, rates: Rates, part: str | None = None) -> float:
        """The mean of dev rates."""
        mean = self.mean(rates, part)
        assert mean is not None
        return mean

    def values(self, rates: Rates) -> list[float]:
        """One for each aim."""
        return [self.value(rates, aim) for aim in self.aims]

    def difference(self, differences: Mapping[str, Difference], part: str | None = None) -> Difference:
        """Of two models' means."""
        return weighted(differences, self._weights_of(differences, part))

    def resampled(self, sets: Mapping[str, bootstrap.Resampled], part: str | None = None) -> bootstrap.Resampled | None:
        """The mean of each bootstrap sample."""
        weights = self._weights_of(sets, part)
        return bootstrap.weighted(sets, weights) if weights else None

    def broken_guards(self, rates: Rates, base: Rates, margins: Mapping[str, float] | None = None) -> dict[str, float]:
        """By how much each is exceeded. A rate exactly at the limit holds, whatever rounding makes of the sum."""
        excess = {
            guard: own + (margins or {}).get(guard, 0) - self.value(base, guard) - limit
            for guard, limit in self.guards.items()
            if (own := self.mean(rates, guard)) is not None
        }
        return {name: amount for name, amount in excess.items() if amount > 1e-12}

    def _weights_of(self, present: Mapping[str, object], part: str | None) -> dict[str, float]:
        return {name: weight for name, weight in self._weights[part].items() if name in present}
