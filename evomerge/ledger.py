"""What evomerge wrote in a folder, known by hash. Any other file is the user's, and is never deleted or replaced."""

import json
import logging
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from evomerge.errors import InputError
from evomerge.files import cache_folder, hash_file, hash_values, read_json, staged, sync, write_json

_log = logging.getLogger("evomerge")

_HASHES = "written"
_SEAL = "seal"


class Ledger:
    """The SHA-256 of each file that evomerge wrote in or below a folder.

    It is kept in a JSON file, which may hold more, and which is sealed with a hash of its own content. If that file is
    lost or edited, everything counts as the user's.
    """

    def __init__(self, folder: Path, file: Path | None = None, known: Mapping[str, str] | None = None) -> None:
        """Without a `file` it is kept in the cache. `known` has further hashes, by path within the folder."""
        self._folder = folder
        self._is_cached = file is None
        self._file = file or cache_folder() / "written" / hash_values(str(folder.resolve()))
        self._known = known or {}

    @property
    def hashes(self) -> dict[str, str]:
        """By path within the folder."""
        return {**self._known, **self._read().get(_HASHES, {})}

    @property
    def is_kept(self) -> bool:
        """Whether its file is there, and as it was written."""
        return bool(self._read())

    def owns(self, path: Path) -> bool:
        """Whether this file is as evomerge wrote it."""
        if path == self._file and self.is_kept:
            return True
        digest = self.hashes.get(self._name(path))
        return digest is not None and path.is_file() and hash_file(path) == digest

    def would_lose(self, target: Path, new: Path | None = None) -> list[Path]:
        """What is the user's at `target`, a file or a folder of files, and has no copy at the same place in `new`."""
        if target.is_dir() and not (new and new.is_file()):
            pairs = [(entry, new and new / entry.name) for entry in sorted(target.iterdir())]
        else:
            pairs = [(target, new)] if target.exists() else []
        return [old for old, successor in pairs if not (self.owns(old) or _is_copy(old, successor))]

    def make_way(self, target: Path, new: Path) -> Path | None:
        """Set `target` aside if replacing it by `new` would lose anything of the user's, and return where it went."""
        if lost := self.would_lose(target, new):
            # A new folder takes the place of the one that a link points to, so that one must go.
            return _set_aside(target.resolve() if target.is_symlink() else target, lost[0])
        return None

    @contextmanager
    def replacing(self, target: Path) -> Iterator[Path]:
        """As `staged`, for a file or a folder of files, which is then known as evomerge's."""
        if target.is_symlink() and target.is_file() and not self.owns(target):
            _set_aside(target, target)  # The file that it points to may lie anywhere.
        with staged(target) as new:
            yield new
            files = {target / file.name: file for file in new.iterdir()} if new.is_dir() else {target: new}
            hashes = {self._name(place): hash_file(file) for place, file in files.items()}
            sync(new)
            self.make_way(target, new)
        self.note(hashes)

    def write_text(self, path: Path, text: str) -> None:
        with self.replacing(path) as new:
            new.write_text(text, encoding="utf-8")

    def write_json(self, path: Path, content: object) -> None:
        self.write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")

    def write_folder(self, folder: Path, texts: Mapping[str, str]) -> None:
        """By file name. They take the place of all that evomerge wrote there before."""
        for name, text in texts.items():
            self.write_text(folder / name, text)
        stale = [file for file in folder.glob("*") if file.name not in texts and self._name(file) in self.hashes]
        for file in stale:
            self.vacate(file)

    def vacate(self, path: Path) -> None:
        """Free the name of a file that is out of date. If the file is the user's, it is set aside."""
        if self.owns(path):
            path.unlink()
        elif os.path.lexists(path):
            _set_aside(path, path)
        stored = self._read()
        if stored.get(_HASHES, {}).pop(self._name(path), None):
            self._write(stored)

    def adopt(self, files: Iterable[Path]) -> None:
        """Take over files that evomerge wrote without noting them. They may have been edited, so copies are kept."""
        found = {self._name(file): file for file in files if file.is_file() and not file.is_symlink()}
        if found:
            copies = _free_name(self._folder / "results", "")
            with staged(copies) as new:
                for name, file in found.items():
                    (new / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy2(file, new / name)
            _log.warning(f"{self._folder} has no list of what evomerge wrote, so its results are copied to {copies}.")
        self.note({name: hash_file(file) for name, file in found.items()})

    def note(self, hashes: Mapping[str, str], content: Mapping[str, Any] | None = None) -> None:
        """Add files that evomerge has written. `content` is what else the ledger's file is to hold."""
        stored = self._read()
        if not (stored or self._is_cached):
            self.vacate(self._file)
        written = dict(sorted({**stored.get(_HASHES, {}), **hashes}.items()))
        self._write({**stored, **(content or {}), _HASHES: written})

    def _write(self, content: Mapping[str, Any]) -> None:
        whole = json.loads(json.dumps(content))  # As it will be read back, with text for keys.
        try:
            write_json(self._file, {**whole, _SEAL: hash_values(whole)})
        except (OSError, InputError):
            if not self._is_cached:
                raise

    def _read(self) -> dict[str, Any]:
        with suppress(InputError):
            content = read_json(self._file)
            seal = content.pop(_SEAL, None)
            if seal == hash_values(content):
                return content
        return {}

    def _name(self, path: Path) -> str:
        return path.relative_to(self._folder).as_posix()


def write_output(path: Path, text: str) -> None:
    """Write a file that lies outside evomerge's own folders. One of the user's in its place is set aside."""
    Ledger(path.parent).write_text(path, text)


def _is_copy(old: Path, new: Path | None) -> bool:
    if not (new and old.is_file() and new.is_file()):
        return False
    return old.stat().st_size == new.stat().st_size and hash_file(old) == hash_file(new)


def _set_aside(path: Path, cause: Path) -> Path:
    path = path if path.name else path.resolve()
    aside = path.rename(_free_name(path, "" if path.is_dir() else path.suffix))
    _log.warning(
        f"{path} is kept as {aside.name}, because evomerge has no record of writing {cause.name} as it is now."
    )
    return aside


def _free_name(path: Path, suffix: str) -> Path:
    stem = path.name.removesuffix(suffix)
    names = (path.with_name(f"{stem}.earlier-{number}{suffix}") for number in count(1))
    return next(name for name in names if not os.path.lexists(name))
