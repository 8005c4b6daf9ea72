"""The file that holds a model's difference from its base (format 1), and the model that the two make."""

import hashlib
import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Literal

import torch
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor

from evomerge.checkpoints.checkpoint import Checkpoint, TensorInfo
from evomerge.checkpoints.deltas.delta import DeltaCheckpoint
from evomerge.checkpoints.destination import Destination
from evomerge.checkpoints.formats.weight_files import WeightFile
from evomerge.checkpoints.names import names_path
from evomerge.checkpoints.private import public_name
from evomerge.checkpoints.writer import write_checkpoint
from evomerge.errors import InputError
from evomerge.files import hash_file, hash_values, read_text, write_text

_HEADER_KEY = "evomerge.task_vector"
# With these prefixes, no program can mistake the file for a model.
_ADDED, _REPLACED = "delta.", "value."


class Base(BaseModel):
    """The model from which a task vector was taken."""

    reference: str
    """In the file, its hub id or last name. `read_header` gives its place, if that is known."""

    weights: list[str]
    """The SHA-256 of each of its weight files."""

    values: str
    """The hash of its values, however they are stored."""

    @property
    def note(self) -> Path:
        """The file on this machine that has its path. A task vector may be published, and so does not."""
        return names_path().with_name("bases") / hash_values(self.reference, self.weights)


class Header(BaseModel):
    """What a task vector's file says of itself."""

    format: Literal[1]
    base: Base
    ties: dict[str, str]
    """Second names that change as their first does."""

    dtypes: dict[str, Literal["float16", "bfloat16", "float32", "float64"]]
    """The model's, where they are not the base's."""


def read_header(path: Path) -> Header | None:
    """None for anything but a task vector. What is wrong with a damaged weight file is for its reader to say."""
    try:
        with safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get(_HEADER_KEY)
    except (SafetensorError, OSError):
        return None
    if text is None:
        return None
    try:
        header = Header.model_validate_json(text)
    except ValidationError:
        raise InputError(
            f"{path}: this task vector is damaged, or from a newer evomerge. Save it again, or upgrade evomerge."
        ) from None
    header.base.reference = _place_of(header.base, path)
    return header


def _place_of(base: Base, task_vector: Path) -> str:
    place = read_text(base.note) if base.note.is_file() else base.reference
    beside = task_vector.parent / base.reference
    is_there = os.path.isabs(place) and os.path.exists(place)
    return str(beside) if os.path.exists(beside) and not is_there else place


def write_task_vector(model: Checkpoint, base: Checkpoint, base_reference: str, out: Path) -> None:
    """The two must have the same names and shapes."""
    ties = {second: first for second, first in base.ties.items() if model.ties.get(second) == first}
    difference = _Difference(model, base, [name for name in base.names if name not in ties])
    if not difference.tensors:
        raise InputError(f"{model.label} has the same weights as {base.label}. Name a fine-tune, and its base.")
    dtypes = {name: model.info(name).dtype for name in base.names if model.info(name).dtype != base.info(name).dtype}
    header = Header.model_validate(
        {
            "format": 1,
            "base": Base(
                reference=public_name(base_reference),
                weights=sorted(map(hash_file, base.files)),
                values=_hash_content(base),
            ),
            "ties": ties,
            "dtypes": {name: str(d).removeprefix("torch.") for name, d in dtypes.items() if d.is_floating_point},
        }
    )
    write_text(header.base.note, base_reference)
    write_checkpoint(difference, Destination(out), metadata={_HEADER_KEY: header.model_dump_json()})


def _hash_content(model: Checkpoint) -> str:
    """The same in every file format, with a tied weight stored once or twice, and after widening to float32."""
    digest = hashlib.sha256()
    for name in model.names:
        digest.update(f"{name} {list(model.info(name).shape)}".encode())
        digest.update(model.read(name).float().contiguous().numpy().data)
    return digest.hexdigest()


