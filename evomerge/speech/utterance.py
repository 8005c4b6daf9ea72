"""The one form that speech data takes inside the package."""

from dataclasses import dataclass

from evomerge.speech.recordings import Recording


@dataclass(frozen=True)
class Utterance:
    """A clip of a recording, with its transcript. Its `id` is unique within its data set."""

    id: str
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

    stated_seconds: float | None = None
    """How long the list says that a recording is, where all of it is read."""

    empty_string: bool = False
    """Whether the transcript is JSON's empty string, which was written on purpose as an empty cell was not."""
