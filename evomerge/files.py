"""Reading text, writes that appear whole or not at all, and content hashes."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from evomerge.errors import InputError


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None


def read_json(path: Path) -> dict[str, Any]:
    """The object that a JSON file holds."""
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Restore the file.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path}: expected a JSON object. Restore the file.")
    return content


def find_path(written: str, folders: Sequence[Path]) -> Path | None:
    """The existing path that a user's file names, from the first of `folders` that has it."""
    for spelling in (written, written.replace("\\", "/")):
        for folder in folders:
            path = folder / os.path.expanduser(spelling)
            if os.path.exists(path):  # Unlike Path's own methods, these two raise on no name, however odd.
                return path
    return None


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{path}: cannot make this folder ({error.strerror}). Choose another place.") from None


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """A path at which to build a file or folder. It replaces `target` only if the block succeeds."""
    target = target.resolve()
    make_folder(target.parent)
    scratch = Path(tempfile.mkdtemp(prefix=f".{target.name}.", dir=target.parent))
    new, old = scratch / "new", scratch / "old"
    try:
        yield new
        if new.is_dir() and target.is_dir():
            target.rename(old)  # A folder that holds files cannot be replaced in one step.
        new.replace(target)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
        shutil.rmtree(scratch)


def write_text(path: Path, text: str) -> None:
    with staged(path) as new, new.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_values(*values: object) -> str:
    """The SHA-256 of values that JSON can hold, the same in every process."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
