"""The file of registered names (format 1), as far as finding a model needs it. `ModelRegistry` writes it."""

import os
import re
from functools import cache
from pathlib import Path
from typing import Literal, Self

from platformdirs import user_data_path
from pydantic import BaseModel, ValidationError

from evomerge.checkpoints.checkpoint import COMPANIONS
from evomerge.errors import InputError
from evomerge.files import hash_file, read_json

NAME = re.compile(r"[^\W\d_][\w.-]*")
"""Without `/`, `+` and `@`, a name is never a hub id. A letter comes first, so that YAML reads no number."""

Kind = Literal["model", "merge", "adapter", "task vector"]
Relation = Literal["declared", "base", "merged"]

_FORMAT = 1
_CONFIGS = ("config.json", "adapter_config.json")
_MODEL_FILES = (*_CONFIGS, *COMPANIONS, "*.index.json", "model*.safetensors", "pytorch_model*.bin", "adapter_model.*")
_LOOSE_WEIGHTS = ("*.safetensors", "*.gguf", "*.pt", "*.pth", "*.ckpt", "*.nemo")

Stamp = tuple[int, int, int]


def model_files(folder: Path) -> list[Path]:
    """Those that decide what a folder loads as. A trainer's state and a model card do not."""
    patterns = (*_MODEL_FILES, *(() if any((folder / name).exists() for name in _CONFIGS) else _LOOSE_WEIGHTS))
    return sorted({file for pattern in patterns for file in folder.glob(pattern) if file.is_file()})


class FileHash(BaseModel):
    """A file's hash, with what shows cheaply that the file has not changed."""

    sha256: str
    stamp: Stamp
    """Its size and its times of modification and change. While they stay, the file is not hashed again."""

    @classmethod
    def of(cls, path: Path) -> Self:
        stamp = _stamp(path)
        return cls(sha256=_hash(path, stamp), stamp=stamp)

    def fits(self, path: Path) -> bool:
        stamp = _stamp(path)
        return stamp == self.stamp or (stamp[0] == self.stamp[0] and _hash(path, stamp) == self.sha256)


def _stamp(path: Path) -> Stamp:
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


@cache
def _hash(path: Path, stamp: Stamp) -> str:
    """A recipe may name one model in every module."""
    return hash_file(path)


class Origin(BaseModel):
    """A model that a registered one was made from."""

    relation: Relation
    reference: str
    weights: list[str] = []
    """The SHA-256 of its weight files, where they are known."""


class Entry(BaseModel, extra="allow"):
    """What is stored of one registered model. Keys that a user has added are kept."""

    reference: str
    """Located, with hub ids pinned to a commit."""

    kind: Kind
    weights: list[str]
    """The SHA-256 of each weight file, sorted."""

    files: dict[str, FileHash]
    """By absolute path. Those of a hub commit are left out: they cannot change, and are fetched again if deleted."""

    folders: list[str]
    parents: list[Origin]
    note: str = ""
    added: str

    def problem(self) -> str | None:
        """How its files differ from those that were registered."""
        for path, known in self.files.items():
            if not os.path.isfile(path):
                return f"{path} is gone"
            if not known.fits(Path(path)):
                return f"{path} has changed"
        new = (file for folder in self.folders for file in model_files(Path(folder)) if str(file) not in self.files)
        return next((f"{file} is new" for file in new), None)

    def checked_reference(self, name: str) -> str:
        if problem := self.problem():
            raise InputError(
                f"the model registered as '{name}' is no longer the same: {problem}. "
                f"Restore it, or register it again with `evomerge models add {name} MODEL --overwrite`."
            )
        return self.reference


class Names(BaseModel):
    """The whole file of registered names."""

    format: int = _FORMAT
    models: dict[str, Entry]


def names_path() -> Path:
    """In the data folder, because a cache may be emptied at any time."""
    home = os.environ.get("EVOMERGE_HOME")
    return (Path(home).expanduser() if home else user_data_path("evomerge")) / "models.json"


def read_names() -> dict[str, Entry]:
    path = names_path()
    if not os.path.exists(path):
        return {}
    content = read_json(path)
    if isinstance(version := content.get("format"), int) and version > _FORMAT:
        raise InputError(f"{path} has format {version}, from a newer evomerge. Upgrade evomerge.")
    try:
        return Names.model_validate(content).models
    except ValidationError as error:
        place = ".".join(map(str, error.errors()[0]["loc"]))
        raise InputError(f"{path} is damaged at {place}. Restore it, or delete it and add the models again.") from None
