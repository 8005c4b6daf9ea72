"""Lhotse's cuts. Each supervision is an utterance."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, NonNegativeInt, ValidationError, model_validator

from evomerge.errors import InputError
from evomerge.speech.readers.columns import label_of, language_of, transcript_of
from evomerge.speech.readers.json_objects import read_records
from evomerge.speech.readers.kaldi import command_folder
from evomerge.speech.readers.missing_values import NoTranscripts
from evomerge.speech.recordings import AudioFile, Channels, Command, Recording
from evomerge.speech.source import DataSource
from evomerge.speech.utterance import Utterance

_ROUNDING_SECONDS = 1e-3
_Channels = Annotated[tuple[NonNegativeInt, ...], BeforeValidator(lambda one: one if isinstance(one, list) else [one])]


class _Part(BaseModel):
    """An object in a Lhotse manifest. Its keys may have any letter case, and a null counts as absent."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _tidied(cls, content: Any) -> Any:
        if not isinstance(content, dict):
            return content
        return {key.strip().lower(): value for key, value in content.items() if value is not None}


class _Supervision(_Part):
    """A stretch of a cut, with its transcript."""

    id: str
    start: float
    duration: float
    channel: _Channels = ()
    text: str | None = None
    language: str | None = None
    speaker: str | None = None


class _Source(_Part):
    """The file or command that gives some channels of a recording."""

    type: str
    channels: _Channels
    source: str


class _Transform(_Part):
    """A change that Lhotse makes to a recording as it loads it."""

    name: str


class _Recording(_Part):
    """A whole recording, and where its channels come from."""

    id: str
    sources: list[_Source]
    duration: float
    transforms: list[_Transform] = []


class _Cut(_Part):
    """A stretch of a recording, with its supervisions."""

    id: str
    start: float
    duration: float
    channel: _Channels = ()
    supervisions: list[_Supervision]
    recording: _Recording


def read_lhotse(path: Path, source: DataSource, labelled: bool) -> Iterator[Utterance]:
    folders = source.audio_folders(path.parent, *path.parents[1:4])
    working_folder = command_folder(path.parent, source)
    recordings: dict[tuple[str, str], Recording] = {}
    seen: set[tuple[str, str, float]] = set()

    def recording(name: str, part: _Source, place: str) -> Recording:
        if (key := (part.type, part.source)) not in recordings:
            if part.type not in ("file", "command"):
                raise InputError(f"{place}: audio of the type '{part.type}' is not read. Use save_audios() first.")
            recordings[key] = (
                AudioFile(part.source, folders)
                if part.type == "file"
                else Command(name, part.source, working_folder, place, source.allow_commands)
            )
        return recordings[key]

    for place, record in read_records(path):
        cut = _parse(record, place)
        whole = cut.recording
        if labelled and not cut.supervisions:
            is_supervised = any(other.get("supervisions") for _, other in read_records(path))
            refusal = InputError if is_supervised else NoTranscripts
            raise refusal(f"{place}: the cut has no supervision, and so no transcript. Remove it.")
        for supervision in cut.supervisions or [_Supervision(id=cut.id, start=0, duration=cut.duration)]:
            # It may pass the cut's ends, and then stands in the neighbouring cut too. Its text covers all of it.
            start = cut.start + supervision.start
            if (key := (whole.id, supervision.id, round(start, 2))) in seen:
                continue
            seen.add(key)
            if start < -_ROUNDING_SECONDS or supervision.duration <= 0:
                raise InputError(
                    f"{place}: '{supervision.id}' starts before its recording, or has no length. Remove it."
                )
            parts, channels = _tracks(whole.sources, supervision.channel or cut.channel, place)
            audio = [recording(whole.id, part, place) for part in parts]
            to_end = start < _ROUNDING_SECONDS and abs(supervision.duration - whole.duration) < _ROUNDING_SECONDS
            row = vars(supervision)
            yield Utterance(
                id=label_of(row, "id", place) or f"{whole.id}@{start:g}",
                text=transcript_of(row, place) if labelled else "",
                audio=audio[0] if len(audio) == 1 else Channels(audio),
                place=place,
                offset=max(start, 0.0),
                duration=None if to_end else supervision.duration,
                language=language_of(label_of(row, "language", place)),
                speaker=label_of(row, "speaker", place),
                channels=channels,
                stated_seconds=supervision.duration if to_end else None,
                empty_string=supervision.text == "",
            )


def _parse(record: Mapping[str, Any], place: str) -> _Cut:
    remedy = "Name a file of cuts with their recordings, such as `lhotse cut simple` writes."
    if isinstance(tracks := record.get("tracks"), list):
        cuts = [t.get("cut") for t in tracks if isinstance(t, dict) and t.get("type") != "PaddingCut"]
        if len(cuts) != 1 or not isinstance(cuts[0], dict):
            raise InputError(f"{place}: the cut is a mix of several. Use save_audios() first.")
        record = cuts[0]
    try:
        cut = _Cut.model_validate(record)
    except ValidationError as failure:
        error = failure.errors()[0]
        problem = "is missing" if error["type"] == "missing" else f"is wrong ({error['msg']})"
        raise InputError(f"{place}: `{'.'.join(map(str, error['loc']))}` {problem}. {remedy}") from None
    if changes := [one.name for one in cut.recording.transforms if one.name != "Resample"]:
        raise InputError(f"{place}: the transform {changes[0]} is not applied here. Use save_audios() first.")
    return cut


def _tracks(
    sources: Sequence[_Source], wanted: Sequence[int], place: str
) -> tuple[list[_Source], tuple[int, ...] | None]:
    """The sources that have the wanted channels, and these channels' places among theirs."""
    parts = [part for part in sources if not wanted or set(wanted) & set(part.channels)]
    held = [channel for part in parts for channel in part.channels]
    if not held or set(wanted) - set(held):
        raise InputError(f"{place}: the recording has no source for the channels {list(wanted)}. Correct the line.")
    return parts, None if set(wanted or held) == set(held) else tuple(map(held.index, wanted))
