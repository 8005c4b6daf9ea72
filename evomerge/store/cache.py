"""Files that any run on this machine may use again. Each can be computed anew, so a cache that fails is just a miss."""

import os
import shutil
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout
from pydantic import NonNegativeFloat, TypeAdapter, ValidationError

from evomerge.errors import InputError
from evomerge.files import cache_folder, hash_values, read_json, staged, write_json, write_text

_DEFAULT_GB = "10"
_LARGEST_SHARE = 0.4
"""A larger entry is not kept, since it would push out most of the others."""

_ABANDONED_SECONDS = 24 * 3600
"""An entry that is still being written after so long is that of a killed process."""

_LIBRARIES = ("evomerge", "torch", "transformers")
_UNLABELLED = "unlabelled"
"""The kind of an earlier release's entries, and of a cluster's copies. Any data set may be in them."""


class Label(NamedTuple):
    """What an entry is, and the paths of the data sets that it was computed from."""

    kind: str
    data: Iterable[str] = ()


@dataclass(frozen=True)
class CacheEntry:
    """One file of the cache, with its size in bytes."""

    path: Path
    kind: str
    data: Sequence[str]
    size: int

    def is_from(self, data: Path) -> bool:
        return any(overlaps(own, data) for own in self.data)


def overlaps(data_set: str, place: Path) -> bool:
    """Whether one is the other, or lies in it. A set's path may be a pattern."""
    own, other = Path(os.path.realpath(data_set)), Path(os.path.realpath(place))
    is_within = own.is_relative_to(other) or Path(data_set).is_relative_to(os.path.abspath(place))
    return is_within or other.is_relative_to(own) or fnmatch(str(other), str(own))


def remove_abandoned_trees() -> None:
    """The copies of a search's files that a killed node of a cluster has left."""
    trees = cache_folder() / "searches"
    for tree in trees.glob("tree-*"):
        with suppress(Timeout), FileLock(tree / ".lock").acquire(timeout=0):
            shutil.rmtree(tree, ignore_errors=True)


class Cache:
    """Past its size limit, the files that have gone unused longest are deleted."""

    def __init__(self) -> None:
        self._folder = cache_folder()
        self._versions = [version(name) for name in _LIBRARIES]
        written = os.environ.get("EVOMERGE_CACHE_GB") or _DEFAULT_GB
        try:
            self._limit = TypeAdapter(NonNegativeFloat).validate_python(written) * 1e9
        except ValidationError:
            raise InputError(f"EVOMERGE_CACHE_GB is '{written}'. Set it to a number of gigabytes, or 0.") from None

    def entries(self) -> list[CacheEntry]:
        entries = []
        for path in sorted(self._folder.glob("*.entry")):
            with suppress(FileNotFoundError):  # Another command may be pruning.
                entries.append(CacheEntry(path, *_label_of(path), path.stat().st_size))
        return entries

    def clear(self, data: Path | None) -> list[CacheEntry]:
        """Remove all that was or may have been computed from this data, or without it everything."""
        gone = [one for one in self.entries() if not data or one.kind == _UNLABELLED or one.is_from(data)]
        for entry in gone:
            _remove(entry.path)
        self._remove_scratch(0)
        if (trees := self._folder / "searches").is_dir():
            with FileLock(trees / "lock"):
                remove_abandoned_trees()
        if not data:
            shutil.rmtree(self._folder / "digests", ignore_errors=True)
        return gone

    def find(self, key: str, label: Label | None = None) -> Path | None:
        """A copy of a data set has the same entries, so the `label` is added."""
        with suppress(OSError, InputError):
            if self._limit:
                os.utime(self._path(key))
                self._note(key, label)
                return self._path(key)
        return None

    def fetch(self, key: str, target: Path, label: Label) -> bool:
        """Copy it to `target`, if it is there."""
        if not (path := self.find(key, label)):
            return False
        with staged(target) as new:
            shutil.copyfile(path, new)
        return True

    def keep(self, key: str, content: Path | str, label: Label) -> None:
        """A copy of a file, or a text."""
        with suppress(OSError, InputError):
            if (len(content) if isinstance(content, str) else content.stat().st_size) > self._limit * _LARGEST_SHARE:
                return
            if isinstance(content, str):
                write_text(self._path(key), content)
            else:
                with staged(self._path(key)) as new:
                    shutil.copyfile(content, new)
            self._note(key, label)
            self._prune()

    def link(self, key: str, target: Path) -> bool:
        """As `fetch`, without a copy, for a file on the cache's own disk that nobody changes."""
        with suppress(OSError):
            if path := self.find(key):
                target.hardlink_to(path)
                return True
        return False

    def adopt(self, key: str, file: Path) -> None:
        """As `keep`, for such a file."""
        with suppress(OSError):
            if file.stat().st_size <= self._limit * _LARGEST_SHARE:
                self._path(key).unlink(missing_ok=True)
                self._path(key).hardlink_to(file)
                self._prune()

    def _path(self, key: str) -> Path:
        return self._folder / f"{hash_values(key, self._versions)}.entry"

    def _note(self, key: str, label: Label | None) -> None:
        if not label:
            return
        known = _label_of(self._path(key))
        data = sorted({*known[1], *label.data})
        if known != (label.kind, data):
            write_json(self._path(key).with_suffix(".label"), {"kind": label.kind, "data": data})

    def _remove_scratch(self, seconds: float) -> None:
        for scratch in self._folder.glob(".*.entry.*"):
            if time.time() - scratch.stat().st_mtime >= seconds:
                shutil.rmtree(scratch, ignore_errors=True)

    def _prune(self) -> None:
        self._remove_scratch(_ABANDONED_SECONDS)
        entries = {path: path.stat() for path in self._folder.glob("*.entry")}
        total = 0
        for path in sorted(entries, key=lambda path: -entries[path].st_mtime_ns):
            total += entries[path].st_size
            if total > self._limit:
                _remove(path)


def _label_of(entry: Path) -> tuple[str, list[str]]:
    with suppress(InputError):
        match read_json(entry.with_suffix(".label")):
            case {"kind": str(kind), "data": list(data)}:
                return kind, list(map(str, data))
    return _UNLABELLED, []


def _remove(entry: Path) -> None:
    entry.unlink(missing_ok=True)
    entry.with_suffix(".label").unlink(missing_ok=True)
