"""The one view of a model that the rest of the package has."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch

from evomerge.checkpoints.family import Companions, Family, family_of, matches
from evomerge.checkpoints.formats.espnet_config import EspnetConfig
from evomerge.checkpoints.side_files import find_side_files
from evomerge.files import hash_values

Format = Literal["safetensors", "pytorch", "openai", "gguf", "nemo"]

# Copied as they are, since converters such as whisper.cpp's read files that Transformers no longer writes.
COMPANIONS = (
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
    "merges.txt",
    "normalizer.json",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)
RARE_COMPANIONS = ("chat_template.json", "sentencepiece.bpe.model", "spm_char.model", "tekken.json")
"""A registered model's files do not include these."""

_LAYER = re.compile(r"\.\d+\.")


@dataclass(frozen=True)
class Storage:
    """How a model lay in its files, so that what is made from it can be written alike."""

    format: Format = "safetensors"

    path: Path | None = None
    """A GGUF file, whose metadata and quantisation types carry over, or a NeMo archive, whose other members do."""

    spellings: Mapping[str, str] = field(default_factory=dict)
    """What the files call each tensor. Empty if that is what `tensors` calls it."""

    tokens: tuple[str, ...] = ()
    """The vocabulary of a GGUF file, a NeMo archive or an ESPnet model, which have no tokenizer beside them."""

    espnet: EspnetConfig | None = None
    """The config that lay beside an ESPnet model."""

    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """Of the tensors that `espnet`, or a NeMo archive's config, describes."""

    def spell(self, name: str) -> str:
        """A tensor in a layer that the files do not have is spelled like its counterpart in another layer."""
        if name not in self.spellings and (layer := _LAYER.search(name)):
            for known, spelling in self.spellings.items():
                if _LAYER.sub(layer[0], known, count=1) == name:
                    return _LAYER.sub(layer[0], spelling, count=1)
        return self.spellings.get(name, name)


@dataclass(frozen=True)
class TensorInfo:
    """A tensor's shape and dtype, which are known without reading it."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class LowRank:
    """A matrix as an adapter gives it: that of `origin`, plus scale · up · down."""

    origin: "Checkpoint"
    up: torch.Tensor
    down: torch.Tensor
    scale: float


class Checkpoint(ABC):
    """Named tensors, read one at a time: a stored model, a base with an adapter, or a merge not yet computed.

    Making one reads small files only. Weights are fetched on the first use of `tensors`.
    """

    label: str
    """What messages call it."""

    folder: Path | None = None
    """Where its config lies. None for a bare file of weights. `companions` finds its other files."""

    @property
    def config(self) -> Mapping[str, Any]:
        """Its `config.json`; empty if it has none."""
        return {}

    @property
    @abstractmethod
    def tensors(self) -> Mapping[str, TensorInfo]:
        """The tensors that it holds."""

    @property
    def ties(self) -> Mapping[str, str]:
        """Second names, each with the name of the tensor that it equals. `tensors` may or may not list them."""
        return {}

    @property
    @abstractmethod
    def files(self) -> tuple[Path, ...]:
        """The files that its weights come from."""

    @abstractmethod
    def read(self, name: str) -> torch.Tensor:
        """One of `tensors` or `ties`. It may be wider than its stated dtype, and the caller must not change it."""

    @abstractmethod
    def identity(self, name: str) -> str:
        """A key for `read(name)` that does not depend on paths: equal keys mean equal values."""

    def read_on(self, name: str, device: str | torch.device) -> torch.Tensor:
        """An adapter is multiplied out there."""
        change = None if torch.device(device).type == "cpu" else self.low_rank(name)
        if not change:
            return self.read(name).to(device)
        up, down = (factor.to(device).float() for factor in (change.up, change.down))
        return change.origin.read_on(name, device).float() + (up * change.scale) @ down

    def low_rank(self, name: str) -> LowRank | None:
        """The same tensor without multiplying it out, if it is a base's matrix with an adapter."""
        return None

    @property
    def stored_as(self) -> Storage:
        """A checkpoint that is made from others gives that of its reference."""
        return Storage()

    @property
    def family(self) -> Family:
        return family_of(self.config.get("model_type"))

    @property
    def espnet(self) -> EspnetConfig | None:
        """Its `config.yaml`, if it is an ESPnet model. Such a model has no `folder` and no `config`."""
        return None if self.config else self.stored_as.espnet

    def companions(self) -> Companions:
        if self.espnet:
            return self.espnet.bundle()
        if self.folder is None:
            return {}
        return find_side_files(self.folder, (*COMPANIONS, *RARE_COMPANIONS))

    @cached_property
    def fingerprint(self) -> str:
        """A key for all the weights."""
        return hash_values({name: self.identity(name) for name in self.tensors})

    @property
    def names(self) -> list[str]:
        """Of its tensors, and their second names."""
        return sorted(self.tensors.keys() | self.ties.keys())

    def info(self, name: str) -> TensorInfo:
        """Shape and dtype under either name of a tied tensor."""
        return self.tensors[self.ties.get(name, name)]

    def is_learnt(self, name: str) -> bool:
        """Whether a tensor is a weight, and not a count or a statistic that is measured or fixed."""
        return self.info(name).dtype.is_floating_point and not matches(self.family.statistics, name)

    def is_training_aid(self, name: str) -> bool:
        return matches(self.family.training_aids, name)
