"""Common Voice: a TSV file for each split, and their audio in `clips`."""

from collections.abc import Iterator
from pathlib import Path

from evomerge.speech.readers.columns import text_of, utterance_of
from evomerge.speech.readers.tables import read_rows
from evomerge.speech.recordings import AudioFile
from evomerge.speech.source import DataSource
from evomerge.speech.utterance import Utterance


def read_common_voice(path: Path, source: DataSource, labelled: bool) -> Iterator[Utterance]:
    folders = source.audio_folders(path.parent / "clips", path.parent)
    for place, row in read_rows(path, source.columns, labelled, cut=True, quoting=False):
        written = text_of(row, "audio", place)
        # The first releases leave the suffix out.
        audio = AudioFile(written if "." in written else f"{written}.mp3", folders)
        yield utterance_of(row, audio, written, place, labelled)
