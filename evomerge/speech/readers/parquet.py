"""Parquet files, with the audio inside them as Hugging Face's data sets have it, or with its paths."""

import os
import re
import tempfile
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from evomerge.errors import InputError
from evomerge.limits import MANIFEST_LINES
from evomerge.speech.readers.columns import Row, choose_columns, find_columns, text_of, utterance_of, with_offsets
from evomerge.speech.readers.manifest_text import PAST_THE_LIMIT
from evomerge.speech.recordings import AudioFile, Recording, Track, Unreadable, kept, stem_of
from evomerge.speech.source import DataSource
from evomerge.speech.utterance import Utterance

_SPLIT = re.compile(r"(?<![a-z])(train|dev|valid|validation|validated|test|eval|other|invalidated)(?![a-z])")
_LARGE_GROUP_BYTES = 2**28
_BATCH_ROWS, _BUFFER_BYTES = 16, 2**20


def find_shards(folder: Path) -> Iterator[Path]:
    return (file for depth in range(3) for file in folder.glob(f"{'*/' * depth}[!.]*.parquet"))


def read_parquet(path: Path, source: DataSource, labelled: bool, cut: bool = False) -> Iterator[Utterance]:
    files = sorted(find_shards(path)) if path.is_dir() else [path]
    sets = {(file.parent, *_SPLIT.findall(file.name.lower())): file for file in reversed(files)}
    if len(sets) > 1:
        first, *_, last = sorted(str(file.relative_to(path)) for file in sets.values())
        raise InputError(
            f"{path} holds several sets, such as {first} and {last}. Name one file, or a pattern like `test-*.parquet`."
        )
    for file in files:
        with _opened(file, InputError) as table:
            if table.metadata.num_rows > MANIFEST_LINES:
                raise InputError(f"{file}: it has more than {MANIFEST_LINES:,} rows, {PAST_THE_LIMIT}")
            leaves = {column.path for column in table.schema}
            yield from read_columns(
                file, table.schema_arrow, leaves, partial(_rows, file, table), source, labelled, cut
            )


def read_columns(
    path: Path,
    schema: Any,
    leaves: Collection[str],
    read_rows: Callable[[dict[str, str], str | None], Iterator[tuple[str, Row]]],
    source: DataSource,
    labelled: bool,
    cut: bool = False,
) -> Iterator[Utterance]:
    """Of a file with this Arrow schema. `read_rows` takes the column of each role, and that of any embedded audio."""
    names = schema.names
    columns = source.columns
    folders = source.audio_folders(path.parent)
    # By the column that holds audio, the part of it that has the encoded file.
    embedded = {field.name: field.name for field in schema if "binary" in str(field.type).partition("<")[0]}
    embedded |= {name: f"{name}.bytes" for name in names if f"{name}.bytes" in leaves}
    if len(embedded) == 1 and not columns.audio:
        columns = columns.model_copy(update={"audio": next(iter(embedded))})
    inside = any(names[index] in embedded for index in find_columns(names, columns, cut).get("audio", ()))
    places = choose_columns(names, columns, cut or inside, labelled, str(path))
    chosen = {role: names[index] for role, index in places.items()}
    audio = chosen["audio"]
    if f"{audio}.path" in leaves and (inside or not any(leaf.startswith(f"{audio}.array") for leaf in leaves)):
        chosen["audio"] = f"{audio}.path"
    elif inside:
        del chosen["audio"]
    elif audio not in leaves:
        raise InputError(f"{path}: `{audio}` holds neither audio files nor their paths. Cast it to datasets.Audio.")

    rows = read_rows(chosen, embedded[audio] if inside else None)
    for number, (place, row) in enumerate(rows if inside else with_offsets(rows), 1):
        written = str(row.get("audio") or "") if inside else text_of(row, "audio", place)
        file = AudioFile(written, folders)
        recording = _Cell(row["group"], row["at"], number, file if written else None) if inside else file
        yield utterance_of(row, recording, written or f"{path.stem}/{number}", place, labelled)


def _rows(path: Path, table: Any, chosen: dict[str, str], embedded: str | None) -> Iterator[tuple[str, Row]]:
    """Each with its place. A row also has its `group`, and where it is `at` in that."""
    number = 0
    for index in range(table.num_row_groups):
        cells = table.read_row_group(index, columns=list(dict.fromkeys(chosen.values()))).flatten().to_pydict()
        about = table.metadata.row_group(index)
        group = (_LargeGroup if about.total_byte_size > _LARGE_GROUP_BYTES else Group)(path, index, embedded or "")
        for at in range(about.num_rows):
            number += 1
            row = {role: cells[name][at] if name in cells else None for role, name in chosen.items()}
            yield f"{path}, row {number}", {**row, "group": group, "at": at}


@contextmanager
def _opened(path: Path, failure: type[Exception]) -> Iterator[Any]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as table:
            yield table
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise failure(f"{path} is not a readable Parquet file ({error}). Download or write it again.") from None


class Group:
    """A row group, which is Parquet's unit of reading: the audio of some hundred rows."""

    def __init__(self, path: Path, index: int, column: str) -> None:
        self.path = path
        self._index = index
        self._column = column

    def cell(self, at: int) -> bytes | None:
        return kept(self, self._read, lambda column: column.nbytes)[at].as_py()

    def _read(self) -> Any:
        with _opened(self.path, Unreadable) as table:
            return table.read_row_group(self._index, columns=[self._column]).flatten().column(0)


class _LargeGroup(Group):
    """A row group too large for memory, as pandas writes. It can be read only in order, so it is copied to a file."""

    def __init__(self, path: Path, index: int, column: str) -> None:
        super().__init__(path, index, column)
        self._ends = [0]
        self._lock = threading.Lock()
        self._copying = self._copy()

    def cell(self, at: int) -> bytes | None:
        with self._lock:
            while len(self._ends) <= at + 1:
                if next(self._copying, None) is None:
                    raise Unreadable(f"{self.path} is damaged at an earlier row. Download or write it again.")
        return os.pread(self._file.fileno(), self._ends[at + 1] - self._ends[at], self._ends[at])

    def _copy(self) -> Iterator[bool]:
        self._file = tempfile.TemporaryFile(prefix="evomerge")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        with _opened(self.path, Unreadable) as table:
            for batch in table.iter_batches(_BATCH_ROWS, [self._index], [self._column]):
                cells = batch.column(0) if self._column in batch.schema.names else batch.column(0).flatten()[0]
                for content in cells.to_pylist():
                    self._ends.append(self._ends[-1] + self._file.write(content or b""))
                self._file.flush()
                yield True


@dataclass(eq=False)
class _Cell(Recording):
    """The audio in the row `number` of a table, which is `at` in its group. `file` is read if it has no bytes."""

    group: Group
    at: int
    number: int
    file: AudioFile | None

    def __post_init__(self) -> None:
        self.name = self.file.name if self.file else f"{stem_of(self.group.path.name)}/{self.number}"

    def __str__(self) -> str:
        return f"the audio in row {self.number} of {self.group.path}"

    def size(self) -> int:
        return self.group.path.stat().st_size

    def tracks(self) -> Sequence[Track]:
        if content := self.group.cell(self.at):
            return [content]
        if not self.file:
            raise Unreadable("its audio has neither bytes nor a path. Remove the row.")
        return self.file.tracks()
