"""Compiled loops over flat float32 arrays. `selection.py` and TIES hold their plain twins, which give the same bits."""

import numpy as np
from numba import njit
from numpy.typing import NDArray

Floats = NDArray[np.float32]

BUCKET_BITS = 15
"""A magnitude's bucket is its bit pattern without these last bits: there are 256 buckets to an octave."""

BUCKETS = 2 ** (31 - BUCKET_BITS)

_BLOCK = 1024
_INFINITY = 0x7F800000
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
def find_bucket(theta: Floats, base: Floats, bucket: int, most: int, first: int) -> tuple[NDArray[np.int64], Floats]:
    """The places, counted from `first`, and the values of the magnitudes in a bucket: `most` at most."""
    places, values, found = np.empty(most, np.int64), np.empty(most, np.float32), 0
    ends = np.empty(2, np.uint32)
    ends[0], ends[1] = bucket << BUCKET_BITS, min(((bucket + 1) << BUCKET_BITS) - 1, _INFINITY)
    low, high = ends.view(np.float32)[0], ends.view(np.float32)[1]
    # They are rare, so they are marked without a branch, and the marks are then read eight at a time.
    marks = np.zeros(_BLOCK, np.uint8)
    words = marks.view(np.uint64)
    for start in range(0, len(base), _BLOCK):
        ours, theirs = theta[start : start + _BLOCK], base[start : start + _BLOCK]
        for i in range(len(ours)):
            magnitude = abs(ours[i] - theirs[i])
            marks[i] = (magnitude >= low) & (magnitude <= high)
        for word in range(len(words)):
            if words[word]:
                for i in range(8 * word, min(8 * word + 8, len(ours))):
                    if marks[i] and found < most:
                        places[found], values[found] = first + start + i, abs(ours[i] - theirs[i])
                        found += 1
    return places[:found].copy(), values[:found].copy()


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
    least, start = thresholds.copy(), 0
    while start < len(base):
        # Each run has one threshold for each model, which lets the compiler take eight entries at a time.
        end = len(base)
        for model in range(len(models)):
            if lasts[model] < start:
                least[model] = np.nextafter(thresholds[model], np.float32(np.inf))
            else:
                end = min(end, lasts[model] + 1)
        for i in range(np.uint64(start), np.uint64(end)):
            origin = base[i]
            total = plus = minus = plus_weight = minus_weight = zero
            for model in range(len(models)):
                tau, weight = models[model][i] - origin, weights[model]
                vote = tau * weight if abs(tau) >= least[model] else zero
                total += vote
                plus += vote if vote > zero else zero
                minus += vote if vote < zero else zero
                plus_weight += weight if vote > zero else zero
                minus_weight += weight if vote < zero else zero
            delta = plus if total >= zero else minus
            divisor = plus_weight if total >= zero else minus_weight
            out[i] = origin + delta / (divisor if normalize & (divisor != zero) else one) * factor
        start = end