def _wide(*dtypes: torch.dtype) -> torch.dtype:
    return torch.float64 if torch.float64 in dtypes else torch.float32


class _Difference(Checkpoint):
    """The tensors of a task vector's file. Integer buffers and BatchNorm statistics are kept whole."""

    def __init__(self, model: Checkpoint, base: Checkpoint, names: list[str]) -> None:
        self.label = f"the task vector of {model.label}"
        self._model = model
        self._base = base
        self._names = names

    @cached_property
    def tensors(self) -> Mapping[str, TensorInfo]:
        changed = {}
        for name in self._names:
            if torch.equal(self._model.read(name), self._base.read(name)):
                continue
            info = self._model.info(name)
            if not self._model.is_learnt(name):
                changed[_REPLACED + name] = info
            else:
                changed[_ADDED + name] = TensorInfo(info.shape, _wide(info.dtype, self._base.info(name).dtype))
        return changed

    @property
    def files(self) -> tuple[Path, ...]:
        return (*self._model.files, *self._base.files)

    def read(self, name: str) -> Tensor:
        dtype, plain = self.tensors[name].dtype, name.partition(".")[2]
        tensor = self._model.read(plain).to(dtype)
        if name.startswith(_ADDED):
            tensor = tensor - self._base.read(plain).to(dtype)
        if not tensor.isfinite().all():
            raise InputError(
                f"{plain} holds NaN or infinity in {self._model.label} or {self._base.label}. "
                "Use checkpoints that are not broken."
            )
        return tensor

    def identity(self, name: str) -> str:
        plain = name.partition(".")[2]
        return hash_values(name, self._model.identity(plain), self._base.identity(plain))


class TaskVectorCheckpoint(DeltaCheckpoint):
    """A base model with a task vector added to it."""

    def __init__(self, base: Checkpoint, path: Path, header: Header, any_base: bool = False) -> None:
        """Without `any_base`, the base must have the values of the one that the header records."""
        super().__init__(base)
        self.label = str(path)
        self._path = path
        self._header = header
        self._any_base = any_base

    @cached_property
    def _file(self) -> WeightFile:
        return WeightFile(self._path)

    def _info(self, name: str) -> TensorInfo:
        info = self._origin.info(name)
        dtype = self._header.dtypes.get(name)
        return TensorInfo(info.shape, getattr(torch, dtype)) if dtype else info

    def read(self, name: str) -> Tensor:
        if (key := self._changes.get(name)) is None:
            tensor = self._origin.read(name)
            return tensor.to(torch.promote_types(tensor.dtype, self.info(name).dtype))
        change = self._file.tensors[key]
        return change if key.startswith(_REPLACED) else self._origin.read(name) + change

    def identity(self, name: str) -> str:
        if name not in self._changes:
            return self._origin.identity(name)
        return hash_values(self._origin.identity(name), self._file.digest, self._changes[name])

    @cached_property
    def _changes(self) -> Mapping[str, str]:
        """For each name that changes, its key in the file."""
        base, own = self._origin, self._header.base
        if not self._any_base and _hash_content(base) != own.values:
            raise InputError(
                f"{self.label} is a task vector of {own.reference} as it was then, and {base.label} has other "
                f"weights. Name its own base, or to add it to this one all the same, write {base.label}+{self.label}."
            )
        keys = {key.partition(".")[2]: key for key in self._file.tensors}
        names = set(base.names)
        for name, key in keys.items():
            shape = tuple(self._file.tensors[key].shape)
            if name not in names or base.info(name).shape != shape:
                found = f"it is {base.info(name).shape}" if name in names else "there is none"
                raise InputError(
                    f"{self.label} changes {name}, of shape {shape}, but in {base.label} {found}. "
                    f"Use a base with the architecture of {own.reference}."
                )
        return keys | {second: keys[first] for second, first in self._header.ties.items() if first in keys}
