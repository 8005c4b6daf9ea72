"""LibriSpeech: `SPEAKER/CHAPTER/SPEAKER-CHAPTER.trans.txt`, with `ID.flac` beside it."""

import os
from collections.abc import Iterator
from pathlib import Path

from evomerge.errors import InputError
from evomerge.speech.readers.columns import transcript_of
from evomerge.speech.readers.manifest_text import read_manifest_text
from evomerge.speech.recordings import AUDIO_SUFFIXES, AudioFile
from evomerge.speech.source import DataSource
from evomerge.speech.utterance import Utterance

SUFFIX = ".trans.txt"


def find_transcripts(folder: Path) -> Iterator[Path]:
    """In a chapter's, a speaker's or a subset's folder. Not in the corpus's, which holds dev and test alike."""
    return (file for depth in range(3) for file in folder.glob(f"{'*/' * depth}[!.]*{SUFFIX}"))


def read_librispeech(path: Path, source: DataSource, labelled: bool) -> Iterator[Utterance]:
    for file in sorted(find_transcripts(path)) if path.is_dir() else [path]:
        home = file.parent
        # Teams convert the audio where it lies. FLAC, the original, wins.
        names = [name for name in sorted(os.listdir(home), reverse=True) if name.lower().endswith(AUDIO_SUFFIXES)]
        audio = {os.path.splitext(name)[0]: name for name in names}
        for number, line in enumerate(read_manifest_text(file).split("\n"), 1):
            if fields := line.split(maxsplit=1):
                key, place = fields[0], f"{file}, line {number}"
                if "-" not in key:
                    raise InputError(f"{place}: expected SPEAKER-CHAPTER-NUMBER and its text. Correct the line.")
                text = transcript_of({"text": "".join(fields[1:]).strip()}, place) if labelled else ""
                recording = AudioFile(audio.get(key, f"{key}.flac"), [home])
                yield Utterance(key, text, recording, place, speaker=key.partition("-")[0])
