"""Embeddings and output heads with their rows put in the order of another vocabulary."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from evomerge.checkpoints.checkpoint import Checkpoint, TensorInfo
from evomerge.checkpoints.family import Companions
from evomerge.checkpoints.views import RowMap, View, borrow
from evomerge.files import hash_values


def token_tensors(model: Checkpoint) -> list[str]:
    """Those with a row for each token."""
    layers = (*model.family.token_layers, *model.family.output_layers)
    ends = tuple(f".{layer}.{kind}" for layer in layers for kind in ("weight", "bias"))
    return [name for name in model.names if f".{name}".endswith(ends)]


@dataclass(frozen=True)
class GivenRow:
    """A row that the recipe chooses: one of some model's, or with no model, zeros."""

    row: int
    force: bool
    """Whether it also replaces the row of a model that has the token."""

    model: Checkpoint | None = None
    source_row: int = 0


@dataclass(frozen=True)
class Alignment:
    """How the token rows of several models map to one vocabulary."""

    row_maps: Mapping[Checkpoint, RowMap]
    donors: Mapping[str, Sequence[Sequence[Checkpoint]]]
    """For each tensor with a row for each token, the groups of models that supply missing rows, the preferred first."""

    given: Sequence[GivenRow]


class Aligned(View):
    """A model whose token rows are in the order of the output's vocabulary."""

    def __init__(
        self,
        origin: Checkpoint,
        alignment: Alignment,
        config: Mapping[str, Any] | None = None,
        companions: Companions | None = None,
    ) -> None:
        super().__init__(origin, config, companions)
        self._alignment = alignment
        self._row_map = alignment.row_maps[origin]
        self._given = [row for row in alignment.given if row.force or self._row_map.picks[row.row] < 0]
        in_order = self._row_map.picks == tuple(range(origin.info(token_tensors(origin)[0]).shape[0]))
        self._moved = {} if in_order and not self._given else alignment.donors

    @cached_property
    def tensors(self) -> Mapping[str, TensorInfo]:
        held = self._origin.tensors.items()
        return {name: self._row_map.resized(info) if name in self._moved else info for name, info in held}

    def read(self, name: str) -> Tensor:
        if name not in self._moved:
            return self._origin.read(name)
        rows, row_maps = self._row_map.apply(self._origin.read(name)), self._alignment.row_maps
        held = borrow(
            rows, self._row_map.held, [[(m, name, row_maps[m]) for m in group] for group in self._moved[name]]
        )
        # The mean row's logit is never the largest, whereas a zero row's may be. NumPy's sum ignores threads.
        if not held.all():
            rows[~held] = torch.as_tensor(rows[held].float().numpy().mean(axis=0, dtype="float64")).to(rows.dtype)
        for given in self._given:
            rows[given.row] = given.model.read(name)[given.source_row] if given.model else 0
        return rows

    def identity(self, name: str) -> str:
        if name not in self._moved:
            return self._origin.identity(name)
        row_maps = self._alignment.row_maps
        donors = [[(model.identity(name), row_maps[model].key) for model in group] for group in self._moved[name]]
        given = [(row.row, row.model and row.model.identity(name), row.source_row) for row in self._given]
        return hash_values(self._origin.identity(name), self._row_map.key, donors, given)
