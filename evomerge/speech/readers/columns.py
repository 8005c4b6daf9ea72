"""Which column of a table, or key of a JSON object, holds what; and the utterance that a row describes."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from evomerge.errors import InputError
from evomerge.speech.readers.missing_values import NoTranscripts, is_gap
from evomerge.speech.recordings import Recording
from evomerge.speech.source import Columns
from evomerge.speech.utterance import Utterance

Row = Mapping[str, Any]
"""Values by role: the keys are those of `Columns`."""

_USUAL = {
    "audio": "audio_filepath audio_filename audio file_name audio_file_name audio_path audio_file wav wav_filename "
    "wav_path file_path path file",
    "text": "text sentence transcription transcript normalized_text wrd",
    "speaker": "speaker speaker_id speaker_name client_id spk spk_id",
    "language": "lang language locale",
    "id": "id utterance_id utt_id",
    "offset": "offset start start_time begin begin_time",
    "duration": "duration dur",
    "end": "end end_time stop stop_time",
}
_NO_TEXT = "accent age channel channels corpus dataset gender num_samples sample_rate sampling_rate sex shard_id split"
"""Usual columns that are not read, and are never transcripts."""

_TIMES = ("offset", "duration", "end")
_IGNORED = "none"
_LONGEST_NAME = 200
"""Any of a table's first lines may be its header, and the time to tidy a name grows with its square."""


def _plain(name: str) -> str:
    """`Start (s)`, `File Name` and `fileName` are `start`, `filename` and `filename`."""
    return re.sub(r"[\W_]+(s|sec|secs|seconds)\W*$|[\W_]+", "", name[:_LONGEST_NAME].casefold())


def find_columns(names: Sequence[str], columns: Columns, cut: bool) -> dict[str, list[int]]:
    """By role, the places of the first name that fits.

    If the files are `cut` already, a usual name for a start or an end tells where they were cut from, and is ignored.
    """
    plain = [_plain(name) for name in names]
    found = {}
    named = columns.model_dump(exclude_none=True)
    taken = {_plain(name) for name in named.values()}
    for role, usual in (_USUAL | ({"offset": "offset", "end": ""} if cut else {})).items():
        wanted = [_plain(named[role])] if role in named else [n for n in map(_plain, usual.split()) if n not in taken]
        if role == "audio" and role not in named:
            wanted += [name for name in plain if name.endswith("filename")][:1]
        if named.get(role) in names and plain.count(wanted[0]) > 1:
            found[role] = [index for index, name in enumerate(names) if name == named[role]]
        elif chosen := next((name for name in wanted if name in plain and name != _IGNORED), None):
            found[role] = [index for index, name in enumerate(plain) if name == chosen]
    return found


def may_hold_text(names: Iterable[str], columns: Columns) -> bool:
    """Whether any of these columns is not known to hold something else."""
    usual = " ".join([_NO_TEXT, *(own for role, own in _USUAL.items() if role != "text")]).split()
    named = columns.model_dump(exclude_none=True, exclude={"text"}).values()
    return not set(map(_plain, filter(None, names))) <= set(map(_plain, [*usual, *named]))


def choose_columns(names: Sequence[str], columns: Columns, cut: bool, labelled: bool, place: str) -> dict[str, int]:
    found = find_columns(names, columns, cut)
    named = columns.model_dump(exclude_none=True)
    has = f"It has: {', '.join(filter(None, names)):.300}."
    for role in _USUAL:
        if role == "text" and not labelled:
            found.pop(role, None)
        elif role in found:
            if len(found[role]) > 1:
                raise InputError(f"{place}: `{names[found[role][0]]}` is there twice. Rename one.")
        elif named.get(role, _IGNORED).lower() != _IGNORED:
            raise InputError(f"{place}: `{named[role]}` is missing. {has} Correct `columns`.")
        elif role in ("audio", "text"):
            missing = f"{place}: `{role}` is missing. {has} Name it with `columns: {{{role}: NAME}}`."
            if role == "audio":
                raise InputError(missing)
            if may_hold_text(names, columns):
                raise InputError(f"{missing} For a dev set that has only audio, write `columns: {{text: none}}`.")
            raise NoTranscripts(missing)
    if "offset" in found and "offset" not in named and (onset := [n for n in names if _plain(n) == "onset"]):
        raise InputError(
            f"{place}: beside `{onset[0]}`, an offset may be where a clip ends. Say which is which, as in "
            "`columns: {offset: onset, end: offset}`."
        )
    unread = [name for name in names if re.match("start|begin|onset|offset", _plain(name))]
    if unread and not (cut or "offset" in found or "offset" in named):
        raise InputError(
            f"{place}: `{unread[0]}` may be where the clips start. If so, and in seconds, name it with "
            "`columns: {offset: NAME, end: NAME}`. If not, write `columns: {offset: none}`."
        )
    return {role: index for role, [index] in found.items()}


