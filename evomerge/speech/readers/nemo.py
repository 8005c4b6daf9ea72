"""NeMo's manifests, tarred ones too, and other lists of JSON objects."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

from evomerge.errors import InputError
from evomerge.files import find_path
from evomerge.speech.archives import Tar, TarMember
from evomerge.speech.readers.columns import (
    Row,
    choose_columns,
    label_of,
    may_hold_text,
    text_of,
    utterance_of,
    with_offsets,
)
from evomerge.speech.readers.json_objects import read_records
from evomerge.speech.readers.manifest_text import read_manifest_text
from evomerge.speech.readers.missing_values import NoTranscripts
from evomerge.speech.recordings import AudioFile
from evomerge.speech.source import DataSource
from evomerge.speech.utterance import Utterance

_SEGMENT = re.compile(r"-sub\d+(?=\.\w+$|$)")  # Further segments of a tarred file are listed as NAME-sub1 and so on.


def read_nemo(path: Path, source: DataSource, labelled: bool, cut: bool = False) -> Iterator[Utterance]:
    folders = source.audio_folders(path.parent)

    @cache
    def shard(number: str) -> Tar | None:
        found = find_path(f"audio_{number}.tar", [*folders, path.parent.parent])
        return Tar(found) if found else None

    for place, row in with_offsets(_rows(path, source, labelled, cut)):
        written = text_of(row, "audio", place)
        file = AudioFile(written, folders)
        archive = shard(str(row["shard"])) if row["shard"] else None
        audio = TarMember(archive, written, _SEGMENT.sub("", written)) if archive and not file.found else file
        utterance = utterance_of(row, audio, written, place, labelled)
        yield replace(utterance, empty_string=True) if row.get("text") == "" else utterance


def _rows(path: Path, source: DataSource, labelled: bool, cut: bool) -> Iterator[tuple[str, Row]]:
    layouts: dict[tuple[str, ...], dict[str, int]] = {}
    for place, record in read_records(path):
        if labelled and "text_filepath" in record and "text" not in record:
            record["text"] = _text_in(label_of(record, "text_filepath", place), path.parent)
        if (keys := tuple(record)) not in layouts:
            # NeMo reads no time but `offset`, so its manifests may carry others that mean something else.
            own = any(key.lower() in ("audio_filepath", "audio_filename") for key in keys)
            try:
                layouts[keys] = choose_columns(keys, source.columns, cut or own, labelled, place)
            except NoTranscripts as error:
                all_keys = {key for _, other in read_records(path) for key in other}
                raise (InputError(str(error)) if may_hold_text(all_keys, source.columns) else error) from None
        row = {role: record[keys[index]] for role, index in layouts[keys].items()}
        if isinstance(row["audio"], dict):
            row["audio"] = row["audio"].get("path")
        yield place, {**row, "shard": record.get("shard_id")}


def _text_in(written: str | None, folder: Path) -> str | None:
    if not written:
        return None
    return read_manifest_text(find_path(written, [folder, Path.cwd()]) or folder / written).strip() or None
