"""CSV and TSV files, as programs and spreadsheets save them.

The header tells the separator. `csv.Sniffer` would be misled by titles, and by the commas and quotes in transcripts.
"""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import dropwhile, islice
from pathlib import Path
from statistics import mode

from evomerge.errors import InputError
from evomerge.speech.readers.columns import Row, choose_columns, find_columns, text_of, utterance_of, with_offsets
from evomerge.speech.readers.manifest_text import read_manifest_text
from evomerge.speech.recordings import AUDIO_SUFFIXES, AudioFile
from evomerge.speech.source import Columns, DataSource
from evomerge.speech.utterance import Utterance

_SEPARATORS = "\t,;|"
_HEADER_WITHIN = 30
_AUDIO_NAME = re.compile(rf"\w({'|'.join(map(re.escape, AUDIO_SUFFIXES))})\b", re.IGNORECASE)
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')


def read_csv(path: Path, source: DataSource, labelled: bool, cut: bool = False) -> Iterator[Utterance]:
    # Common Voice's lists are known by their columns, which users' own selections from them may lack.
    folders = source.audio_folders(path.parent, path.parent / "clips")
    for place, row in with_offsets(read_rows(path, source.columns, labelled, cut)):
        written = text_of(row, "audio", place)
        yield utterance_of(row, AudioFile(written, folders), written, place, labelled)


def read_rows(
    path: Path, columns: Columns, labelled: bool, cut: bool, quoting: bool = True
) -> Iterator[tuple[str, Row]]:
    """Each row, after its place. Without `quoting`, a TSV file's quotes are text unless its header has some."""
    lines = read_manifest_text(path).split("\n")
    if (columns.audio or "").isdecimal():
        separator, first, chosen = _numbered(path, lines, columns, labelled)
        header = []
        width = mode(len(_cells(line, separator)) for line in _typical(lines, first))
    else:
        separator, first = _find_header(path, lines, columns, cut)
        header = _cells(lines[first], separator)
        chosen = choose_columns(header, columns, cut, labelled, f"{path}, line {first + 1}")
        width = len(list(dropwhile(lambda name: not name, reversed(header))))
    quoting = quoting or lines[first].startswith('"')
    records = _tabbed(lines, first, quoting) if separator == "\t" else _quoted(path, lines, first, separator)
    for number, cells in records:
        place = f"{path}, line {number}"
        if not any(cells) or cells == header:
            continue
        if any(cells[width:]) or len(cells) <= max(chosen["audio"], chosen.get("text", 0)):
            raise InputError(
                f"{place}: it has {len(cells)} fields where the table has {width}. Keep each clip on one line, "
                f"and put double quotes round a field that holds {separator!r}."
            )
        row = {role: cells[index] for role, index in chosen.items() if index < len(cells)}
        if separator == ";":  # Where spreadsheets separate by semicolons, a comma is the decimal sign.
            row |= {role: row[role].replace(",", ".") for role in ("offset", "duration", "end") if role in row}
        yield place, row


def first_rows(lines: Iterable[str]) -> Iterator[tuple[int, str, list[str]]]:
    """Each of the first lines' indices, with its fields by each separator."""
    filled = ((index, line) for index, line in enumerate(lines) if line.strip())
    for index, line in islice(filled, _HEADER_WITHIN):
        yield from ((index, separator, _cells(line, separator)) for separator in _SEPARATORS)


def _cells(line: str, separator: str) -> list[str]:
    if separator == "\t":
        return [cell[1:-1].replace('""', '"').strip() if _QUOTED.fullmatch(cell) else cell for cell in _split(line)]
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
    except csv.Error:
        return []


def _typical(lines: list[str], first: int) -> list[str]:
    """The lines that tell how wide the table is: its first, and the next ones that name audio."""
    return [lines[first], *filter(_AUDIO_NAME.search, lines[first + 1 : first + _HEADER_WITHIN])]


def _split(line: str) -> list[str]:
    return [cell.strip() for cell in line.split("\t")]


