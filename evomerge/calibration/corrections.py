"""The file in which a refit keeps what it adds to a merge's weights."""

import uuid
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

import torch

from evomerge.calibration.fitted import FittedFile, Origin, write_fitted
from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.views import View
from evomerge.errors import InputError
from evomerge.files import hash_values

_FORMAT = 1
_NO_WEIGHTS = ("format", "recipe")


class Correctable(Checkpoint):
    """A merge, as far as a refit needs to know it."""

    device: str
    refit_key: str
    """A hash of all that its corrections must have been made for."""

    teachers: Sequence[Checkpoint]
    """Those of its refit, with their CTC heads fitted to its own."""

    @abstractmethod
    def is_merged(self, name: str) -> bool: ...


class Corrected(View):
    """A merge with corrections that are still being computed."""

    def __init__(self, merge: Checkpoint, corrections: Mapping[str, torch.Tensor]) -> None:
        super().__init__(merge)
        self._corrections = corrections
        self._mark = uuid.uuid4().hex

    def read(self, name: str) -> torch.Tensor:
        tensor, correction = super().read(name), self._corrections.get(name)
        return tensor if correction is None else tensor.to(correction.device, torch.float32) + correction

    def identity(self, name: str) -> str:
        return hash_values(self._mark, name) if name in self._corrections else super().identity(name)


class Corrections(FittedFile):
    """What a refit adds to each weight."""

    @cached_property
    def tensors(self) -> Mapping[str, torch.Tensor]:
        return {name: tensor for name, tensor in self._file.tensors.items() if name not in _NO_WEIGHTS}

    def read(self, name: str) -> torch.Tensor:
        return self._file.tensors[name]

    def check(self, recipe: str, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """That they were computed for the refit with this key, on a model with these tensors."""
        stored = self._file.tensors if self.path.suffix.lower() == ".safetensors" else {}
        if not all(name in stored for name in _NO_WEIGHTS) or stored["format"].tolist() != _FORMAT:
            raise InputError(
                f"{self.path}: not a refit's corrections, or from a newer evomerge. Name the search's file."
            )
        fitting = all(tensor.shape == shapes.get(name) for name, tensor in self.tensors.items())
        if not fitting or stored["recipe"].tolist() != list(bytes.fromhex(recipe)):
            raise InputError(
                f"{self.path}: these corrections were computed for another recipe, or other models. "
                "To refit this one, remove `corrections` and `sha256` from its `refit`."
            )


def write_corrections(tensors: Mapping[str, torch.Tensor], origin: Origin, path: Path) -> None:
    """The origin's model is the key of the refit."""
    key = torch.tensor(list(bytes.fromhex(origin.model)), dtype=torch.uint8)
    held = {name: tensor.cpu() for name, tensor in tensors.items()}
    write_fitted({**held, "format": torch.tensor(_FORMAT), "recipe": key}, origin, path)
