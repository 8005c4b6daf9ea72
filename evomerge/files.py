"""Reading text, writes that appear whole or not at all, and content hashes."""

import errno
import hashlib
import io
import json
import os
import shutil
import tempfile
import threading
import time
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from evomerge.errors import InputError
from evomerge.limits import TEXT_BYTES, in_units

_DIGEST_FORMAT = 1
_WORTH_REMEMBERING = 2**24
_CLOCK_TICK_SECONDS = 2
"""That of the coarsest file systems."""

_hashing: dict[Path, threading.Lock] = {}
"""A second thread that wants a file's hash waits for the first one's."""


def read_text(path: Path, most_bytes: int = TEXT_BYTES) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(most_bytes + 1)  # A device states no size, and may have no end.
        if len(content) > most_bytes:
            raise InputError(f"{path}: it is larger than {in_units(most_bytes)}, which is the limit. Check the path.")
        return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None
    except ValueError:
        raise InputError(f"{path}: no file can have this name. Check the path.") from None


def read_json(path: Path) -> dict[str, Any]:
    """The object that a JSON file holds."""
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Restore the file.") from None
    except (ValueError, RecursionError):
        raise InputError(f"{path}: it is nested too deep, or has an endless number. Restore the file.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path}: expected a JSON object. Restore the file.")
    return content


def find_path(written: str, folders: Sequence[Path]) -> Path | None:
    """The existing path that a user's file names, from the first of `folders` that has it.

    It may have been written on Windows, or have its accents composed otherwise, as macOS does.
    """
    slashed = written.replace("\\", "/")
    forms = () if written.isascii() else (unicodedata.normalize(form, slashed) for form in ("NFC", "NFD"))
    for spelling in dict.fromkeys((written, slashed, *forms)):
        for folder in folders:
            path = folder / os.path.expanduser(spelling)
            if os.path.exists(path):  # Unlike Path's own methods, these two raise on no name, however odd.
                return path
    return None


def make_folder(path: Path) -> None:
    try:
        missing = [folder for folder in (path, *path.parents) if not folder.exists()]
        path.mkdir(parents=True, exist_ok=True)
        for folder in missing:
            _fsync(folder.parent)
    except OSError as error:
        raise InputError(f"{path}: cannot make this folder ({error.strerror}). Choose another place.") from None


@contextmanager
def staged(target: Path, durable: bool = True) -> Iterator[Path]:
    """A path at which to build a file or folder. It replaces `target` only if the block succeeds and leaves one there.

    If it is `durable`, it is on the disk before that, and so is whole even after a loss of power. So is its new name,
    once the block has ended.
    """
    target = target.resolve()
    make_folder(target.parent)
    try:
        scratch = Path(tempfile.mkdtemp(prefix=f".{target.name}.", dir=target.parent))
    except PermissionError as error:
        raise InputError(f"{target.parent}: cannot write here ({error.strerror}). Choose another place.") from None
    new = scratch / "new"
    old = scratch / "old"
    try:
        yield new
        if not new.exists():
            return
        if durable:
            sync(new)
        if new.is_dir() and target.is_dir():
            target.rename(old)  # A folder that holds files cannot be replaced in one step.
        new.replace(target)
        if durable:
            _fsync(target.parent)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
        shutil.rmtree(scratch)


def sweep(folder: Path, pattern: str) -> None:
    """Clear up after killed processes that were staging the targets with this pattern. None may be at work now."""
    for scratch in folder.glob(f".{pattern}.{'?' * 8}"):
        if not scratch.is_dir() or not all(entry.stem in ("new", "old") for entry in scratch.iterdir()):
            continue  # The user's own.
        target = scratch.with_name(scratch.stem[1:])
        if (scratch / "old").exists() and not target.exists():
            (scratch / "old").rename(target)
        shutil.rmtree(scratch, ignore_errors=True)


def sync(path: Path) -> None:
    """Put a file, or a folder with all that it holds, on the disk."""
    for entry in (*path.rglob("*"), path):
        if entry.is_dir() or entry.is_file():
            _fsync(entry)


def _fsync(path: Path) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Some network file systems cannot sync a folder, and nobody can sync one that they may not read.
        if not (path.is_dir() and error.errno in (errno.EINVAL, errno.ENOTSUP, errno.EACCES)):
            raise


def write_text(path: Path, text: str) -> None:
    with staged(path) as new:
        new.write_text(text, encoding="utf-8")


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def cache_folder() -> Path:
    home = os.environ.get("EVOMERGE_HOME")
    return Path(home).expanduser() / "cache" if home else user_cache_path("evomerge")


def hash_file(path: Path) -> str:
    """Its SHA-256. That of a large file is remembered between commands, for as long as the file is untouched."""
    with _hashing.setdefault(path, threading.Lock()), path.open("rb") as file:
        stat = os.fstat(file.fileno())
        # No program can set the change time back. A write within one tick of the last could leave it as it is.
        settled = time.time() - stat.st_ctime > _CLOCK_TICK_SECONDS
        if stat.st_size < _WORTH_REMEMBERING or not settled or os.environ.get("EVOMERGE_CACHE_GB") == "0":
            return hashlib.file_digest(file, "sha256").hexdigest()
        note = cache_folder() / "digests" / hash_values(str(path.resolve()))
        stamp = [_DIGEST_FORMAT, stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
        with suppress(InputError):
            if (known := read_json(note)).get("stamp") == stamp:
                return known["sha256"]
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    with suppress(OSError, InputError):
        write_json(note, {"stamp": stamp, "sha256": digest})
    return digest


def hash_values(*values: object) -> str:
    """The SHA-256 of values that JSON can hold, the same in every process."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
