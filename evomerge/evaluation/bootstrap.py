"""95% intervals for the difference between two models' error rates, by a paired bootstrap."""

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri, stdtrit

from evomerge.evaluation.counts import Edits
from evomerge.store.summary import Unit

LEAST_SPEAKERS = 20
_DRAWS = 2000
_TAIL = 0.025
_LEAST_ALIKE = 6
"""Fewer units that all differ alike would give an interval of no width, though a sign test finds nothing in them."""

_PICKS_AT_ONCE = 2**21


@dataclass(frozen=True)
class Resampled:
    """A difference between two error rates, negative if the first is lower, with its bootstrap draws."""

    mean: float
    deviations: NDArray[np.float64] | None
    """From `mean`, in each draw. None for so few utterances that their spread cannot be known."""

    @property
    def interval(self) -> tuple[float, float] | None:
        if self.deviations is None:
            return None
        low, high = self.mean + np.quantile(self.deviations, [_TAIL, 1 - _TAIL])
        return float(low), float(high)


def units(speakers: Sequence[str | None]) -> tuple[Unit, NDArray[np.intp]]:
    """What is resampled, and the number of each utterance's unit. One speaker's errors go together."""
    if None not in speakers and len(set(speakers)) >= LEAST_SPEAKERS:
        return "speakers", np.unique(np.array(speakers), return_inverse=True)[1]
    return "utterances", np.arange(len(speakers))


def resample(first: Sequence[Edits], second: Sequence[Edits], unit_of: NDArray[np.intp], name: str) -> Resampled:
    """The draws follow from the set's `name`, so a figure is the same each time, and two sets are independent."""
    gaps = np.bincount(unit_of, [a.errors - b.errors for a, b in zip(first, second, strict=True)])
    lengths = np.bincount(unit_of, [edits.length for edits in first])
    mean = float(gaps.sum() / max(lengths.sum(), 1))
    count = len(gaps)
    if count < 2:
        return Resampled(mean, None)
    generator = np.random.default_rng(zlib.crc32(ascii(name).encode()))
    step = max(1, _PICKS_AT_ONCE // count)
    picks = (generator.integers(count, size=(min(step, _DRAWS - done), count)) for done in range(0, _DRAWS, step))
    draws = np.concatenate([gaps[some].sum(axis=1) / np.maximum(lengths[some].sum(axis=1), 1) for some in picks])
    if mean and count < _LEAST_ALIKE and np.allclose(draws, mean):
        return Resampled(mean, None)
    # Plain percentiles are too narrow for few units. They take the sample's spread for the true one, as z does for t.
    widening = math.sqrt(count / (count - 1)) * stdtrit(count - 1, _TAIL) / ndtri(_TAIL)
    return Resampled(mean, (draws - mean) * widening)


def weighted(sets: Mapping[str, Resampled], weights: Mapping[str, float]) -> Resampled:
    """Of a weighted mean over independent sets."""
    shares = {name: weight / sum(weights.values()) for name, weight in weights.items()}
    mean = sum(sets[name].mean * share for name, share in shares.items())
    parts = [own * share for name, share in shares.items() if (own := sets[name].deviations) is not None]
    return Resampled(mean, np.sum(parts, axis=0) if len(parts) == len(shares) else None)
