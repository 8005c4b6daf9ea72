"""Precision, selection, random masks and reductions whose bits do not depend on the number of threads."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from evomerge.files import hash_values


@contextmanager
def fixed_order() -> Iterator[None]:
    """Run sums and matrix products on one thread: threads change the order of additions, and so the last bit."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class TensorEngine:
    """The arithmetic that merge methods share. No operation changes its arguments."""

    def __init__(self, device: str = "cpu") -> None:
        self._device = device

    def widen(self, tensor: Tensor) -> Tensor:
        """On the engine's device, in float32, or float64 if it already is."""
        return tensor.to(self._device).to(torch.promote_types(tensor.dtype, torch.float32))

    def is_finite(self, tensor: Tensor) -> bool:
        if not tensor.is_floating_point() or tensor.numel() == 0:
            return True
        return all(math.isfinite(extreme) for extreme in torch.aminmax(tensor))  # NaN spreads to both extremes.

    def weighted_sum(self, tensors: Iterable[Tensor], weights: Iterable[float]) -> Tensor:
        # Multiply, then add: a fused multiply-add is used for some entries only, depending on how threads split them.
        terms = (tensor * weight for tensor, weight in zip(tensors, weights, strict=True))
        total = next(terms)
        for term in terms:
            total += term
        return total

    def dot(self, a: Tensor, b: Tensor) -> float:
        with fixed_order():
            return float((a.double() * b.double()).sum())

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

    def l1_norm(self, tensor: Tensor) -> float:
        with fixed_order():
            return float(tensor.abs().sum(dtype=torch.float64))

    def largest(self, tensor: Tensor, count: int) -> Tensor:
        """A mask of exactly `count` entries, those of largest magnitude. Among equals the lower flat index wins."""
        size = tensor.numel()
        if not 0 < count < size:
            return torch.full(tensor.shape, count > 0, device=tensor.device)
        if tensor.is_cuda:
            order = tensor.abs().reshape(-1).argsort(descending=True, stable=True)
            return torch.zeros_like(order, dtype=torch.bool).index_fill_(0, order[:count], True).reshape(tensor.shape)
        magnitudes = tensor.abs().reshape(-1).numpy()
        threshold = np.partition(magnitudes, size - count)[size - count]
        mask = magnitudes > threshold
        mask[np.flatnonzero(magnitudes == threshold)[: count - np.count_nonzero(mask)]] = True
        return torch.from_numpy(mask).reshape(tensor.shape)

    def random_mask(self, shape: torch.Size, probability: float, key: tuple[int | str, ...]) -> Tensor:
        """Each entry is true with `probability`. Masks of one key are nested, so close values give close models."""
        generator = np.random.Generator(np.random.PCG64(int(hash_values(*key), 16)))
        mask = generator.random(shape.numel(), dtype=np.float32) < probability
        return torch.from_numpy(mask).reshape(shape).to(self._device)
