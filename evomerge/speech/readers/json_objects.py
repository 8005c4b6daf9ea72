"""Files of JSON objects: one on each line, or indented, or in one array; perhaps gzipped."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from evomerge.errors import InputError
from evomerge.speech.readers.manifest_text import read_manifest_text

# Numbers stay as they are written, since a transcript may be one. NaN is how pandas writes a gap.
_DECODER = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=lambda _: None)
_BETWEEN = re.compile(r"[\s,\[\]\ufeff]*")


def read_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object, after its place in the file."""
    text = read_manifest_text(path)
    line = 1
    start = end = on_line = 0
    while (gap := _BETWEEN.match(text, end)) and gap.end() < len(text):
        line_ends = text.count("\n", start, gap.end())
        start = gap.end()
        line += line_ends
        on_line = 1 if line_ends else on_line + 1
        place = f"{path}, line {line}" + (f", entry {on_line}" if on_line > 1 else "")
        try:
            record, end = _DECODER.raw_decode(text, start)
            cause = f"it starts {text[start : start + 30].splitlines()[0]!r}"
        except (json.JSONDecodeError, RecursionError) as error:
            record, cause = None, str(error)
        if not isinstance(record, dict):
            raise InputError(f"{place}: not a JSON object ({cause}). Write one on each line, and nothing else.")
        yield place, record
    if text.lstrip().startswith("[") and not text.rstrip().endswith("]"):
        raise InputError(f"{path}: its list is not closed, so it may be cut short. Restore it.")
