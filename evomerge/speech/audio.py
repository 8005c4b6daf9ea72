"""Recordings become mono waveforms at the rate that a model wants."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import soxr
from numpy.typing import NDArray

from evomerge.errors import InputError
from evomerge.speech.decoding import REPLACE, Span, decode
from evomerge.speech.recordings import Track, Unreadable
from evomerge.speech.utterance import Utterance

Waveform = NDArray[np.float32]

_OVERSHOOT_SECONDS = 0.5
"""By which a segment may pass its recording's end, as in Kaldi."""

_PADDING_SECONDS = 0.25
"""By which programs may differ over the length of a compressed file."""

_OTHER_UNIT = 90
"""A stated duration so many times too long is in frames, milliseconds or samples."""

_TIMES = (
    "Times are seconds from the file's start. If the file is cut already, set `columns: {offset: none, end: none}`."
)


def read_audio(utterance: Utterance, rate: int) -> Waveform:
    return resampled(*read_samples(utterance), rate)


def resampled(samples: Waveform, source_rate: int, rate: int) -> Waveform:
    return samples if source_rate == rate else soxr.resample(samples, source_rate, rate)


def read_samples(utterance: Utterance) -> tuple[Waveform, int]:
    """The mono samples at the recording's own rate, and that rate."""
    audio = utterance.audio
    channels = utterance.channels
    with placed(utterance):
        tracks = [_segment(track, utterance) for track in audio.tracks()]
        if len({(len(samples), rate) for samples, rate in tracks}) > 1:
            raise Unreadable(f"the channels {audio} differ in length or rate. Name one of them.")
        samples, rate = tracks[0] if len(tracks) == 1 else (np.hstack([one for one, _ in tracks]), tracks[0][1])
        if channels and max(channels) >= samples.shape[1]:
            raise Unreadable(f"{audio} has no channel {max(channels)}, counting from 0. Correct the line.")
        mono = (samples[:, list(channels)] if channels else samples).mean(axis=1)
        if not (mono.size and np.isfinite(mono).all()):
            raise Unreadable(f"{audio} holds no usable samples. {REPLACE}")
    return mono, rate


@contextmanager
def placed(utterance: Utterance) -> Iterator[None]:
    """Turn a failure to get at its audio into an InputError that names its line."""
    try:
        yield
    except Unreadable as error:
        raise InputError(f"{utterance.place}: {error}") from None
    except OSError as error:
        raise InputError(f"{utterance.place}: {utterance.audio} cannot be read ({error}). Restore it.") from None


def _segment(track: Track, utterance: Utterance) -> tuple[Waveform, int]:
    """Frames by channels, and the rate."""
    audio, offset, duration = utterance.audio, utterance.offset, utterance.duration
    decoded = decode(track, Span(str(audio), offset, duration))
    seconds = decoded.end / decoded.rate
    if offset >= seconds:
        raise Unreadable(f"{audio} has no audio from second {offset:g} on. {_TIMES if offset else REPLACE}")
    if duration is not None and offset + duration > seconds + _OVERSHOOT_SECONDS:
        raise Unreadable(f"{audio} ends at second {seconds:g}, and the clip at {offset + duration:g}. {_TIMES}")
    if utterance.stated_seconds and _falls_short(seconds, utterance.stated_seconds):
        raise Unreadable(
            f"{audio} lasts {seconds:g} seconds and its `duration` is {utterance.stated_seconds:g}, so it may be cut "
            "short. Restore it, or if the durations are wrong, correct them or set `columns: {duration: none}`."
        )
    return decoded.samples, decoded.rate


def _falls_short(seconds: float, stated: float) -> bool:
    rounding = 1 if stated.is_integer() else _PADDING_SECONDS
    return seconds + rounding < stated < _OTHER_UNIT * seconds
