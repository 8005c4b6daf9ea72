"""Missing data. A cell with nothing in it is no value, least of all a transcript of silence."""

import logging
import math
from collections.abc import Sequence

import regex

from evomerge.errors import InputError
from evomerge.speech.source import DataSource
from evomerge.speech.utterance import Utterance

SILENCE = "If nobody speaks in them, add `blank_text: silence` to the set, or write a marker such as [noise]."

_BLANK = regex.compile(r"[\s\p{Default_Ignorable_Code_Point}]*")
_NO_WORDS = {"NaN", "N/A", "n/a", "#N/A", "<NA>", r"\N"}
_NO_NAMES = _NO_WORDS | {"None", "null", "NULL"}
_GAPS = {
    "audio": set(),
    "text": _NO_WORDS | {"IGNORE_TIME_SEGMENT_IN_SCORING", "ignore_time_segment_in_scoring"},
    "language": _NO_NAMES | {"NA"},
    "speaker": _NO_NAMES | {"nan"},
    "id": _NO_NAMES | {"nan"},
}
"""What programs write for a gap, where it can mean nothing else: `NA` may be initials, and `nan` is a language."""

_NO_TIMES = _NO_NAMES | {"NA", "nan"}


class NoTranscripts(InputError):
    """The refusal of a set that has no transcript, and nothing that may be one under another name."""


def is_gap(value: object, role: str) -> bool:
    if isinstance(value, str):
        return bool(_BLANK.fullmatch(value)) or value.strip() in _GAPS.get(role, _NO_TIMES)
    return value is None or (isinstance(value, float) and math.isnan(value))


def transcribed(utterances: list[Utterance], source: DataSource) -> list[Utterance]:
    """Less those whose transcript is missing."""
    missing = [one for one in utterances if is_gap(one.text, "text")]
    if not missing or source.blank_text == "silence" or is_noise_manifest(utterances):
        return utterances
    gaps = f"{missing[0].place}: `text` has no value, so"
    if len(missing) == len(utterances):
        raise NoTranscripts(
            f"{gaps} this clip cannot be scored, nor can any other of the set. Transcribe them. {SILENCE}"
        )
    logging.getLogger("evomerge").warning(
        f"{gaps} this clip is left out ({len(missing)} of {len(utterances)} in all). {SILENCE}"
    )
    return [one for one in utterances if not is_gap(one.text, "text")]


def is_noise_manifest(utterances: Sequence[Utterance]) -> bool:
    """JSON has `null` for a gap, and so lists of noise have `"text": ""` throughout."""
    blank = [one for one in utterances if is_gap(one.text, "text")]
    has_words = any(sign.isalnum() for one in utterances for sign in one.text)
    return bool(blank) and all(one.empty_string for one in blank) and not has_words
