"""The one view of a model that the rest of the package has."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from evomerge.files import hash_values


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]
    dtype: torch.dtype


class Checkpoint(ABC):
    """Named tensors, read one at a time: a stored model, a base with an adapter, or a merge not yet computed.

    Making one reads small files only. Weights are fetched on the first use of `tensors`.
    """

    label: str
    """What messages call it."""

    folder: Path | None
    """Where its tokenizer, feature extractor and generation config lie. None for a bare file of weights."""

    @property
    @abstractmethod
    def config(self) -> Mapping[str, Any]:
        """Its `config.json`; empty if it has none."""

    @property
    @abstractmethod
    def tensors(self) -> Mapping[str, TensorInfo]:
        """The tensors that it holds."""

    @property
    @abstractmethod
    def ties(self) -> Mapping[str, str]:
        """Second names, each with the name of the tensor that it equals. `tensors` may or may not list them."""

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

    @cached_property
    def fingerprint(self) -> str:
        """A key for all the weights."""
        return hash_values({name: self.identity(name) for name in self.tensors})

    def info(self, name: str) -> TensorInfo:
        """Shape and dtype under either name of a tied tensor."""
        return self.tensors[self.ties.get(name, name)]
