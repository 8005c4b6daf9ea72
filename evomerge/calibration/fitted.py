"""Safetensors files that were computed from audio, and record what from."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import torch
from pydantic import BaseModel, ValidationError

from evomerge.checkpoints.formats.shards import write_as_they_come
from evomerge.checkpoints.formats.weight_files import WeightFile, write_tensors
from evomerge.errors import InputError
from evomerge.files import hash_file, hash_values, staged
from evomerge.store.cache import Cache, Label

_ORIGIN = "origin"
_LENGTH_BYTES = 8


ClipRecord = tuple[str, str | None]
"""The hash of a clip's samples, and its language."""


class Origin(BaseModel):
    """What a fitted file was computed from."""

    model: str
    """The fingerprint of the model that the audio was run through, or the key of a refit or of directions."""

    clips: Sequence[ClipRecord]


class FittedFile:
    """Statistics or corrections. The file need not exist until it is first read."""

    def __init__(self, path: Path) -> None:
        self._file = WeightFile(path)
        self.path = path

    @cached_property
    def origin(self) -> Origin | None:
        """None if the file does not record it."""
        if self.path.is_dir() or _ORIGIN not in self._file.metadata:
            return None
        try:
            return Origin.model_validate_json(self._file.metadata[_ORIGIN])
        except ValidationError:
            raise InputError(f"{self.path} is damaged, or from a newer evomerge. Restore it, or upgrade.") from None

    @cached_property
    def digest(self) -> str:
        """The SHA-256 that the file would have without its origin. So equal tensors have one hash, recorded or not."""
        if not self.origin:
            return self._file.digest
        with self.path.open("rb") as file:
            entries = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
            del entries["__metadata__"]
            header = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
            header += b" " * (-len(header) % _LENGTH_BYTES)
            begun = hashlib.sha256(len(header).to_bytes(_LENGTH_BYTES, "little") + header)
            return hashlib.file_digest(file, lambda: begun).hexdigest()

    def fits_pin(self, sha256: str | None) -> bool:
        """A pin may also be the plain hash of the file."""
        return not sha256 or sha256.lower() == self.digest or sha256.lower() == hash_file(self.path)


def write_fitted(tensors: dict[str, torch.Tensor], origin: Origin | None, path: Path) -> None:
    write_tensors(tensors, path, {_ORIGIN: origin.model_dump_json()} if origin else None)


def stream_fitted(tensors: Iterable[tuple[str, torch.Tensor]], most: int, origin: Origin, path: Path) -> None:
    """Whole or not at all, without holding the tensors. There are at `most` so many, the widest dtype first."""
    with staged(path) as new:
        write_as_they_come(tensors, most, new, {_ORIGIN: origin.model_dump_json()})


def provide(keys: Mapping[Path, str], compute: Callable[[list[Path]], Iterable[Path]], data: Sequence[str]) -> None:
    """See that these files exist: as they are, from the machine's cache, or else from `compute`, which yields each of
    the missing ones when it has written it. `data` has the paths of their audio."""
    cache, label = Cache(), Label("statistics and corrections", data)
    # Under the plain key may lie a file that does not record its origin.
    entries = {path: hash_values(key, "with its origin") for path, key in keys.items()}
    missing = [path for path, entry in entries.items() if not (path.exists() or cache.fetch(entry, path, label))]
    for path in compute(missing):
        cache.keep(entries[path], path, label)
