"""Recordings become mono waveforms at the rate that a model wants."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from evomerge.errors import InputError
from evomerge.limits import CLIP_HOURS, CLIP_SAMPLES
from evomerge.speech.recordings import Unreadable
from evomerge.speech.utterance import Utterance

Waveform = NDArray[np.float32]

_OVERSHOOT_SECONDS = 0.5
"""By which a segment may pass its recording's end, as in Kaldi."""

_REPLACE = "Replace it with WAV, FLAC, MP3, Ogg or Opus, or remove the line."
_TIMES = (
    "Times are seconds from the file's start. If the file is cut already, set `columns: {offset: none, end: none}`."
)


def read_audio(utterance: Utterance, rate: int) -> Waveform:
    return resampled(*read_samples(utterance), rate)


def resampled(samples: Waveform, source_rate: int, rate: int) -> Waveform:
    return samples if source_rate == rate else soxr.resample(samples, source_rate, rate)


def read_samples(utterance: Utterance) -> tuple[Waveform, int]:
    """At the recording's own rate."""
    audio, channels = utterance.audio, utterance.channels
    with placed(utterance):
        tracks = [_segment(track, utterance) for track in audio.tracks()]
        if len({(len(samples), rate) for samples, rate in tracks}) > 1:
            raise Unreadable(f"the channels {audio} differ in length or rate. Name one of them.")
        samples, rate = tracks[0] if len(tracks) == 1 else (np.hstack([one for one, _ in tracks]), tracks[0][1])
        if channels and max(channels) >= samples.shape[1]:
            raise Unreadable(f"{audio} has no channel {max(channels)}, counting from 0. Correct the line.")
        mono = (samples[:, list(channels)] if channels else samples).mean(axis=1)
        if not (mono.size and np.isfinite(mono).all()):
            raise Unreadable(f"{audio} holds no usable samples. {_REPLACE}")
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


def _segment(track: Path | BinaryIO, utterance: Utterance) -> tuple[Waveform, int]:
    """Frames by channels, and the rate."""
    audio, offset, duration = utterance.audio, utterance.offset, utterance.duration
    try:
        with soundfile.SoundFile(track) as file:
            rate = file.samplerate
            start = round(offset * rate)
            frames = file.frames - start
            if frames <= 0:
                raise Unreadable(f"{audio} has no audio from second {offset:g} on. {_TIMES if start else _REPLACE}")
            if duration is not None:
                if duration > frames / rate + _OVERSHOOT_SECONDS:
                    ends = f"ends at second {file.frames / rate:g}, and the clip at {offset + duration:g}"
                    raise Unreadable(f"{audio} {ends}. {_TIMES}")
                frames = min(frames, round(duration * rate))
            if frames > CLIP_HOURS * 3600 * rate or frames * file.channels > CLIP_SAMPLES:
                raise Unreadable(
                    f"by its header, {audio} gives a clip of {frames / rate / 3600:.3g} hours and "
                    f"{frames * file.channels:,} samples. The limits are {CLIP_HOURS} hours and {CLIP_SAMPLES:,} "
                    "samples. Cut it up with `offset` and `duration`, or if the header is wrong, save it again."
                )
            # An MP3 frame borrows bits from earlier ones, so the first few after a seek come out silent.
            lead = min(start, rate) if file.format == "MP3" else 0
            if start > lead:
                file.seek(start - lead)
            samples = file.read(lead + frames, dtype="float32", always_2d=True)[lead:]
    # TypeError is for a .raw file, which has no header. The others are for absurd times and lengths.
    except (soundfile.SoundFileError, TypeError, ValueError, OverflowError, MemoryError) as error:
        cause = str(error).rpartition(": ")[2].rstrip(".")
        raise Unreadable(f"{audio} is not readable audio ({cause}). {_REPLACE}") from None
    return samples, rate
