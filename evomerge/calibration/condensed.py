"""Gram matrices that are small enough to keep for a large model: their strongest directions, and a diagonal."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from evomerge.tensors.products import cross_product, linear
from evomerge.tensors.spectra import leading_span

_DIRECTIONS = 256


class Condensed(NamedTuple):
    """The matrix rowsᵀ · rows + diag(rest)."""

    rows: Tensor
    """(directions, inputs)."""

    rest: Tensor

    @classmethod
    def of(cls, gram: Tensor) -> Self:
        return cls._approximating(lambda some: linear(some, gram), gram.diagonal())

    @classmethod
    def of_inputs(cls, x: Tensor) -> Self:
        """Of XᵀX, scaled to a mean diagonal of 1, without computing that."""
        squares = x.square().sum(dim=0)
        scale = 1 / (float(squares.mean()) or 1)
        return cls._approximating(lambda some: cross_product(linear(x, some), x) * scale, squares * scale)

    @classmethod
    def _approximating(cls, times: Callable[[Tensor], Tensor], diagonal: Tensor) -> Self:
        """By Nyström's approximation, which leaves out no more than is there. So the rest is not negative."""
        span = leading_span(times, len(diagonal), _DIRECTIONS, diagonal.device, passes=1)
        seen = times(span)
        energies, axes = torch.linalg.eigh(seen.double() @ span.double().T)
        scales = torch.where(energies > 1e-6 * energies[-1], energies.rsqrt(), 0)
        rows = linear((axes * scales).T.float(), seen.T)
        return cls(rows, (diagonal - rows.square().sum(dim=0)).clamp(min=0))

    @classmethod
    def from_stored(cls, stored: Tensor) -> Self:
        return cls(stored[:-1].float(), stored[-1].float().square())

    @property
    def stored(self) -> Tensor:
        """The rows, and the root of the rest below them. A Gram matrix's mean diagonal is 1, so float16 holds them."""
        return torch.cat([self.rows, self.rest.sqrt()[None]]).half()


Gram = Tensor | Condensed


def whole(gram: Gram) -> Tensor:
    if isinstance(gram, Tensor):
        return gram
    matrix = cross_product(gram.rows, gram.rows)
    matrix.diagonal().add_(gram.rest)
    return matrix


def pooled(terms: Sequence[tuple[Gram, float]]) -> Gram:
    """The weighted sum, which is condensed if all the terms are."""
    thin = [(gram, weight) for gram, weight in terms if isinstance(gram, Condensed)]
    if len(thin) < len(terms):
        first, *others = (whole(gram) * weight for gram, weight in terms)
        return sum(others, first)
    rows = torch.cat([gram.rows * math.sqrt(weight) for gram, weight in thin])
    return Condensed(rows, torch.stack([gram.rest * weight for gram, weight in thin]).sum(dim=0))


def times(rows: Tensor, gram: Gram) -> Tensor:
    """rows · gram, where the rows are."""
    if isinstance(gram, Tensor):
        return linear(rows, gram.to(rows))
    own = gram.rows.to(rows)
    return linear(rows, own) @ own + rows * gram.rest.to(rows)


def condensed_bytes(inputs: int) -> int:
    return 2 * inputs * (min(inputs, _DIRECTIONS) + 1)
