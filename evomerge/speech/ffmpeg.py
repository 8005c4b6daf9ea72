"""What libsndfile does not decode, FFmpeg does: what phones, browsers and dictaphones write."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from av import AudioFrame, AudioStream
    from av.container import InputContainer

_OPTIONS = {
    "format_whitelist": "aac,aiff,amr,asf,caf,flac,matroska,mov,mp3,ogg,w64,wav",
    "protocol_whitelist": "none",
}
"""Whatever its name, a file could be a playlist, which FFmpeg would follow to other files and to the network."""

_LEAD_SECONDS = 2
"""Decoded before a segment, since a frame depends on earlier ones."""

_LOST_SECONDS = 0.25
"""Padding and a recorder's clock account for less."""

_WITHOUT_LENGTH = ("aac", "amr", "mp3", "wav")
"""FFmpeg guesses how long these are."""

_TAGS = (b"ID3", b"TAG", b"APETAGEX")
_DAMAGED = "it is cut short or damaged"


class Undecodable(Exception):
    """FFmpeg cannot decode a file whole. The message is the cause, in a few words."""


class Block(NamedTuple):
    """Decoded samples, as frames by channels, from the frame `start` on."""

    start: int
    samples: NDArray[np.float32]
    rate: int


def blocks(file: BinaryIO, offset: float) -> Generator[Block, None, None]:
    """From a little before the second `offset` to the end."""
    with _container(file) as container:
        yield from _blocks(container, offset)


def mp3_samples(file: BinaryIO) -> int | None:
    """Counted by its frames, without decoding them. None if it is another format."""
    with _container(file) as container:
        stream = _only_stream(container)
        if not stream.codec_context.name.startswith("mp"):
            return None
        ticks = sum(packet.duration or 0 for packet in container.demux(stream))
        return round(ticks * (stream.time_base or 0) * stream.sample_rate)


@contextmanager
def _container(file: BinaryIO) -> Iterator["InputContainer"]:
    import av

    try:
        with av.open(file, "r", options=_OPTIONS, metadata_errors="ignore") as container:
            yield container
    except av.FFmpegError as error:
        raise Undecodable(str(error.strerror)) from None


def _blocks(container: "InputContainer", offset: float) -> Iterator[Block]:
    stream = _only_stream(container)
    frames = _frames(container, stream)
    first = frame = next(frames, None)
    if first is None:
        return
    rate = first.sample_rate
    began = first.time or 0.0
    if offset > _LEAD_SECONDS and stream.time_base:
        container.seek(int((began + offset - _LEAD_SECONDS) / stream.time_base), stream=stream)
        frames = _frames(container, stream)
        frame = next(frames, None)
    if frame is None:
        return
    due = frame.time or 0.0
    position = round((due - began) * rate)
    while frame:
        if (frame.sample_rate, frame.layout.nb_channels) != (rate, first.layout.nb_channels):
            raise Undecodable("its rate or its channels change midway")
        time = due if frame.time is None else frame.time
        if abs(time - due) > _LOST_SECONDS:
            raise Undecodable(f"its sound breaks off at second {position / rate:.1f}")
        yield Block(position, _samples(frame), rate)
        position += frame.samples
        due = time + frame.samples / rate
        frame = next(frames, None)
    if due + _LOST_SECONDS < _stated_seconds(container, stream):
        raise Undecodable(_DAMAGED)


def _stated_seconds(container: "InputContainer", stream: "AudioStream") -> float:
    """0 if it states none. A film may go on after its sound has ended."""
    if container.format.name in _WITHOUT_LENGTH:
        return 0
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    return 0 if container.streams.video else (container.duration or 0) / 1e6


def _only_stream(container: "InputContainer") -> "AudioStream":
    streams = [stream for stream in container.streams.audio if stream.codec_context]
    if len(streams) != 1:
        raise Undecodable(f"it has {len(streams) or 'no'} sound tracks")
    return streams[0]


def _frames(container: "InputContainer", stream: "AudioStream") -> Iterator["AudioFrame"]:
    for packet in container.demux(stream):
        # A WAV file without a size is read in blocks, so that its last is always short.
        if packet.is_corrupt and container.format.name != "wav":
            raise Undecodable(_DAMAGED)
        # MP3 files that were joined have their tags among the frames.
        if not (container.format.name == "mp3" and bytes(packet).startswith(_TAGS)):
            yield from packet.decode()


def _samples(frame: "AudioFrame") -> NDArray[np.float32]:
    stored = frame.to_ndarray()
    samples = stored.T if frame.format.is_planar else stored.reshape(frame.samples, -1)
    if samples.dtype.kind == "f":
        return samples.astype(np.float32)
    scaled = samples.astype(np.float32) / np.float32(2 ** (frame.format.bits - 1))
    return scaled - 1 if samples.dtype.kind == "u" else scaled
