"""Checkpoints that lie in files: a model folder or a bare file of weights."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch

from evomerge.checkpoints.checkpoint import Checkpoint, Storage, TensorInfo
from evomerge.checkpoints.config_file import read_model_config
from evomerge.checkpoints.espnet_config import config_beside
from evomerge.checkpoints.folders import find_tensors
from evomerge.checkpoints.layout import TIED_NAMES
from evomerge.checkpoints.openai_whisper import transformers_config, transformers_names
from evomerge.checkpoints.sources import Source
from evomerge.checkpoints.spellings import standard, unwrapped
from evomerge.checkpoints.weight_files import WeightFile
from evomerge.errors import InputError


class _Home(NamedTuple):
    file: WeightFile
    key: str
    """The tensor's name in the file."""

    spelling: str
    """Its name in what is written from this checkpoint."""

    def read(self) -> torch.Tensor:
        return self.file.tensors[self.key]


class StoredCheckpoint(Checkpoint):
    """Its tensors have their standard names; `stored_as` keeps those of the files."""

    def __init__(self, source: Source) -> None:
        self.label = source.label
        self.folder = source.path if (source.path / "config.json").is_file() else None
        self.source = source

    @cached_property
    def config(self) -> Mapping[str, Any]:
        if self.folder:
            return read_model_config(self.folder / "config.json")
        return transformers_config(self._first.dims, self._first.path) if self._is_openai else {}

    @cached_property
    def tensors(self) -> Mapping[str, TensorInfo]:
        return {name: home.file.info(home.key) for name, home in self._homes.items()}

    @cached_property
    def ties(self) -> Mapping[str, str]:
        homes, may_omit = self._homes, self.config.get("tie_word_embeddings", True)
        ties = {
            second: first
            for second, first in TIED_NAMES.items()
            if first in homes and (_equal(homes[second], homes[first]) if second in homes else may_omit)
        }
        # PyTorch files keep tied tensors as views of one storage.
        owners: dict[object, str] = {}
        for name in sorted(homes.keys() - ties.keys()):
            if homes[name].file.format == "pytorch" and (tensor := homes[name].read()).numel():
                owner = owners.setdefault((tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype), name)
                if owner != name:
                    ties[name] = owner
        return {second: ties.get(first, first) for second, first in ties.items()}

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(dict.fromkeys(home.file.path for home in self._homes.values()))

    @cached_property
    def stored_as(self) -> Storage:
        spellings = {name: home.spelling for name, home in self._homes.items()}
        espnet = None if self.folder else config_beside(self.source.path)
        return Storage(
            "openai" if self._is_openai else self._first.format,
            self._first.path if self._first.format == "gguf" else None,
            spellings if list(spellings) != list(spellings.values()) else {},
            espnet.tokens if espnet else self._first.tokens,
            espnet,
            {name: info.shape for name, info in self.tensors.items()} if espnet else {},
        )

    def read(self, name: str) -> torch.Tensor:
        tensor = self._homes[self.ties.get(name, name)].read()
        # PyTorch's old form stores tensors at any offset, and compiled kernels expect them aligned.
        return tensor.clone() if tensor.data_ptr() % tensor.element_size() else tensor

    def identity(self, name: str) -> str:
        home = self._homes[self.ties.get(name, name)]
        return f"{home.file.digest}:{home.key}"

    @property
    def _first(self) -> WeightFile:
        return next(iter(self._homes.values())).file

    @property
    def _is_openai(self) -> bool:
        if self.folder or self.source.repository or self._first.dims is None:
            return False
        return bool(transformers_names(set(unwrapped(self._first.tensors).values())))

    @cached_property
    def _homes(self) -> dict[str, _Home]:
        files = find_tensors(self.source)
        if not files:
            raise InputError(f"{self.label}: it holds no tensors. Name a model's weights.")
        bare = unwrapped(files)
        names = standard(dict.fromkeys(bare.values()))
        # Transformers would find no weights under a wrapper's prefix, so only a bare file keeps it.
        homes = {names[bare[key]]: _Home(file, key, bare[key] if self.folder else key) for key, file in files.items()}
        for second, first in TIED_NAMES.items():
            # Of two tied tensors, safetensors' `save_model` may keep the second, and notes that in the metadata.
            if first not in homes and second in homes and homes[second].file.metadata.get(first) == second:
                homes[first] = homes[second]._replace(spelling=first)
        return homes


def _equal(a: _Home, b: _Home) -> bool:
    return a.file.info(a.key) == b.file.info(b.key) and torch.equal(a.read(), b.read())
