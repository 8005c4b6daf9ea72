"""Term lists as users keep them: a term on each line, or a column of a table."""

import csv
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from evomerge.errors import InputError
from evomerge.files import read_text

_HEADINGS = ("term", "keyword", "phrase", "word", "drugname", "drug", "productname", "product", "name")
_SEPARATORS = "\t,;|"
_HEADER_WITHIN = 30
_TABLES = (".csv", ".tsv")
_REMEDY = "Put each term on a line of its own, or head their column `term`."


def read_terms(path: Path) -> list[str]:
    lines = read_text(path).split("\n")
    terms = [term for term in _column(path, lines) if term]
    if not terms:
        raise InputError(f"{path}: it lists no terms. {_REMEDY}")
    return terms


def _column(path: Path, lines: list[str]) -> Iterator[str]:
    header = _find_header(lines)
    if header and len(_cells(lines[header[1]], header[0])) > 1:
        separator, start, column = header
        heading, *rows = _rows(path, lines, start, separator)
        for number, cells in rows:
            if any(cells[len(heading[1]) :]):
                raise InputError(
                    f"{path}, line {number}: it has more fields than the header. Put quotes round the term."
                )
            if cells != heading[1] and len(cells) > column:
                yield cells[column]
        return
    start = header[1] + 1 if header else 0
    for number, line in enumerate(lines[start:], start + 1):
        yield _lone_term(line.strip(), path.suffix.lower() in _TABLES, f"{path}, line {number}")


def _find_header(lines: list[str]) -> tuple[str, int, int] | None:
    """Its separator, its line and the terms' column. In a plain list only the first line can be one."""
    filled = [index for index, line in enumerate(lines) if line.strip(f" {_SEPARATORS}")][:_HEADER_WITHIN]
    found = []
    for index in filled:
        separator = max(_SEPARATORS, key=lambda one: len(_cells(lines[index], one)))
        names = [re.sub(r"[\W_]+", "", cell.casefold()).removesuffix("s") for cell in _cells(lines[index], separator)]
        for rank, heading in enumerate(_HEADINGS):
            if heading in names and (len(names) > 1 or index == filled[0] or not rank):
                found.append((len(names) == 1, index, rank, separator, names.index(heading)))
    if not found:
        return None
    _, index, _, separator, column = min(found)
    return separator, index, column


def _cells(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line[:4096]], delimiter=separator, skipinitialspace=True), [])]


def _rows(path: Path, lines: Sequence[str], start: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    body = (f"{line}\n" for line in lines[start:])
    reader = csv.reader(body, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            yield start + reader.line_num, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise InputError(f"{path}, line {start + reader.line_num}: a quote is misplaced ({error}). Mend it.") from None


def _lone_term(line: str, is_table: bool, place: str) -> str:
    """Outside a table one comma may be a part of a name."""
    line = line.strip(f" {_SEPARATORS}")
    if line.startswith("#"):
        return ""
    if quoted := re.fullmatch(r'"((?:[^"]|"")*)"', line):
        return quoted[1].replace('""', '"')
    if re.search(r"[\t;|]|,.*,|\0", line) or (is_table and "," in line):
        raise InputError(f"{place}: {line!r:.60} has several fields. {_REMEDY}")
    return re.sub(r"^([-*\N{BULLET}]|\d+[.)])\s+", "", line)
