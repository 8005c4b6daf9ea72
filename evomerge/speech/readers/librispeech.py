"""LibriSpeech: `SPEAKER/CHAPTER/SPEAKER-CHAPTER.trans.txt`, with `ID.flac` beside it."""

import os
from collections.abc import Iterator
from pathlib import Path

from evomerge.errors import InputError
from evomerge.speech.readers.columns import transcript_of
from evomerge.speech.readers.manifest_text import read_keyed_lines
from evomerge.speech.recordings import AUDIO_SUFFIXES, AudioFile
from evomerge.speech.source import DataSource
from evomerge.speech.utterance import Utterance

SUFFIX = ".trans.txt"


def find_transcripts(folder: Path) -> Iterator[Path]:
    """In a chapter's, a speaker's or a subset's folder. Not in the corpus's, which holds dev and test alike."""
    return (file for depth in range(3) for file in folder.glob(f"{'*/' * depth}[!.]*{SUFFIX}"))


def read_librispeech(path: Path, source: DataSource, labelled: bool) -> Iterator[Utterance]:
    for file in sorted(find_transcripts(path)) if path.is_dir() else [path]:
        # Teams convert the audio where it lies. FLAC, the original, wins.
        names = sorted(os.listdir(file.parent), reverse=True)
        audio = {os.path.splitext(name)[0]: name for name in names if name.lower().endswith(AUDIO_SUFFIXES)}
        for place, key, words in read_keyed_lines(file):
            if "-" not in key:
                raise InputError(f"{place}: expected SPEAKER-CHAPTER-NUMBER and its text. Correct the line.")
            text = transcript_of({"text": words}, place) if labelled else ""
            recording = AudioFile(audio.get(key, f"{key}.flac"), [file.parent])
            yield Utterance(key, text, recording, place, speaker=key.partition("-")[0])
