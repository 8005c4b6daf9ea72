"""Folders of audio: Hugging Face's, with a metadata file, and bare ones."""

import os
from collections.abc import Iterator
from pathlib import Path

from evomerge.errors import InputError
from evomerge.speech.readers.missing_values import NoTranscripts
from evomerge.speech.readers.nemo import read_nemo
from evomerge.speech.readers.parquet import read_parquet
from evomerge.speech.readers.tables import read_csv
from evomerge.speech.recordings import AUDIO_SUFFIXES, AudioFile
from evomerge.speech.source import DataSource
from evomerge.speech.utterance import Utterance

_READERS = {".csv": read_csv, ".jsonl": read_nemo, ".parquet": read_parquet}
METADATA = tuple(f"metadata{suffix}" for suffix in _READERS)
_TEXT_FILES = (".txt", ".lab", ".trn", ".stm", ".srt", ".vtt", ".textgrid", ".json", ".jsonl", ".csv", ".tsv")


def find_metadata(folder: Path) -> list[Path]:
    return [folder / name for name in sorted(os.listdir(folder)) if name.lower() in METADATA]


def read_audiofolder(path: Path, source: DataSource, labelled: bool) -> Iterator[Utterance]:
    files = find_metadata(path) if path.is_dir() else [path]
    if len(files) != 1:
        raise InputError(f"{path} has {len(files)} of {', '.join(METADATA)}. Name the file that lists its clips.")
    return _READERS.get(files[0].suffix.lower(), read_csv)(files[0], source, labelled, cut=True)


def read_bare_audio(path: Path, source: DataSource, labelled: bool) -> Iterator[Utterance]:
    """One file, or all in a folder and below it."""
    if labelled:
        nearby = path.rglob("*") if path.is_dir() else map(path.with_suffix, _TEXT_FILES)
        may_have_text = any(file.suffix.lower() in _TEXT_FILES and file.is_file() for file in nearby)
        refusal = InputError if may_have_text else NoTranscripts
        raise refusal(f"{path} is audio, not a manifest with transcripts. Name one, such as a CSV of `audio,text`.")
    folder = path if path.is_dir() else path.parent
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        name = file.relative_to(folder)
        if name.suffix.lower() in AUDIO_SUFFIXES and not any(part.startswith(".") for part in name.parts):
            yield Utterance(str(name), "", AudioFile(str(file), [folder]), str(folder))
