"""The one form that speech data takes inside the package."""

from dataclasses import dataclass

from evomerge.speech.recordings import Recording


@dataclass(frozen=True)
class Utterance:
    id: str
    """Unique within its data set."""

    text: str
    audio: Recording
    place: str
    """The file and line that describe it, for messages."""

    offset: float = 0.0
    duration: float | None = None
    """In seconds. None reads to the end of the recording."""

    language: str | None = None
    speaker: str | None = None
    channels: tuple[int, ...] | None = None
    """Those to average, from 0. None is all."""
