"""Compiled loops over flat float32 arrays. `selection.py` and TIES hold their plain twins, which give the same bits.

Importing Numba takes half a second, so this module is imported only for a tensor that is worth it.
"""

import numpy as np
from numba import njit
from numpy.typing import NDArray

Floats = NDArray[np.float32]

BUCKET_BITS = 15
"""A magnitude's bucket is its bit pattern without these last bits: there are 256 buckets to an octave."""

BUCKETS = 2 ** (31 - BUCKET_BITS)

_BLOCK, _GLANCE = 1024, 64
_compiled = njit(nogil=True, cache=True, error_model="numpy")


@_compiled
def count_buckets(theta: Floats, base: Floats, counts: NDArray[np.int64]) -> None:
    """Add the histogram of |θ - base| to `counts`."""
    magnitudes = np.empty(_BLOCK, np.float32)
    bits = magnitudes.view(np.uint32)
    for start in range(0, len(base), _BLOCK):
        ours, theirs = theta[start : start + _BLOCK], base[start : start + _BLOCK]
        for i in range(len(ours)):
            magnitudes[i] = abs(ours[i] - theirs[i])
        for i in range(len(ours)):
            counts[bits[i] >> BUCKET_BITS] += 1


@_compiled
def find_between(theta: Floats, base: Floats, low: float, high: float, most: int) -> tuple[NDArray[np.int64], Floats]:
    """The places and values of the magnitudes in [low, high], of which there are few: `most` at most."""
    places, values = np.empty(most + 1, np.int64), np.empty(most + 1, np.float32)
    low, high, found = np.float32(low), np.float32(high), 0  # type: ignore[assignment]
    for start in range(0, len(base), _GLANCE):
        ours, theirs = theta[start : start + _GLANCE], base[start : start + _GLANCE]
        hit = False
        for i in range(len(ours)):
            magnitude = abs(ours[i] - theirs[i])
            hit |= (magnitude >= low) & (magnitude <= high)
        if hit:
            for i in range(len(ours)):
                magnitude = abs(ours[i] - theirs[i])
                if (magnitude >= low) & (magnitude <= high) and found < most:
                    places[found], values[found] = start + i, magnitude
                    found += 1
    return places[:found], values[:found]


@_compiled
def ties(
    base: Floats,
    models: tuple[Floats, ...],
    thresholds: Floats,
    lasts: NDArray[np.int64],
    weights: Floats,
    normalize: bool,
    scale: float,
    out: Floats,
) -> None:
    """Trim, elect and merge in one pass. A magnitude equal to its threshold is kept up to the index in `lasts`."""
    zero, one, factor = np.float32(0), np.float32(1), np.float32(scale)
    total, plus, minus = np.empty(_BLOCK, np.float32), np.empty(_BLOCK, np.float32), np.empty(_BLOCK, np.float32)
    plus_weight, minus_weight = np.empty(_BLOCK, np.float32), np.empty(_BLOCK, np.float32)
    for start in range(0, len(base), _BLOCK):
        origin, merged = base[start : start + _BLOCK], out[start : start + _BLOCK]
        for i in range(_BLOCK):
            total[i] = plus[i] = minus[i] = plus_weight[i] = minus_weight[i] = zero
        for model in range(len(models)):
            theta, weight, threshold = models[model][start : start + _BLOCK], weights[model], thresholds[model]
            above = np.nextafter(threshold, np.float32(np.inf))
            equals_end = min(max(lasts[model] + 1 - start, 0), len(origin))
            for first, end, least in ((0, equals_end, threshold), (equals_end, len(origin), above)):
                for i in range(np.uint64(first), np.uint64(end)):
                    tau = theta[i] - origin[i]
                    vote = tau * weight if abs(tau) >= least else zero
                    total[i] += vote
                    plus[i] += vote if vote > zero else zero
                    minus[i] += vote if vote < zero else zero
                    plus_weight[i] += weight if vote > zero else zero
                    minus_weight[i] += weight if vote < zero else zero
        for i in range(len(origin)):
            up, down, up_weight, down_weight = plus[i], minus[i], plus_weight[i], minus_weight[i]
            delta, divisor = (up, up_weight) if total[i] >= zero else (down, down_weight)
            merged[i] = origin[i] + delta / (divisor if normalize & (divisor != zero) else one) * factor
