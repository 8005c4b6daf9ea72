"""Files that any run on this machine may use again. Each can be computed anew, so a cache that fails is just a miss."""

import os
import shutil
import time
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from pydantic import NonNegativeFloat, TypeAdapter, ValidationError

from evomerge.errors import InputError
from evomerge.files import cache_folder, hash_values, staged, write_text

_DEFAULT_GB = "10"
_LARGEST_SHARE = 0.4
"""A larger entry is not kept, since it would push out most of the others."""

_ABANDONED_SECONDS = 24 * 3600
"""An entry that is still being written after so long is that of a killed process."""

_LIBRARIES = ("evomerge", "torch", "transformers")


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

    def find(self, key: str) -> Path | None:
        with suppress(OSError):
            if self._limit:
                os.utime(self._path(key))
                return self._path(key)
        return None

    def fetch(self, key: str, target: Path) -> bool:
        """Copy it to `target`, if it is there."""
        if not (path := self.find(key)):
            return False
        with staged(target) as new:
            shutil.copyfile(path, new)
        return True

    def keep(self, key: str, content: Path | str) -> None:
        """A copy of a file, or a text."""
        with suppress(OSError, InputError):
            if (len(content) if isinstance(content, str) else content.stat().st_size) > self._limit * _LARGEST_SHARE:
                return
            if isinstance(content, str):
                write_text(self._path(key), content)
            else:
                with staged(self._path(key)) as new:
                    shutil.copyfile(content, new)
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

    def _prune(self) -> None:
        for scratch in self._folder.glob(".*.entry.*"):
            if time.time() - scratch.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(scratch, ignore_errors=True)
        entries = {path: path.stat() for path in self._folder.glob("*.entry")}
        total = 0
        for path in sorted(entries, key=lambda path: -entries[path].st_mtime_ns):
            total += entries[path].st_size
            if total > self._limit:
                path.unlink(missing_ok=True)
