"""Finding the largest entries without sorting them."""

import math
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evomerge.tensors.engine import TensorEngine

_WORTH_COMPILING = 2**16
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
        last = _last_kept(magnitudes.numpy(), count)
    return Cut(float(magnitudes[last]), last)


def is_fusable(tensors: Sequence[Tensor], engine: TensorEngine) -> bool:
    small = tensors[0].numel() < _WORTH_COMPILING
    return engine.device == "cpu" and not small and all(tensor.dtype != torch.float64 for tensor in tensors)


def flat(tensor: Tensor) -> np.ndarray:
    """As the kernels take it."""
    return tensor.float().contiguous().numpy().reshape(-1)


def cut_differences(theta: Tensor, base: Tensor, count: int, engine: TensorEngine, remember: Remember) -> Cut:
    """`cut_largest(theta - base, count)`.

    A histogram, which serves every count, says in which narrow range the cut lies. One pass then finds the few there.
    """
    if not 0 < count < base.numel():
        return EVERYTHING if count > 0 else NOTHING
    if not is_fusable([theta, base], engine):
        return cut_largest(engine.widen(theta) - engine.widen(base), count)
    from evomerge.tensors import kernels

    def histogram() -> tuple[np.ndarray, np.ndarray]:
        """The buckets in use, from the top, and the number of entries down to each."""
        counts: dict[int, np.ndarray] = {}

        def add(rows: slice) -> None:
            own = counts.setdefault(threading.get_ident(), np.zeros(kernels.BUCKETS, np.int64))
            kernels.count_buckets(flat(theta[rows]), flat(base[rows]), own)

        engine.in_chunks(add, base.shape)
        summed = np.sum(list(counts.values()), axis=0)
        used = np.flatnonzero(summed)[::-1]
        return used.astype(np.uint16), summed[used].cumsum()

    buckets, reached = remember("histogram", histogram)
    index = int(np.searchsorted(reached, count))
    above = int(reached[index - 1]) if index else 0
    first = int(buckets[index]) << kernels.BUCKET_BITS
    low, high = np.array([first, first + 2**kernels.BUCKET_BITS - 1], np.uint32).view(np.float32).tolist()
    width, most = base.numel() // len(base), int(reached[index]) - above

    def find(rows: slice) -> tuple[np.ndarray, np.ndarray]:
        ours = flat(theta[rows])
        places, values = kernels.find_between(ours, flat(base[rows]), low, high, min(most, len(ours)))
        return places + rows.start * width, values.copy()

    places, values = map(np.concatenate, zip(*engine.in_chunks(find, base.shape), strict=True))
    if len(values) < most:  # The difference of two finite numbers has overflowed.
        return cut_largest(engine.widen(theta) - engine.widen(base), count)
    last = _last_kept(values, count - above)
    return Cut(float(values[last]), int(places[last]))


def _last_kept(magnitudes: np.ndarray, count: int) -> int:
    threshold = np.partition(magnitudes, -count)[-count]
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