def _find_header(path: Path, lines: list[str], columns: Columns, cut: bool) -> tuple[str, int]:
    """The separator and the line that give the most known columns. Titles may stand above it, but no clips."""
    headers = [
        (len(find_columns(cells, columns, cut)), len(cells), separator, index)
        for index, separator, cells in first_rows(lines)
        if not _AUDIO_NAME.search(lines[index])
    ]
    known, _, separator, index = max(headers, key=lambda header: header[:2], default=(0, 0, "", 0))
    if not known or any(separator in line and _AUDIO_NAME.search(line) for line in lines[:index]):
        top = next((line.strip() for line in lines if line.strip()), None)
        if top is None:
            raise InputError(f"{path}: it lists no utterances. Add a header such as `audio,text`, and a row for each.")
        raise InputError(
            f"{path}: no header with known columns was found (it starts {top!r:.80}). Name them with `columns: "
            "{audio: NAME, text: NAME}`, or if it has no header number them: `columns: {audio: 1, text: 2}`."
        )
    return separator, index


def _numbered(path: Path, lines: list[str], columns: Columns, labelled: bool) -> tuple[str, int, dict[str, int]]:
    """The separator, the first line that names an audio file, and the columns."""
    written = {role: number for role, number in columns.model_dump(exclude_none=True).items() if number != "none"}
    if not all(number.isdecimal() and int(number) for number in written.values()) or labelled > ("text" in written):
        raise InputError(f"{path}: give all its columns by number, from 1, as in `columns: {{audio: 1, text: 2}}`.")
    chosen = {role: int(number) - 1 for role, number in written.items()}
    for index, separator, cells in first_rows(lines):
        if len(cells) > max(chosen.values()) and cells[chosen["audio"]].lower().endswith(AUDIO_SUFFIXES):
            if not any(separator in line and _AUDIO_NAME.search(line) for line in lines[:index]):
                return separator, index, chosen
            break
    raise InputError(
        f"{path}: its first row does not have {max(chosen.values()) + 1} columns, with the name of an audio file in "
        f"column {columns.audio}. Correct the row, `columns` or `format`."
    )


def _tabbed(lines: list[str], first: int, quoting: bool) -> Iterator[tuple[int, list[str]]]:
    """Corpora leave quotes unbalanced in these, so a quote joins fields or lines only where that mends a row."""
    tabs = mode(line.count("\t") for line in _typical(lines, first))
    index = first
    while index < len(lines):
        line = lines[index]
        taken = 1
        cells = _cells(line, "\t") if quoting else _split(line)
        if '"' in line:
            near = lines[index : index + _HEADER_WITHIN]
            lacks_audio = not _AUDIO_NAME.search(line) and any(map(_AUDIO_NAME.search, near))
            if lacks_audio or line.count("\t") != tabs or "\t" not in "".join(near[1:2]):
                reader = csv.reader((f"{one}\n" for one in near), delimiter="\t", strict=True)
                with suppress(csv.Error):
                    joined = next(reader)
                    if len(joined) == tabs + 1 and re.search("[\t\n]", "".join(joined)) and not _swallows(joined):
                        cells, taken = [cell.strip() for cell in joined], reader.line_num
        yield index + 1, cells
        index += taken


def _swallows(cells: list[str]) -> bool:
    return any(_AUDIO_NAME.search(cell.partition("\n")[2]) for cell in cells if "\n" in cell)


def _quoted(path: Path, lines: list[str], first: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    remedy = 'Put double quotes round the whole field, and write "" for each one inside it.'
    body = (f"{line}\n" for line in lines[first:])
    reader = csv.reader(body, delimiter=separator, skipinitialspace=True, strict=True)
    number = first + 1
    try:
        for cells in reader:
            if _swallows(cells):
                raise InputError(f"{path}, line {number}: a quote is left open, and swallows later rows. {remedy}")
            yield number, [cell.strip() for cell in cells]
            number = first + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {number}: a quote is open or misplaced ({error}). {remedy}") from None
