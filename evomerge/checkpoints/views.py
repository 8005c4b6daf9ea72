"""Checkpoints that show other checkpoints rearranged. Nothing is copied until a tensor is read."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from evomerge.checkpoints.checkpoint import Checkpoint, LowRank, Storage, TensorInfo
from evomerge.checkpoints.family import Companions
from evomerge.files import hash_values, read_json


class View(Checkpoint):
    """A checkpoint that shows another, with a new config and new companion files if those are given."""

    def __init__(
        self, origin: Checkpoint, config: Mapping[str, Any] | None = None, companions: Companions | None = None
    ) -> None:
        self.label = origin.label
        self.folder = origin.folder
        self._origin = origin
        self._config = config
        self._companions = companions

    @property
    def config(self) -> Mapping[str, Any]:
        return self._origin.config if self._config is None else self._config

    @property
    def tensors(self) -> Mapping[str, TensorInfo]:
        return self._origin.tensors

    @property
    def ties(self) -> Mapping[str, str]:
        return self._origin.ties

    @property
    def files(self) -> tuple[Path, ...]:
        return self._origin.files

    @property
    def stored_as(self) -> Storage:
        return self._origin.stored_as

    def companions(self) -> Companions:
        return self._origin.companions() if self._companions is None else self._companions

    def read(self, name: str) -> Tensor:
        return self._origin.read(name)

    def identity(self, name: str) -> str:
        return self._origin.identity(name)

    def low_rank(self, name: str) -> LowRank | None:
        change = self._origin.low_rank(name)
        return change if change and self.identity(name) == self._origin.identity(name) else None


class Assembled(View):
    """Tensors under new names. `parts` gives each its checkpoint, and the name that it has there."""

    def __init__(
        self,
        origin: Checkpoint,
        parts: Mapping[str, tuple[Checkpoint, str]],
        config: Mapping[str, Any] | None = None,
        companions: Companions | None = None,
    ) -> None:
        super().__init__(origin, config, companions)
        self.parts = parts

    @cached_property
    def tensors(self) -> Mapping[str, TensorInfo]:
        unlisted = self.ties.keys() - self._origin.tensors.keys()
        return {name: model.info(own) for name, (model, own) in sorted(self.parts.items()) if name not in unlisted}

    @cached_property
    def ties(self) -> Mapping[str, str]:
        unmoved = {name for name, part in self.parts.items() if part == (self._origin, name)}
        return {second: first for second, first in self._origin.ties.items() if {second, first} <= unmoved}

    def read(self, name: str) -> Tensor:
        model, own = self.parts[name]
        return model.read(own)

    def identity(self, name: str) -> str:
        model, own = self.parts[name]
        return model.identity(own)


@dataclass(frozen=True)
class RowMap:
    """How a tensor's rows, or columns, lie in a tensor of another size."""

    axis: int
    picks: tuple[int, ...]
    """For each new row, the old one that it is, or -1 if it is none."""

    @cached_property
    def key(self) -> str:
        return hash_values(self.axis, self.picks)

    @cached_property
    def held(self) -> Tensor:
        return torch.tensor(self.picks) >= 0

    def resized(self, info: TensorInfo) -> TensorInfo:
        shape = list(info.shape)
        shape[self.axis] = len(self.picks)
        return TensorInfo(tuple(shape), info.dtype)

    def apply(self, tensor: Tensor) -> Tensor:
        """A new tensor, with zeros in the rows that are not held."""
        row_map = tensor.index_select(self.axis, torch.tensor(self.picks).clamp(min=0))
        row_map.movedim(self.axis, 0)[~self.held] = 0
        return row_map


def borrow(rows: Tensor, held: Tensor, donors: Sequence[Sequence[tuple[Checkpoint, str, RowMap]]]) -> Tensor:
    """Fill the rows that are not `held` with their mean in the first group of `donors` that has them.

    Each donor is a checkpoint, a tensor's name, and that tensor's place in `rows`. Returns which rows are now held.
    """
    for group in donors:
        [wanted] = torch.where(~held)
        total = torch.zeros((len(wanted), *rows.shape[1:]), dtype=torch.promote_types(rows.dtype, torch.float32))
        owners = torch.zeros(len(wanted), dtype=torch.long)
        for model, name, row_map in group:
            if (has := row_map.held[wanted]).any():
                total[has] += model.read(name).movedim(row_map.axis, 0)[torch.tensor(row_map.picks)[wanted[has]]]
                owners += has
        found = owners > 0
        rows[wanted[found]] = (total[found] / owners[found].view(-1, *[1] * (rows.dim() - 1))).to(rows.dtype)
        held = held.index_fill(0, wanted[found], True)
    return held


def read_companion(companions: Companions, name: str) -> dict[str, Any]:
    """A JSON file among them; empty if there is none."""
    content = companions.get(name, b"{}")
    return read_json(content) if isinstance(content, Path) else json.loads(content)


def as_companion(content: Mapping[str, Any]) -> bytes:
    return (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode()
