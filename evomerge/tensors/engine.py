"""Precision, chunking, random masks and reductions whose bits depend on neither the threads nor the chunks."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from evomerge.tensors.mapping import release_mapped_pages
from evomerge.tensors.randomness import RandomKey, counted, streamed
from evomerge.tensors.threads import fixed_order, spread

_Result = TypeVar("_Result")

_CHUNK = {"cpu": 2**18, "cuda": 2**24}
"""Entries. On a CPU, what is computed from a chunk stays in the processor's cache."""

_SMALLEST_SHARED = 2**18
"""A smaller tensor is done before a second thread would have woken."""


class TensorEngine:
    """The arithmetic that merge methods share. No operation changes its arguments."""

    def __init__(self, device: str = "cpu", chunk: int | None = None, format: int = 3) -> None:
        """`format` is that of the recipes, which says how their random numbers are made."""
        self.device = device
        self._draw = counted if format > 2 else streamed
        self._chunk = chunk or _CHUNK[device]

    def widen(self, tensor: Tensor) -> Tensor:
        """On the engine's device, in float32, or float64 if it already is."""
        return tensor.to(self.device).to(torch.promote_types(tensor.dtype, torch.float32))

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if self.device != "cpu":
            return torch.empty(shape, dtype=dtype, device=self.device)
        # NumPy asks for huge pages, which are several times cheaper to touch for the first time.
        return torch.from_numpy(np.empty(math.prod(shape) * dtype.itemsize, np.uint8)).view(dtype).view(shape)

    def in_chunks(self, work: Callable[[slice], _Result], shape: Sequence[int]) -> list[_Result]:
        """`work` on runs of rows that cover a tensor of this shape. A vector is one chunk."""
        threads = torch.get_num_threads() if math.prod(shape) >= _SMALLEST_SHARED else 1
        return self.spread(work, _runs(shape, threads * math.ceil(math.prod(shape) / self._chunk / threads)))

    def in_fixed_runs(self, work: Callable[[slice], _Result], shape: Sequence[int]) -> list[_Result]:
        """As `in_chunks`, for sums and products. The runs depend on the shape alone, and so the rounding does too."""
        runs = _runs(shape, math.ceil(math.prod(shape) / _CHUNK[self.device]))
        with fixed_order() if len(runs) == 1 else nullcontext():
            return self.spread(work, runs)

    def total(self, term: Callable[[slice], Tensor], shape: Sequence[int]) -> Tensor:
        """The sum of `term` over runs of rows."""
        terms = self.in_fixed_runs(term, shape)
        return sum(terms[1:], terms[0]).cpu()

    def spread(self, work: Callable[..., _Result], items: Sequence[object]) -> list[_Result]:
        def lightly(item: object) -> _Result:
            release_mapped_pages()
            return work(item)

        return spread(lightly, items) if self.device == "cpu" else list(map(lightly, items))

    def is_finite(self, tensor: Tensor) -> bool:
        if not tensor.is_floating_point() or tensor.numel() == 0:
            return True
        # NaN and infinity both reach the sum, which is the quicker test. So can large finite values.
        return math.isfinite(tensor.sum()) or all(map(math.isfinite, torch.aminmax(tensor)))

    def weighted_sum(self, tensors: Iterable[Tensor], weights: Iterable[float]) -> Tensor:
        # Multiply, then add: a fused multiply-add is used for some entries only, depending on how threads split them.
        terms = (tensor * weight for tensor, weight in zip(tensors, weights, strict=True))
        total = next(terms)
        for term in terms:
            total += term
        return total

    def product(self, a: Tensor, b: Tensor) -> Tensor:
        """In float64."""
        with fixed_order():
            return a.double() @ b.double()

    def solve(self, target: Tensor, system: Tensor) -> Tensor:
        """The X for which X · system = target. The system is symmetric."""
        with fixed_order():
            factor, failed = torch.linalg.cholesky_ex(system)
            # Rounding can leave a Gram matrix just short of positive definite under a very small ridge.
            return (torch.linalg.solve(system, target.T) if failed else torch.cholesky_solve(target.T, factor)).T

    def uniform(self, shape: torch.Size, key: RandomKey, start: int = 0) -> Tensor:
        """The key's own stream of numbers in [0, 1), from the `start`-th on.

        A mask `uniform < p` is nested in those of larger p, so close probabilities give close models.
        """
        return self._draw(shape.numel(), key, start, self.device).view(shape)


def _runs(shape: Sequence[int], count: int) -> list[slice]:
    rows = shape[0]
    count = max(1, min(count, rows)) if len(shape) > 1 else 1
    return [slice(rows * part // count, rows * (part + 1) // count) for part in range(count)]
