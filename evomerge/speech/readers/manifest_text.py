"""The text of a file that lists clips, in any format. It is measured before it is held in memory."""

import gzip
import os
import zlib
from pathlib import Path
from typing import IO

from evomerge.errors import InputError
from evomerge.files import read_text
from evomerge.limits import MANIFEST_BYTES, MANIFEST_LINE_BYTES, MANIFEST_LINES, in_units

SMALLER = "Name a part of the set."
_CHUNK_BYTES = 2**20


def read_manifest_text(path: Path, gzipped: bool = False) -> str:
    if not os.path.isfile(path):
        cause = "not a plain file" if os.path.exists(path) else "No such file or directory"
        raise InputError(f"{path}: {cause}. Check the path.")
    if not gzipped:
        _check_size(path.stat().st_size, path)
        with path.open(encoding="latin-1") as file:
            _measure(file, path)
        return read_text(path, MANIFEST_BYTES)
    try:
        with gzip.open(path, "rt", encoding="latin-1") as file:
            _measure(file, path)
        with gzip.open(path, "rt", encoding="utf-8-sig") as file:
            return file.read()
    except (OSError, EOFError, zlib.error, UnicodeDecodeError) as error:
        raise InputError(f"{path}: not gzipped UTF-8 text ({error}). Restore it.") from None


def _measure(file: IO[str], path: Path) -> None:
    """As Latin-1, in which a character is a byte."""
    size = lines = unended = 0
    while chunk := file.read(_CHUNK_BYTES):
        if unended + len(chunk.partition("\n")[0]) > MANIFEST_LINE_BYTES:
            raise InputError(
                f"{path}, line {lines + 1}: it is longer than {in_units(MANIFEST_LINE_BYTES)}, which is the limit. "
                "Put each clip on a line of its own."
            )
        size, ends = size + len(chunk), chunk.count("\n")
        lines, unended = lines + ends, len(chunk.rpartition("\n")[2]) + (0 if ends else unended)
        _check_size(size, path)
        if lines + bool(unended) > MANIFEST_LINES:
            raise InputError(f"{path}: it has more than {MANIFEST_LINES:,} lines, which is the limit. {SMALLER}")


def _check_size(size: int, path: Path) -> None:
    if size > MANIFEST_BYTES:
        raise InputError(f"{path}: its text is larger than {in_units(MANIFEST_BYTES)}, which is the limit. {SMALLER}")
