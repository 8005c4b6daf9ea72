"""The text of a file that lists clips, in any format. It is measured before it is held in memory."""

import gzip
import os
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO

from evomerge.errors import InputError
from evomerge.limits import MANIFEST_BYTES, MANIFEST_LINE_BYTES, MANIFEST_LINES, in_units

PAST_THE_LIMIT = "which is the limit. Name a part of the set."


def read_manifest_text(path: Path) -> str:
    if not os.path.isfile(path):
        cause = "not a plain file" if os.path.exists(path) else "No such file or directory"
        raise InputError(f"{path}: {cause}. Check the path.")
    open_text = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with open_text(path, "rt", encoding="latin-1") as file:  # In Latin-1 a character is a byte.
            _check_size(file, path)
        with open_text(path, "rt", encoding="utf-8-sig") as file:
            return file.read()
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path}: not gzipped text ({error}). Restore it.") from None


def read_keyed_lines(path: Path) -> Iterator[tuple[str, str, str]]:
    """Each line's place, its first word and the rest, as in Kaldi's tables."""
    for number, line in enumerate(read_manifest_text(path).split("\n"), 1):
        if fields := line.split(maxsplit=1):
            yield f"{path}, line {number}", fields[0], "".join(fields[1:]).strip()


def _check_size(file: IO[str], path: Path) -> None:
    size = 0
    for number, line in enumerate(iter(partial(file.readline, MANIFEST_LINE_BYTES + 1), ""), 1):
        size += len(line)
        if len(line) > MANIFEST_LINE_BYTES:
            limit = f"{in_units(MANIFEST_LINE_BYTES)}, which is the limit"
            raise InputError(f"{path}, line {number}: it is longer than {limit}. Put each clip on a line of its own.")
        if number > MANIFEST_LINES:
            raise InputError(f"{path}: it has more than {MANIFEST_LINES:,} lines, {PAST_THE_LIMIT}")
        if size > MANIFEST_BYTES:
            raise InputError(f"{path}: its text is larger than {in_units(MANIFEST_BYTES)}, {PAST_THE_LIMIT}")
