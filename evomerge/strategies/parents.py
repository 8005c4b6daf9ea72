"""What a merge method works on: one tensor of every input, in chunks, and the model around it."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from evomerge.tensors.engine import TensorEngine
from evomerge.tensors.memo import Memo
from evomerge.tensors.selection import Cut, Receiver, cut_largest, ranked

if TYPE_CHECKING:
    from evomerge.tensors.fused import Fused

_Result = TypeVar("_Result")

_WORTH_COMPILING = 2**16
"""Entries of the whole model."""


class Chunk:
    """The same rows of every input, in float32 or wider. A method must not change them."""

    def __init__(self, parents: "Parents", rows: slice) -> None:
        self._parents, self.rows = parents, rows
        self.start = rows.start * parents.shape[1:].numel()
        """The flat index of its first entry."""

    def model(self, index: int) -> Tensor:
        return self._parents.engine.widen(self._parents.stored[index][self.rows])

    def tau(self, index: int) -> Tensor:
        """The task vector. Without a base, the model itself."""
        return self.model(index) if self._parents.stored_base is None else self.model(index) - self.base

    @cached_property
    def base(self) -> Tensor:
        """Zero if there is none."""
        base = self._parents.stored_base
        return torch.zeros_like(self.model(0)) if base is None else self._parents.engine.widen(base[self.rows])

    @cached_property
    def taus(self) -> list[Tensor]:
        return [self.tau(index) for index in range(len(self._parents))]


@dataclass(frozen=True)
class Parents:
    """One tensor, with at least one axis, as each model holds it. `len` is the number of models."""

    name: str
    stored: Sequence[Tensor]
    """In the models' own dtypes, and mostly mapped from their files."""

    stored_base: Tensor | None
    grams: Sequence[Tensor | None]
    """For each model, the Gram matrix of its inputs to this weight, if it was calibrated and the layer is linear."""

    identities: Sequence[str]
    """For each model, a key for its tensor, its Gram matrix and the base."""

    engine: TensorEngine
    memo: Memo
    whole: "WholeModel"

    def __len__(self) -> int:
        return len(self.stored)

    @property
    def shape(self) -> torch.Size:
        return self.stored[0].shape

    def in_one(self) -> Chunk:
        return Chunk(self, slice(0, self.shape[0]))

    def map(self, rule: Callable[[Chunk], Tensor], dtype: torch.dtype | None = None) -> Tensor:
        """A tensor of their shape, made a few rows at a time and on several threads. A vector is one chunk."""
        inputs = [*self.stored, *([] if self.stored_base is None else [self.stored_base])]
        widest = reduce(torch.promote_types, (tensor.dtype for tensor in inputs), torch.float32)
        result = self.engine.empty(self.shape, dtype or widest)
        self.visit(lambda chunk: result[chunk.rows].copy_(rule(chunk)))
        return result

    def visit(self, work: Callable[[Chunk], object]) -> None:
        self.engine.in_chunks(lambda rows: work(Chunk(self, rows)), self.shape)

    def total(self, term: Callable[[Chunk], Tensor]) -> Tensor:
        """The sum of `term` over the chunks."""
        return self.engine.total(lambda rows: term(Chunk(self, rows)), self.shape)

    def combined(self, coefficients: Sequence[float]) -> Tensor:
        """base + Σ cτ, or without a base Σ cθ."""

        def combine(chunk: Chunk) -> Tensor:
            summed = self.engine.weighted_sum(map(chunk.tau, range(len(self))), coefficients)
            return summed if self.stored_base is None else chunk.base + summed

        return self.map(combine)

    def inner_products(self) -> Tensor:
        """⟨τᵢ, τⱼ⟩ in float64."""

        def products(chunk: Chunk) -> Tensor:
            rows = torch.stack(chunk.taus).flatten(1).double()
            return rows @ rows.T

        return self.remember("inner products", lambda: self.total(products))

    @cached_property
    def fused(self) -> "Fused | None":
        """The compiled loops, where they apply and pay."""
        if self.stored_base is None or self.engine.device != "cpu" or self.whole.size() < _WORTH_COMPILING:
            return None
        if any(tensor.dtype == torch.float64 for tensor in (self.stored_base, *self.stored)):
            return None
        from evomerge.tensors.fused import Fused

        return Fused(self.stored_base, self.stored, self.engine)

    def largest(self, counts: Mapping[int, int]) -> list[Cut]:
        """For each of these models, what keeps that many entries of its task vector."""
        if self.fused:
            return self.fused.cuts(counts, lambda model, compute: self.remember("histogram", compute, model))
        return [cut_largest(self.in_one().tau(model), count) for model, count in counts.items()]

    def remember(self, key: Hashable, compute: Callable[[], _Result], model: int | None = None) -> _Result:
        """What depends on `key` and the parents alone, or on one of them and the base. A search keeps it for later."""
        return self.memo.get((key, *(self.identities if model is None else [self.identities[model]])), compute)


@dataclass(frozen=True)
class WholeModel:
    """All the tensors that one entry of a recipe merges, for methods whose statistics span them."""

    tensors: Callable[[], Iterator[Parents]]
    size: Callable[[], int]
    """The number of entries."""

    identity: Callable[[], str]
    memo: Memo
    found: dict[Hashable, Any]
    """What the tensors of this one merge have asked for."""

    def ranked(
        self, key: Hashable, values: Callable[[Chunk], Iterable[Tensor]], ranks: Sequence[Sequence[int]]
    ) -> list[list[float]]:
        """`values` gives some lists of numbers, and `key` names them. Returns each list's values at its `ranks`.

        Ranks count from 0, in rising order, over the whole model.
        """

        def stream(add: Receiver) -> None:
            for parents in self.tensors():
                parents.visit(lambda chunk: add(values(chunk)))

        def remember(name: Hashable, compute: Callable[[], _Result]) -> _Result:
            return self.memo.get((name, key, self.identity()), compute)

        if (asked := (key, *map(tuple, ranks))) not in self.found:
            self.found[asked] = remember(asked, lambda: ranked(stream, ranks, remember))
        return self.found[asked]
