"""NeMo-style manifests: one JSON object on each line."""

import json
from collections import Counter
from pathlib import Path

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, NonNegativeFloat, ValidationError

from evomerge.errors import InputError
from evomerge.files import find_path, read_text
from evomerge.speech.utterance import Utterance

_EXAMPLE = '{"audio_filepath": "clip.wav", "text": "what is said"}'
_AUDIO_SUFFIXES = (".flac", ".mp3", ".ogg", ".opus", ".wav")


class _Row(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)

    audio_filepath: str = Field(validation_alias=AliasChoices("audio_filepath", "audio_filename"))
    text: str = Field(validation_alias=AliasChoices("text", "normalized_text"))
    offset: NonNegativeFloat | None = None
    duration: NonNegativeFloat | None = None
    lang: str | None = Field(None, validation_alias=AliasChoices("lang", "language"))
    speaker: str | None = None


def read_manifest(path: Path, language: str | None = None, labelled: bool = True) -> list[Utterance]:
    """`language` overrides what the lines say. If it is not `labelled`, transcripts are neither needed nor kept."""
    if path.suffix.lower() in _AUDIO_SUFFIXES:
        raise InputError(f"{path} is audio, not a manifest. Name a file of lines such as {_EXAMPLE}.")
    utterances = []
    uses: Counter[str] = Counter()
    # Not splitlines: a transcript may hold a Unicode line separator.
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        row = _parse(line, place, labelled)
        name = row.audio_filepath + (f"@{row.offset}" if row.offset else "")
        uses[name] += 1
        utterances.append(
            Utterance(
                id=name if uses[name] == 1 else f"{name}#{uses[name]}",
                text=row.text,
                audio=_find_audio(row.audio_filepath, path.parent, place),
                place=place,
                offset=row.offset or 0.0,
                # Without an offset the duration only describes the file, and is often rounded down.
                duration=None if row.offset is None else row.duration or None,
                language=language or row.lang or None,
                speaker=row.speaker,
            )
        )
    if not utterances:
        raise InputError(f"{path}: it lists no utterances. Add lines such as {_EXAMPLE}.")
    return utterances


def _parse(line: str, place: str, labelled: bool) -> _Row:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise InputError(f"{place}: not a JSON object. Write one on each line, such as {_EXAMPLE}.")
    fields = {key.strip().lower(): value for key, value in fields.items()}
    try:
        return _Row.model_validate(fields if labelled else {**fields, "text": ""})
    except ValidationError as failure:
        error = failure.errors()[0]
        problem = "is missing" if error["type"] == "missing" else f"is wrong ({error['msg']})"
        raise InputError(f"{place}: `{error['loc'][0]}` {problem}. A line looks like {_EXAMPLE}.") from None


def _find_audio(written: str, folder: Path, place: str) -> Path:
    if path := find_path(written, [folder, Path.cwd()]):
        return path.absolute()
    raise InputError(f"{place}: there is no audio file {folder / written}. Correct the path, or remove the line.")
