"""Checkpoints that lie in files: a model folder or a bare file of weights."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from evomerge.checkpoints.checkpoint import Checkpoint, Storage, TensorInfo
from evomerge.checkpoints.config_file import read_model_config
from evomerge.checkpoints.family import family_of
from evomerge.checkpoints.folders import find_tensors
from evomerge.checkpoints.formats.espnet_config import config_beside
from evomerge.checkpoints.formats.openai_whisper import transformers_config, transformers_names
from evomerge.checkpoints.formats.weight_files import WeightFile
from evomerge.checkpoints.sources import Source
from evomerge.checkpoints.spellings import standard, unwrapped
from evomerge.checkpoints.tying import (
    Locations,
    TensorLocation,
    find_ties,
    language_model_ties,
    noted_ties,
    uneven_ties,
    with_first_names,
)
from evomerge.checkpoints.wrappers import as_transformers_loads, named_like
from evomerge.errors import InputError
from evomerge.files import hash_values


class StoredCheckpoint(Checkpoint):
    """A model in files. Its tensors have their standard names; `stored_as` keeps those of the files.

    `peers` are the models that it is used with, as they stand when its tensors are first asked for. They show what a
    trainer has put before its names, and which name of a tied tensor it has left out.
    """

    def __init__(self, source: Source, peers: Sequence["StoredCheckpoint"] = (), is_base: bool = False) -> None:
        self.label = source.label
        self.folder = source.path if (source.path / "config.json").is_file() else None
        self.source = source
        self._peers = peers
        self._is_base = is_base

    @cached_property
    def config(self) -> Mapping[str, Any]:
        if self.folder:
            return read_model_config(self.folder / "config.json")
        return transformers_config(self._first.dims, self._first.path) if self._is_openai else {}

    @cached_property
    def tensors(self) -> Mapping[str, TensorInfo]:
        return {name: location.file.info(location.key) for name, location in self._locations.items()}

    @cached_property
    def ties(self) -> Mapping[str, str]:
        nested = language_model_ties(self._locations) if self.folder else {}
        omitted = {second: first for second, first in nested.items() if second not in self._locations}
        return find_ties(self._locations, {**self.family.ties, **omitted, **self._uneven_ties}, self._may_tie)

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(dict.fromkeys(file.path for file in self._files.values()))

    @cached_property
    def stored_as(self) -> Storage:
        spellings = {name: location.spelling for name, location in self._locations.items()}
        format = "openai" if self._is_openai else self._first.format
        espnet = None if self.folder or format == "nemo" else config_beside(self.source.path)
        return Storage(
            format,
            self._first.path if format in ("gguf", "nemo") else None,
            spellings if list(spellings) != list(spellings.values()) else {},
            espnet.tokens if espnet else self._first.tokens,
            espnet,
            {name: info.shape for name, info in self.tensors.items()} if espnet or format == "nemo" else {},
        )

    def read(self, name: str) -> torch.Tensor:
        tensor = self._locations[self.ties.get(name, name)].read()
        # PyTorch's old form stores tensors at any offset, and compiled kernels expect them aligned.
        return tensor.clone() if tensor.data_ptr() % tensor.element_size() else tensor

    def identity(self, name: str) -> str:
        return _identity(self._locations[self.ties.get(name, name)])

    @cached_property
    def fingerprint(self) -> str:
        """Of the files alone, so that a pin holds whichever models and families they are used with."""
        locations = self._under(unwrapped(self._files))
        ties = find_ties(locations, family_of().ties, may_omit=False)
        return hash_values({name: _identity(locations[ties.get(name, name)]) for name in locations})

    def __getstate__(self) -> dict[str, Any]:
        """Once its names are settled, another process has no use for the peers."""
        return vars(self) | ({"_peers": ()} if "_locations" in vars(self) else {})

    @cached_property
    def _files(self) -> Mapping[str, WeightFile]:
        files = find_tensors(self.source)
        if not files:
            raise InputError(f"{self.label}: it holds no tensors. Name a model's weights.")
        return files

    @property
    def _first(self) -> WeightFile:
        return next(iter(self._files.values()))

    @property
    def _is_openai(self) -> bool:
        if self.folder or self.source.repository or self._first.dims is None:
            return False
        return bool(transformers_names(set(unwrapped(self._first.tensors).values())))

    @property
    def _may_tie(self) -> bool:
        return bool(self.config.get("tie_word_embeddings", True))

    @cached_property
    def _locations(self) -> Locations:
        pairs = dict(self._uneven_ties)
        for second, sign in self.family.tie_signs.items():
            if any(name.startswith(sign) for name in self._unwrapped):
                pairs[second] = self.family.ties[second]
        return with_first_names(self._unwrapped, pairs if self._may_tie else {})

    @cached_property
    def _uneven_ties(self) -> dict[str, str]:
        return uneven_ties([model._unwrapped for model in (self, *self._readable_peers())], self.family)

    @cached_property
    def _unwrapped(self) -> Locations:
        guides = [peer for peer in self._readable_peers() if peer._rank < self._rank]
        if self.folder:  # Only for one class of model must the names be the same.
            kind = self.config.get("architectures")
            guides = [peer for peer in guides if kind and peer.config.get("architectures") == kind]
        models = [peer._unwrapped for peer in sorted(guides, key=lambda peer: peer._rank)]
        locations = self._under(self._bare_names)
        names = named_like(locations, models)
        return {
            names[name]: location._replace(spelling=names[name]) if self.folder and names[name] != name else location
            for name, location in locations.items()
        }

    @cached_property
    def _bare_names(self) -> Mapping[str, str]:
        """Each key without the wrappers that show in this model alone."""
        return as_transformers_loads(self._files, self.config) if self.folder else unwrapped(self._files)

    @cached_property
    def _rank(self) -> tuple[bool, bool, float, str]:
        """The first gives its names to the others: a model folder, else the base, else the least wrapped."""
        is_bare = self.folder is None
        return is_bare, is_bare and not self._is_base, _depth(self._bare_names.values()), self.label

    def _readable_peers(self) -> list["StoredCheckpoint"]:
        readable = []
        for peer in self._peers:
            # A hub model may be named for its tokenizer alone, so a folder does not have it downloaded.
            is_at_hand = peer._is_base or not (self.folder and peer.source.repository)
            if peer is not self and is_at_hand:
                with suppress(InputError):  # It is refused if its own tensors are asked for.
                    _ = peer._rank
                    readable.append(peer)
        return readable

    def _under(self, bare: Mapping[str, str]) -> Locations:
        names = standard(dict.fromkeys(bare.values()))
        # Transformers would find no weights under a wrapper's prefix, so only a bare file keeps it.
        spellings = bare if self.folder else {key: key for key in bare}
        locations = {names[bare[key]]: TensorLocation(file, key, spellings[key]) for key, file in self._files.items()}
        return with_first_names(locations, noted_ties(locations))


def _identity(location: TensorLocation) -> str:
    return f"{location.file.digest}:{location.key}"


def _depth(names: Collection[str]) -> float:
    return fmean(name.count(".") for name in names)