def text_of(row: Row, role: str, place: str) -> str:
    """The text of a cell that must have a value."""
    value = row.get(role)
    if isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value):
        return str(value)
    if is_gap(value, role):
        raise InputError(f"{place}: `{role}` has no value. Give it one, or remove the line.")
    if not isinstance(value, str) or re.search("[\0\ud800-\udfff]", value):
        raise InputError(f"{place}: `{role}` is wrong: {value!a:.60} is not text. Correct it.")
    return value


def transcript_of(row: Row, place: str) -> str:
    """Empty if it is missing. Blanks stay as they are, since a set's digest is of its texts."""
    value = row.get("text")
    if is_gap(value, "text"):
        return value if isinstance(value, str) and value.isspace() else ""
    return text_of(row, "text", place)


def label_of(row: Row, role: str, place: str) -> str | None:
    """A speaker, a language or an id."""
    return None if is_gap(row.get(role), role) else text_of(row, role, place).strip()


def seconds(value: Any, role: str, place: str) -> float:
    written = str(value).strip()
    # 1,500 may be a second and a half, or 25 minutes.
    if not re.fullmatch(r"[1-9]\d{0,2},\d{3}", written):
        written = written.replace(",", ".")
    try:
        number = float(written)
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise InputError(f"{place}: `{role}` is {value!r:.40}. Write a number of seconds, such as 1.5.")
    return number


def language_of(written: str | None) -> str | None:
    """Without its region: `en-US` is `en`."""
    return re.sub(r"^([A-Za-z]{2,3})[-_][A-Za-z]{2}$", r"\1", written).lower() if written else None


def with_offsets(rows: Iterable[tuple[str, Row]]) -> Iterator[tuple[str, Row]]:
    """A blank time is neither a file's start nor its end. NeMo leaves out a first offset, key and all."""
    listed = list(rows)
    segments = Counter(str(row["audio"]) for _, row in listed if _has(row, "offset"))
    for place, row in listed:
        cut_up = str(row["audio"]) in segments
        if _has(row, "offset"):
            ends = [role for role in ("end", "duration") if role in row]
            whole = segments[str(row["audio"])] == 1 and seconds(row["offset"], "offset", place) == 0
            if ends and not (whole or _has(row, "end") or _has(row, "duration")):
                raise _blank_time(ends[0], place)
        elif "offset" in row and (cut_up or _has(row, "end")):
            raise _blank_time("offset", place)
        elif cut_up and (_has(row, "duration") or _has(row, "end")):
            row = {**row, "offset": 0}
        yield place, row


def _has(row: Row, role: str) -> bool:
    return not is_gap(row.get(role), role)


def _blank_time(role: str, place: str) -> InputError:
    return InputError(
        f"{place}: `{role}` has no value, so it is not known which part of the file is meant. Give it one, or remove "
        "the line."
    )


def utterance_of(row: Row, audio: Recording, name: str, place: str, labelled: bool) -> Utterance:
    """`name` is its id, if the row has none."""
    offset = 0.0
    duration = stated = None
    if _has(row, "offset") or _has(row, "end"):
        times = {role: seconds(row[role], role, place) for role in _TIMES if _has(row, role)}
        offset = times.get("offset", 0.0)
        duration = times.get("duration") or None
        if "end" in times and (duration := times["end"] - offset) <= 0:
            raise InputError(f"{place}: it ends at second {times['end']:g}, and starts at {offset:g}. Correct that.")
    elif _has(row, "duration"):
        # It only describes the file. It is often rounded down, and need not be a number.
        with suppress(InputError):
            stated = seconds(row["duration"], "duration", place)
    speaker = label_of(row, "speaker", place)
    return Utterance(
        id=label_of(row, "id", place) or name + (f"@{offset}" if offset else ""),
        text=transcript_of(row, place) if labelled else "",
        audio=audio,
        place=place,
        offset=offset,
        duration=duration,
        language=language_of(label_of(row, "language", place)),
        speaker=speaker and speaker.removesuffix(".0"),  # pandas writes numbers so, if one is missing.
        stated_seconds=stated,
    )
