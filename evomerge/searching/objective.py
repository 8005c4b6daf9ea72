"""What a search minimises, what it must not break, and the sample on which it screens."""

from collections.abc import Mapping, Sequence

import numpy as np

from evomerge.searching.study import Domain

Rates = Mapping[str, float]
"""Corpus error rates, by domain."""

_SMALLEST_SHARE = 4
_GUARD_PENALTY = 0.5
"""Mild, because on a sample a single word can break a guard that the whole dev set would hold."""


class Objective:
    def __init__(self, domains: Mapping[str, Domain]) -> None:
        self._weights = {name: domain.weight for name, domain in domains.items() if domain.dev and domain.weight}
        self._guards = {name: d.max_regression for name, d in domains.items() if d.max_regression is not None}

    def mean(self, rates: Rates) -> float | None:
        """None if none of the rates has any weight, which only test sets can bring about."""
        weights = {name: weight for name, weight in self._weights.items() if name in rates}
        return (
            sum(rates[name] * weight for name, weight in weights.items()) / sum(weights.values()) if weights else None
        )

    def value(self, rates: Rates) -> float:
        """The mean of dev rates."""
        mean = self.mean(rates)
        assert mean is not None
        return mean

    def broken_guards(self, rates: Rates, base: Rates) -> dict[str, float]:
        """By how much each is exceeded. A rate exactly at the limit holds, whatever rounding makes of the sum."""
        excess = {name: rates[name] - base[name] - limit for name, limit in self._guards.items() if name in rates}
        return {name: amount for name, amount in excess.items() if amount > 1e-12}

    def penalised(self, rates: Rates, base: Rates) -> float:
        return self.value(rates) + _GUARD_PENALTY * sum(self.broken_guards(rates, base).values())


def draw_sample(lengths: Mapping[str, Sequence[int]], size: int, seed: int) -> dict[str, list[int]]:
    """An equal share of about `size` utterances from each domain, given the lengths of their transcripts.

    A clip costs nearly the same to decode however long it is, and counts in a corpus rate by its length. So it is
    drawn with a probability in proportion to its length.
    """
    generator = np.random.default_rng(seed)
    share = max(size // len(lengths), min(size, _SMALLEST_SHARE))
    sample = {}
    for domain, sizes in lengths.items():
        # Efraimidis and Spirakis's keys. Empty transcripts come last, so the sample always has a rate.
        with np.errstate(divide="ignore"):
            keys = generator.exponential(size=len(sizes)) / np.array(sizes)
        sample[domain] = sorted(np.argsort(keys, kind="stable")[:share].tolist())
    return sample
