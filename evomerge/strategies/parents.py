"""What a merge method works on: one tensor of every input, in chunks, and the model around it."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from evomerge.strategies.operands import Adapted, Operand
from evomerge.tensors.engine import TensorEngine
from evomerge.tensors.low_rank import Change, with_changes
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
    operands: Sequence[Operand]
    base: Operand | None
    grams: Sequence[Tensor | None]
    """For each model, the Gram matrix of its inputs to this weight, if it was calibrated and the layer is linear."""

    directions: Sequence[Change] | None
    """In the place of `grams`, if regmean has been solved once: what each model adds to the base."""

    identities: Sequence[str]
    """For each model, a key for its tensor, its Gram matrix and the base."""

    engine: TensorEngine
    memo: Memo
    whole: "WholeModel"

    def __len__(self) -> int:
        return len(self.operands)

    @property
    def shape(self) -> torch.Size:
        return self.operands[0].shape

    @cached_property
    def stored(self) -> Sequence[Tensor]:
        """On the engine's device, in the models' own dtypes. On the host they are mostly mapped from their files."""
        if any(isinstance(one, Adapted) for one in self.operands):
            return self.engine.spread(lambda one: one.tensor, self.operands)
        return [one.tensor for one in self.operands]

    @property
    def stored_base(self) -> Tensor | None:
        return self.base.tensor if self.base else None

    @property
    def origin(self) -> Operand | None:
        """The matrix from which all inputs differ by an adapter at most, if there is one."""
        inputs = [*self.operands, *filter(None, [self.base])]
        origins = [one.origin if isinstance(one, Adapted) else one for one in inputs]
        is_common = len(inputs) > 1 and len({one.identity for one in origins}) == 1
        is_adapted = any(isinstance(one, Adapted) for one in self.operands) and not isinstance(self.base, Adapted)
        return origins[0] if is_common and is_adapted else None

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
        _ = self.stored, self.stored_base  # Before several threads ask at once.
        self.engine.in_chunks(lambda rows: work(Chunk(self, rows)), self.shape)

    def total(self, term: Callable[[Chunk], Tensor]) -> Tensor:
        """The sum of `term` over the chunks."""
        _ = self.stored, self.stored_base
        return self.engine.total(lambda rows: term(Chunk(self, rows)), self.shape)

    def combined(self, coefficients: Sequence[float]) -> Tensor:
        """base + Σ cτ, or without a base Σ cθ."""
        if origin := self.origin:
            changes = [one.factors if isinstance(one, Adapted) else None for one in self.operands]
            share = 1 if self.base else sum(coefficients)
            return with_changes(self.engine, origin.tensor, share, changes, coefficients)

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

        def cut(model: int, count: int) -> Cut:
            return self.remember(("cut", count), lambda: cut_largest(self.in_one().tau(model), count), model)

        return list(map(cut, counts, counts.values()))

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
