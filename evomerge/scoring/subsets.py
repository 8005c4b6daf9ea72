"""The utterances on which candidates are compared."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from evomerge.store.summary import Split

_SMALLEST_SHARE = 4
_DOUBLINGS = 3
"""The pool for screening is the first sample doubled so many times, which bounds what a trial costs on any data."""


@dataclass(frozen=True)
class Subset:
    """Utterances of one split, by domain and index."""

    split: Split
    indices: Mapping[str, list[int]]

    @property
    def keys(self) -> list[tuple[str, int]]:
        return [(domain, index) for domain, indices in self.indices.items() for index in indices]

    def only(self, domains: Sequence[str]) -> "Subset":
        return Subset(self.split, {domain: self.indices[domain] for domain in domains})


class Samples:
    """Growing samples of dev. Each holds the last, and has equal shares of the domains as far as they go."""

    def __init__(self, lengths: Mapping[str, Sequence[int]], size: int, seed: int) -> None:
        """`lengths` are those of the transcripts, and `size` is about that of the first sample."""
        self._lengths = lengths
        self._seed = seed
        self._share = max(size // len(lengths), min(size, _SMALLEST_SHARE))
        self._order = self._drawn({domain: list(range(len(sizes))) for domain, sizes in lengths.items()}, 0)
        self._pool = {domain: order[: self._share << _DOUBLINGS] for domain, order in self._order.items()}
        self.pool = _growing(self._pool, self._share)[-1]
        """The utterances that rounds draw from. Finalists go on from it to all of dev."""

        self.for_finalists = _growing(self._order, self._share << _DOUBLINGS)
        self.for_base = _growing(self._order, 2 * self._share)
        self.check = self.for_base[0]
        """On which a proxy is compared with full decoding."""

    def for_round(self, round_number: int) -> list[Subset]:
        """Up to the whole pool. Each round draws anew, so that the sampler cannot fit a few utterances."""
        return _growing(self._drawn(self._pool, 1 + round_number), self._share)

    def _drawn(self, indices: Mapping[str, list[int]], draw: int) -> dict[str, list[int]]:
        """A clip counts in a corpus rate by its length, and costs less than that. So its chance goes by its length."""
        generator, order = np.random.default_rng([self._seed, draw]), {}
        for domain, own in indices.items():
            # Efraimidis and Spirakis's keys. Empty transcripts come last, so a sample always has a rate.
            with np.errstate(divide="ignore"):
                keys = generator.exponential(size=len(own)) / np.array(self._lengths[domain])[own]
            order[domain] = [own[place] for place in np.argsort(keys, kind="stable")]
        return order


def _growing(order: Mapping[str, list[int]], share: int) -> list[Subset]:
    sample = Subset("dev", {domain: sorted(own[:share]) for domain, own in order.items()})
    return [sample, *_growing(order, 2 * share)] if share < max(map(len, order.values())) else [sample]
