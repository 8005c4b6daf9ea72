"""NeMo's manifests, tarred ones too, and other lists of JSON objects."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

from evomerge.files import find_path
from evomerge.speech.archives import Tar, TarMember
from evomerge.speech.readers.columns import Row, choose_columns, label_of, text_of, utterance_of, with_offsets
from evomerge.speech.readers.json_objects import read_records
from evomerge.speech.readers.manifest_text import read_manifest_text
from evomerge.speech.recordings import AudioFile, Recording
from evomerge.speech.source import DataSource
from evomerge.speech.utterance import Utterance


def read_nemo(path: Path, source: DataSource, labelled: bool, cut: bool = False) -> Iterator[Utterance]:
    folders = source.audio_folders(path.parent)

    @cache
    def shard(number: str) -> Tar | None:
        found = find_path(f"audio_{number}.tar", [*folders, path.parent.parent])
        return Tar(found) if found else None

    for place, row in with_offsets(_rows(path, source, labelled, cut)):
        written = text_of(row, "audio", place)
        audio: Recording = (file := AudioFile(written, folders))
        if row["shard"] and (archive := shard(str(row["shard"]))) and not file.found:
            # Further segments of a member are listed as NAME-sub1 and so on.
            audio = TarMember(archive, written, re.sub(r"-sub\d+(?=\.\w+$|$)", "", written))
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
            layouts[keys] = choose_columns(keys, source.columns, cut or own, labelled, place)
        row = {role: record[keys[index]] for role, index in layouts[keys].items()}
        if isinstance(row["audio"], dict):
            row["audio"] = row["audio"].get("path")
        yield place, {**row, "shard": record.get("shard_id")}


def _text_in(written: str | None, folder: Path) -> str | None:
    if not written:
        return None
    return read_manifest_text(find_path(written, [folder, Path.cwd()]) or folder / written).strip() or None


def read_manifest(path: Path, language: str | None = None) -> list[Utterance]:
    """For scripts that have a NeMo manifest. `formats.read_data` takes any source."""
    utterances = read_nemo(path.absolute(), DataSource(path=str(path)), labelled=True)
    return [replace(one, language=language or one.language) for one in utterances]
