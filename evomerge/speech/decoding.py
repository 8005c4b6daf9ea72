"""The samples of one audio file, or of a span of it. What cannot be had whole is refused."""

import io
import mmap
import os
from collections.abc import Hashable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
import soundfile
from numpy.typing import NDArray

from evomerge.limits import CLIP_HOURS, CLIP_SAMPLES
from evomerge.speech import ffmpeg, wholeness
from evomerge.speech.recordings import Track, Unreadable, kept
from evomerge.speech.wholeness import CUT_SHORT, OVERRUN, Content

REPLACE = "Replace it with a whole file in a usual format, or remove the line."

_UNKNOWN_FRAMES = 2**62
_MP3_SLACK = 3 * 1152
"""Samples with which an encoder may pad the sound, and which its header tells a decoder to drop."""

_ENTRY_BYTES = 2**9
"""About what it takes to keep a file's length in memory."""


@dataclass(frozen=True)
class Span:
    """The part of a recording that is wanted, in seconds. `recording` names it in messages."""

    recording: str
    offset: float = 0.0
    duration: float | None = None

    def frames(self, rate: int) -> tuple[int, int | None]:
        """Its first, and the one after its last."""
        start = round(self.offset * rate)
        return start, None if self.duration is None else start + round(self.duration * rate)

    def check_size(self, frames: int, channels: int, rate: int) -> None:
        if frames > CLIP_HOURS * 3600 * rate or frames * channels > CLIP_SAMPLES:
            raise Unreadable(
                f"{self.recording} gives a clip of {frames / rate / 3600:.3g} hours and "
                f"{frames * channels:,} samples. The limits are {CLIP_HOURS} hours and {CLIP_SAMPLES:,} "
                "samples. Cut it up with `offset` and `duration`, or if the header is wrong, save it again."
            )

    def refusal(self, fault: str) -> Unreadable:
        return Unreadable(f"{self.recording} {fault}. Restore it, save it again, or remove the line.")


@dataclass(frozen=True)
class Decoded:
    """The samples of a span, as frames by channels."""

    samples: NDArray[np.float32]
    rate: int
    end: int
    """The frames that the recording is known to have: all, if the span reaches its end."""


def decode(track: Track, span: Span) -> Decoded:
    try:
        with _mapped(track) as content:
            fault = wholeness.unreported_fault(content) if span.duration is None else None
            if fault:
                raise span.refusal(fault)
            return _by_libsndfile(track, content, span) or _by_ffmpeg(track, span)
    # TypeError is for a .raw file, which has no header. The last three are for absurd times and lengths.
    except (ffmpeg.Undecodable, soundfile.SoundFileError, TypeError, ValueError, OverflowError, MemoryError) as error:
        cause = str(error).rpartition(": ")[2].rstrip(".")
        raise Unreadable(f"{span.recording} is not readable audio ({cause}). {REPLACE}") from None


def _by_libsndfile(track: Track, content: Content, span: Span) -> Decoded | None:
    """None if it does not know the format, or the length."""
    if span.duration is None and wholeness.is_joined_mp3(content):  # Its decoder would print a warning.
        return None
    try:
        file = soundfile.SoundFile(io.BytesIO(track) if isinstance(track, bytes) else track)
    except soundfile.SoundFileError:
        if wholeness.states_mp3_length(content):  # FFmpeg would give what is left of it.
            raise span.refusal(CUT_SHORT) from None
        return None
    with file:
        rate = file.samplerate
        end = file.frames
        fault = wholeness.logged_fault(content, file.extra_info, end)
        if end >= _UNKNOWN_FRAMES or (not end and fault == OVERRUN):
            return None
        slack = _MP3_SLACK if file.format == "MP3" else 0
        if file.format == "MP3":
            # It believes the header, or else guesses from the first frame, and reads no further than that.
            counted = _counted(track, span)
            if counted is None or counted > end + slack:
                return None
            fault = CUT_SHORT if counted + slack < end and wholeness.states_mp3_length(content) else None
            end = min(end, counted)
        start, stop = span.frames(rate)
        if fault and (stop is None or stop > end):
            raise span.refusal(fault)
        frames = (end if stop is None else min(stop, end)) - start
        if frames <= 0:
            return Decoded(np.empty((0, file.channels), np.float32), rate, end)
        span.check_size(frames, file.channels, rate)
        # An MP3 frame borrows bits from earlier ones, so the first few after a seek come out silent.
        lead = min(start, rate) if file.format == "MP3" else 0
        if start > lead:
            file.seek(start - lead)
        samples = file.read(lead + frames, dtype="float32", always_2d=True)[lead:]
    if len(samples) + slack < frames:
        raise span.refusal(CUT_SHORT)
    return Decoded(samples, rate, end)


def _counted(track: Track, span: Span) -> int | None:
    def count() -> int | None:
        with _opened(track) as file:
            return ffmpeg.mp3_samples(file)

    # A recording that is cut into clips comes again for each.
    return count() if span.duration is None else kept(_identity(track), count, lambda _: _ENTRY_BYTES)


def _by_ffmpeg(track: Track, span: Span) -> Decoded:
    pieces: list[NDArray[np.float32]] = []
    with _opened(track) as file, closing(ffmpeg.blocks(file, span.offset)) as blocks:
        for block in blocks:
            start, stop = span.frames(block.rate)
            end = block.start + len(block.samples)
            if not pieces and block.start > start:
                raise span.refusal("cannot be entered in the middle")
            pieces.append(block.samples[max(start - block.start, 0) : None if stop is None else stop - block.start])
            span.check_size(end - start, block.samples.shape[1], block.rate)
            if stop is not None and end >= stop:
                break
    if not pieces:
        raise Unreadable(f"{span.recording} has no audio from second {span.offset:g} on. {REPLACE}")
    return Decoded(np.concatenate(pieces), block.rate, end)


@contextmanager
def _mapped(track: Track) -> Iterator[Content]:
    if isinstance(track, bytes):
        yield track
    else:
        with track.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            yield content


def _opened(track: Track) -> BinaryIO:
    """Without its name, by which FFmpeg would guess at a format that the content does not have."""
    return io.BytesIO(track) if isinstance(track, bytes) else open(os.open(track, os.O_RDONLY), "rb")


def _identity(track: Track) -> Hashable:
    if isinstance(track, bytes):
        return len(track), hash(track)
    stat = track.stat()
    return track, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
