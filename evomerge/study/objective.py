"""What a search minimises, and what it must not break."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from evomerge.evaluation import bootstrap
from evomerge.evaluation.paired import Difference, weighted
from evomerge.study.domains import Domain, Group, Terms, terms_part

Rates = Mapping[str, float]
"""Corpus error rates, by domain."""

EVIDENCE = 2.0
"""The standard errors from which a difference counts as more than chance."""

_MOST_DOUBT, _MOST_DOUBT_IN_LIMITS = 0.03, 3
"""No guard is in doubt that is exceeded by more than this, or by more than so many times its limit."""


class GuardVerdict(NamedTuple):
    """The guards that a model exceeds, and those of them whose loss to the rival may be mere chance."""

    broken: list[str]
    in_doubt: list[str]

    @property
    def holds(self) -> bool:
        return not self.broken

    @property
    def may_hold(self) -> bool:
        return self.broken == self.in_doubt


class Objective:
    """The weighted mean that a search minimises, and its guards.

    A part is a domain, its terms or a group, by its name. None stands for all the domains that steer the search.
    """

    def __init__(
        self, domains: Mapping[str, Domain], groups: Mapping[str, Group], aims: Sequence[str] | None, strict: bool
    ) -> None:
        """If it is `strict`, no guard is ever in doubt."""
        self._is_strict = strict
        self.groups = {name: group.domains for name, group in groups.items()}
        terms = {terms_part(name): domain.terms for name, domain in domains.items() if domain.terms}
        self._domain_of = {name: name for name in domains} | {terms_part(d): d for d in domains if domains[d].terms}
        weighed: dict[str, Domain | Terms] = {**{name: one for name, one in domains.items() if one.dev}, **terms}
        self._weights: dict[str | None, Mapping[str, float]] = {
            None: {name: part.weight for name, part in weighed.items() if part.weight},
            **{name: {name: 1.0} for name in self._domain_of},
            **{name: {d: domains[d].weight or 1.0 for d in members} for name, members in self.groups.items()},
        }
        parts: dict[str, Domain | Group | Terms] = {**domains, **terms, **groups}
        self.guards = {name: part.max_regression for name, part in parts.items() if part.max_regression is not None}
        self.guarded = [name for name in domains if any(name in self.members(guard) for guard in self.guards)]
        """The domains that a guard covers."""

        self.is_multiple = bool(aims)
        self.aims = list(aims or (name for name, domain in domains.items() if domain.dev))
        """The parts over which one model dominates another."""

        steering = {*self._weights[None], *self.guards, *self.aims}
        self.steered_by_terms = [self._domain_of[name] for name in terms if name in steering]
        """The domains whose terms have a say."""

    def members(self, part: str | None) -> list[str]:
        """Its domains."""
        return list(dict.fromkeys(self._domain_of[name] for name in self._weights[part]))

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

    def broken_guards(self, rates: Rates, rival: Rates, margins: Mapping[str, float] | None = None) -> dict[str, float]:
        """By how much each is exceeded. A rate exactly at the limit holds, whatever rounding makes of the sum."""
        excess = {
            guard: own + (margins or {}).get(guard, 0) - self.value(rival, guard) - limit
            for guard, limit in self.guards.items()
            if (own := self.mean(rates, guard)) is not None
        }
        return {name: amount for name, amount in excess.items() if amount > 1e-12}

    def judge(self, rates: Rates, rival: Rates, gaps: Mapping[str, Difference]) -> GuardVerdict:
        """`gaps` are the paired differences from the rival.

        Where two standard errors are less than a guard allows, as on any large set, it cannot be in doubt.
        """

        def is_in_doubt(guard: str, excess: float) -> bool:
            limit = self.guards[guard]
            is_near = excess <= min(_MOST_DOUBT, _MOST_DOUBT_IN_LIMITS * limit)
            return is_near and limit + excess < EVIDENCE * self.difference(gaps, guard).standard_error

        broken = self.broken_guards(rates, rival)
        in_doubt = [guard for guard, excess in broken.items() if not self._is_strict and is_in_doubt(guard, excess)]
        return GuardVerdict(list(broken), in_doubt)

    def _weights_of(self, present: Mapping[str, object], part: str | None) -> dict[str, float]:
        return {name: weight for name, weight in self._weights[part].items() if name in present}
