"""Finding the largest entries without sorting them."""

import math
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

_FEW = 256
_HALF = 2**16
"""The number of values that half of a float32's bits can have."""

Remember = Callable[[str, Callable[[], Any]], Any]


@dataclass(frozen=True)
class Cut:
    """Keeps the magnitudes above `threshold`, and those equal to it up to the flat index `last`."""

    threshold: float
    last: int = 2**62

    def keeps(self, values: Tensor, start: int = 0) -> Tensor:
        """For entries that begin at the flat index `start`."""
        magnitudes, split = values.abs().reshape(-1), max(0, self.last + 1 - start)
        kept = torch.cat([magnitudes[:split] >= self.threshold, magnitudes[split:] > self.threshold])
        return kept.view(values.shape)


EVERYTHING, NOTHING = Cut(0.0), Cut(math.inf, -1)


def cut_largest(values: Tensor, count: int) -> Cut:
    """Keeps exactly `count` entries, those of largest magnitude. Among equals the lower flat index wins."""
    if not 0 < count < values.numel():
        return EVERYTHING if count > 0 else NOTHING
    magnitudes = values.abs().reshape(-1)
    if magnitudes.is_cuda:
        last = int(magnitudes.argsort(descending=True, stable=True)[count - 1])
    else:
        last = last_kept(magnitudes.numpy(), count)
    return Cut(float(magnitudes[last]), last)


def last_kept(magnitudes: np.ndarray, count: int) -> int:
    """The index of the `count`-th largest."""
    if len(magnitudes) <= _FEW:
        return int((-magnitudes).argsort(kind="stable")[count - 1])
    # Partitioning is slow among many equal values, and a frozen tensor is all zeros.
    threshold = np.partition(magnitudes, -count)[-count] if np.count_nonzero(magnitudes) >= count else 0
    return int(np.flatnonzero(magnitudes == threshold)[count - np.count_nonzero(magnitudes > threshold) - 1])


Receiver = Callable[[Iterable[Tensor]], None]
Stream = Callable[[Receiver], object]
"""Calls its argument, on any threads, with one piece of each of several long lists of numbers, until all are given."""


def ranked(stream: Stream, ranks: Sequence[Sequence[int]], remember: Remember) -> list[list[float]]:
    """For each list, its float32 values at these positions in rising order, counted from 0.

    It takes two passes and no memory to speak of: one finds the first 16 bits of each value, and one the rest.
    """
    lock = threading.Lock()

    def count(keys: Callable[[int, Tensor], Iterable[Tensor]], sizes: Sequence[int]) -> list[Tensor]:
        totals = [torch.zeros(size, _HALF, dtype=torch.int64) for size in sizes]

        def add(pieces: Iterable[Tensor]) -> None:
            for index, piece in enumerate(pieces):
                for row, some in enumerate(keys(index, piece.float().reshape(-1).view(torch.int32))):
                    found = torch.bincount(some).cpu()
                    with lock:
                        totals[index][row, : len(found)] += found

        stream(add)
        return totals

    # Negative numbers have the upper half of the bit patterns, and fall as these rise.
    rising = torch.cat([torch.arange(_HALF - 1, _HALF // 2 - 1, -1), torch.arange(_HALF // 2)])
    coarse = remember("upper bits", lambda: tuple(count(lambda _, bits: [_upper(bits)], [1] * len(ranks))))
    wanted = [[_locate(own[0], rising, rank) for rank in some] for own, some in zip(coarse, ranks, strict=True)]

    def lower_bits(index: int, bits: Tensor) -> Iterable[Tensor]:
        upper = _upper(bits)
        return (bits[upper == bucket] & (_HALF - 1) for bucket, _ in wanted[index])

    def value(counts: Tensor, bucket: int, rank: int) -> float:
        order = torch.arange(_HALF)
        lower, _ = _locate(counts, order.flip(0) if bucket >= _HALF // 2 else order, rank)
        return float(np.uint32(bucket * _HALF + lower).view(np.float32))

    fine = count(lower_bits, [len(some) for some in ranks])
    return [
        [value(row, *place) for row, place in zip(rows, some, strict=True)]
        for rows, some in zip(fine, wanted, strict=True)
    ]


def _upper(bits: Tensor) -> Tensor:
    return (bits >> 16) & (_HALF - 1)


def _locate(counts: Tensor, order: Tensor, rank: int) -> tuple[int, int]:
    """The bucket that holds a rank, and the rank within it."""
    reached = counts[order].cumsum(0)
    index = int(torch.searchsorted(reached, rank, right=True))
    return int(order[index]), rank - int(reached[index] - counts[order[index]])
