"""What a search minimises, and what it must not break."""

from collections.abc import Mapping

from evomerge.evaluation import bootstrap
from evomerge.evaluation.paired import Difference, weighted
from evomerge.searching.domains import Domain

Rates = Mapping[str, float]
"""Corpus error rates, by domain."""


class Objective:
    def __init__(self, domains: Mapping[str, Domain]) -> None:
        self._weights = {name: domain.weight for name, domain in domains.items() if domain.dev and domain.weight}
        self.guards = {name: d.max_regression for name, d in domains.items() if d.max_regression is not None}

    def mean(self, rates: Rates) -> float | None:
        """None if none of the rates has any weight, which only test sets can bring about."""
        weights = self._weights_of(rates)
        return (
            sum(rates[name] * weight for name, weight in weights.items()) / sum(weights.values()) if weights else None
        )

    def value(self, rates: Rates) -> float:
        """The mean of dev rates."""
        mean = self.mean(rates)
        assert mean is not None
        return mean

    def difference(self, differences: Mapping[str, Difference]) -> Difference:
        """Of two models' means."""
        return weighted(differences, self._weights_of(differences))

    def resampled(self, sets: Mapping[str, bootstrap.Resampled]) -> bootstrap.Resampled | None:
        """Likewise."""
        return bootstrap.weighted(sets, weights) if (weights := self._weights_of(sets)) else None

    def broken_guards(self, rates: Rates, base: Rates) -> dict[str, float]:
        """By how much each is exceeded. A rate exactly at the limit holds, whatever rounding makes of the sum."""
        excess = {name: rates[name] - base[name] - limit for name, limit in self.guards.items() if name in rates}
        return {name: amount for name, amount in excess.items() if amount > 1e-12}

    def _weights_of(self, present: Mapping[str, object]) -> dict[str, float]:
        return {name: weight for name, weight in self._weights.items() if name in present}
