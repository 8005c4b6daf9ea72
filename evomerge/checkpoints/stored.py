"""Checkpoints that lie in files: a model folder or a bare file of weights."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from evomerge.checkpoints.checkpoint import Checkpoint, TensorInfo
from evomerge.checkpoints.layout import TIED_NAMES
from evomerge.checkpoints.sources import Source
from evomerge.checkpoints.weight_files import WeightFile
from evomerge.errors import InputError
from evomerge.files import read_json

WEIGHT_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
"""In the order in which Transformers looks for them."""


class StoredCheckpoint(Checkpoint):
    def __init__(self, source: Source) -> None:
        self.label = source.label
        self.folder = source.path if (source.path / "config.json").is_file() else None
        self._source = source

    @cached_property
    def config(self) -> Mapping[str, Any]:
        return read_json(self.folder / "config.json") if self.folder else {}

    @cached_property
    def tensors(self) -> Mapping[str, TensorInfo]:
        held = {name: self._homes[name].tensors[name] for name in sorted(self._homes)}
        return {name: TensorInfo(tuple(tensor.shape), tensor.dtype) for name, tensor in held.items()}

    @cached_property
    def ties(self) -> Mapping[str, str]:
        held = {name: home.tensors[name] for name, home in self._homes.items()}
        ties = {
            second: first
            for second, first in TIED_NAMES.items()
            if first in held and (second not in held or torch.equal(held[second], held[first]))
        }
        # PyTorch files keep tied tensors as views of one storage.
        owners: dict[object, str] = {}
        for name, tensor in sorted(held.items()):
            if name not in ties and tensor.numel():
                owner = owners.setdefault((tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype), name)
                if owner != name:
                    ties[name] = owner
        return ties

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(dict.fromkeys(home.path for home in self._homes.values()))

    def read(self, name: str) -> torch.Tensor:
        name = self.ties.get(name, name)
        return self._homes[name].tensors[name]

    def identity(self, name: str) -> str:
        name = self.ties.get(name, name)
        return f"{self._homes[name].digest}:{name}"

    @cached_property
    def _homes(self) -> dict[str, WeightFile]:
        """The file that holds each tensor."""
        source = self._source
        path = source.path if source.path.is_file() else next(filter(None, map(source.fetch, WEIGHT_NAMES)), None)
        if path is None:
            raise InputError(f"{self.label}: no weights here. Name a model folder or a .safetensors or .pt file.")
        if path.suffix == ".json":
            return self._read_index(path)
        file = WeightFile(path)
        return dict.fromkeys(file.tensors, file)

    def _read_index(self, index: Path) -> dict[str, WeightFile]:
        names = read_json(index).get("weight_map")
        if not isinstance(names, dict) or not all(isinstance(s, str) and Path(s).name == s for s in names.values()):
            raise InputError(f"{index}: `weight_map` must name files in the same folder. Save the model again.")
        shards = {name: WeightFile(self._source.fetch(name) or index.parent / name) for name in set(names.values())}
        for name, shard in names.items():
            if name not in shards[shard].tensors:
                raise InputError(f"{index}: {shard} does not hold {name}. Copy or download the model again.")
        return {name: shards[shard] for name, shard in names.items()}
