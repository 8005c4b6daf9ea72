"""Kaldi's data folders, and ESPnet's dumps."""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from evomerge.errors import InputError
from evomerge.speech.archives import ArkEntry
from evomerge.speech.readers.columns import utterance_of
from evomerge.speech.readers.manifest_text import read_keyed_lines
from evomerge.speech.readers.missing_values import NoTranscripts
from evomerge.speech.recordings import AUDIO_SUFFIXES, AudioFile, Channels, Command, Recording
from evomerge.speech.source import DataSource
from evomerge.speech.utterance import Utterance

_DEPTH = 4
"""Below its recipe's folder, as in `dump/raw/org/dev`."""

_PROMPT = re.compile(r"<([a-z]{2,3}|nolang)>\s*<(?:asr|transcribe|st_\w+)>")
_TIMESTAMP = re.compile(r"<(?:\d+\.\d+|notimestamps)>")
"""OWSM's transcripts begin with the language and the task, and have times among their words."""

_TEXT_FILE = re.compile("text|txt|trans|trn|stm", re.IGNORECASE)
"""In the name of a file that may hold transcripts."""

_Table = dict[str, tuple[str, str]]
"""By id, the rest of its line and the place."""


def read_kaldi(path: Path, source: DataSource, labelled: bool) -> Iterator[Utterance]:
    folder = path if path.is_dir() else path.parent
    scp = path if path.suffix.lower() == ".scp" else folder / "wav.scp"
    recordings = _read_table(scp)
    if labelled and not any(_TEXT_FILE.search(file.name) for file in folder.iterdir()):
        raise NoTranscripts(f"{folder / 'text'}: No such file or directory. Add it, with a transcript for each clip.")
    texts = _read_table(folder / "text") if labelled else {}
    segments, speakers, languages = (
        _read_table(folder / name) if (folder / name).exists() else {} for name in ("segments", "utt2spk", "utt2lang")
    )
    clips, listing = (segments, "segments") if segments else (recordings, scp.name)
    _check_ids(texts, clips, listing)
    _check_ids(clips if labelled else {}, texts, "text")

    folders = source.audio_folders(folder, *folder.parents[:_DEPTH])
    working_folder = command_folder(folder, source)
    file = cache(lambda written: AudioFile(written, folders))

    @cache
    def recording(key: str) -> Recording:
        written, place = recordings[key]
        if written.endswith("|"):
            return Command(key, written[:-1].strip(), working_folder, place, source.allow_commands)
        if not written:
            raise InputError(f"{place}: '{key}' has no path. Add one, or remove the line.")
        paths = written.split()
        paths = paths if all(one.lower().endswith(AUDIO_SUFFIXES) or _in_archive(one) for one in paths) else [written]
        parts = [ArkEntry(key, file(m[1]), int(m[2])) if (m := _in_archive(one)) else file(one) for one in paths]
        return parts[0] if len(parts) == 1 else Channels(parts)

    for key, (rest, place) in clips.items():
        speaker, language, text = (table.get(key, [""])[0] for table in (speakers, languages, texts))
        if prompt := _PROMPT.match(text):
            text = " ".join(_TIMESTAMP.sub(" ", text[prompt.end() :]).split())
            language = language or prompt[1].replace("nolang", "")
        row = {"id": key, "text": text, "speaker": None if speaker == key else speaker, "language": language}
        name = key
        if segments:
            name, row["offset"], row["end"] = _segment(rest.split(), recordings, place)
        yield utterance_of(row, recording(name), key, place, labelled)


def command_folder(folder: Path, source: DataSource) -> Path:
    """Commands are written for the recipe's folder, which has a path.sh."""
    if source.audio_folder:
        return Path(source.audio_folder)
    return next((parent for parent in folder.parents[:_DEPTH] if (parent / "path.sh").exists()), Path.cwd())


def _in_archive(written: str) -> re.Match[str] | None:
    return re.fullmatch(r"(.+):([0-9]{1,18})", written)


def _segment(fields: Sequence[str], recordings: _Table, place: str) -> tuple[str, str, str | None]:
    if len(fields) != 3:
        raise InputError(f"{place}: expected an id, a recording, a start and an end. Correct the line.")
    name, start, end = fields
    if name not in recordings:
        raise InputError(f"{place}: wav.scp has no recording '{name}'. Add it, or remove the line.")
    return name, start, None if re.fullmatch(r"-1(\.0*)?", end) else end


def _read_table(path: Path) -> _Table:
    table: _Table = {}
    for place, key, rest in read_keyed_lines(path):
        if key in table:
            raise InputError(f"{place}: '{key}' is there twice. Remove one.")
        table[key] = rest, place
    return table


def _check_ids(table: _Table, other: _Table, name: str) -> None:
    if lone := [key for key in table if key not in other]:
        more = f", nor are {len(lone) - 1} more" * (len(lone) > 1)
        raise InputError(
            f"{table[lone[0]][1]}: '{lone[0]}' is not in `{name}`{more}. Add or remove lines, as fix_data_dir.sh does."
        )
