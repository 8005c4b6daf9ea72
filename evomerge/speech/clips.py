"""The audio of a data set, read when it is needed, and what is known of it so far."""

import hashlib
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from evomerge.errors import InputError
from evomerge.speech.audio import Waveform, placed, read_samples, resampled
from evomerge.speech.fingerprints import Fingerprint, fingerprint
from evomerge.speech.utterance import Utterance

FIRST_CLIPS = 1000
_FIRST_SECONDS = 3600
_FIRST_SECONDS_OF_MANY = 300
"""So much is decoded when a set is opened. One with more clips cannot be vouched for, and gets only a spot check."""

_FIRST_FAULTS = 10
_THREADS = 8
_AHEAD = 32
"""A skim decodes so many clips side by side, while it is far from its end."""

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Sound:
    """What decoding tells of a clip. The digest is of its samples, wherever and however they are stored."""

    digest: str
    seconds: float


class Clips:
    """A data set's clips, with the sounds of those decoded, and the fingerprints or faults of those inspected."""

    def __init__(self, utterances: Sequence[Utterance]) -> None:
        self.utterances = list(utterances)
        self.sounds: dict[int, Sound] = {}
        self.fingerprints: dict[int, Fingerprint] = {}
        self.faults: dict[int, str] = {}

    def __getstate__(self) -> dict[str, object]:
        """Workers have no use for fingerprints, which take megabytes."""
        return {**vars(self), "fingerprints": {}}

    def __len__(self) -> int:
        return len(self.utterances)

    def take(self, other: "Clips", index: int) -> None:
        """Add one that `other` has decoded."""
        self.sounds[len(self)] = other.sounds[index]
        if index in other.fingerprints:
            self.fingerprints[len(self)] = other.fingerprints[index]
        self.utterances.append(other.utterances[index])

    def only(self, indices: Iterable[int]) -> "Clips":
        """These clips, in this order, with all that is known of them."""
        kept = list(indices)
        part = Clips([self.utterances[old] for old in kept])
        part.sounds = {new: self.sounds[old] for new, old in enumerate(kept) if old in self.sounds}
        part.fingerprints = {new: self.fingerprints[old] for new, old in enumerate(kept) if old in self.fingerprints}
        part.faults = {new: self.faults[old] for new, old in enumerate(kept) if old in self.faults}
        return part

    def read(self, index: int, rate: int) -> Waveform:
        return resampled(*self._decode(index), rate)

    def beginnings(self, samples: int, rate: int) -> list[Waveform]:
        """So many samples of each clip, at most."""
        return _side_by_side(lambda index: self.read(index, rate)[:samples].copy(), range(len(self)))

    def digest(self, index: int) -> str:
        if index not in self.sounds:
            self._decode(index)
        return self.sounds[index].digest

    def inspect(self, index: int) -> Sound | None:
        """None if it is unreadable. `faults` then has the cause."""
        if index not in self.faults and index not in self.fingerprints:
            try:
                self.fingerprints[index] = fingerprint(*self._decode(index))
            except InputError as error:
                self.faults[index] = str(error)
        return self.sounds.get(index)

    def skim(self) -> list[object]:
        """Decode the first clips, and look for the others' files. Gives a mark of each that survives a move.

        The marks of the others are sizes and times, so whoever keeps a transcript must keep its `digest` too.
        """
        marks: list[object] = []
        seconds: float = _FIRST_SECONDS if len(self) <= FIRST_CLIPS else _FIRST_SECONDS_OF_MANY
        for index, utterance in enumerate(self.utterances):
            if seconds > 0 and index < FIRST_CLIPS and len(self.faults) < _FIRST_FAULTS:
                if sound := self.inspect(index):
                    marks.append(sound.digest)
                    seconds -= sound.seconds
                    if index % _AHEAD == 0 and not self.faults and seconds > 2 * _AHEAD * sound.seconds:
                        _side_by_side(self.inspect, range(index + 1, min(index + _AHEAD, len(self), FIRST_CLIPS)))
                continue
            try:
                with placed(utterance):
                    marks.append((utterance.audio.size(), utterance.offset, utterance.duration, utterance.channels))
            except InputError as error:
                self.faults[index] = str(error)
        return marks

    def inspect_all(self) -> None:
        _side_by_side(self.inspect, [index for index in range(len(self)) if index not in self.fingerprints])

    def refuse_faults(self) -> None:
        if self.faults:
            others = len(self.faults) - 1
            more = f" At least {others} more of the {len(self)} clips fail: `evomerge check STUDY` lists all."
            raise InputError(self.faults[min(self.faults)] + (more if others else ""))

    def _decode(self, index: int) -> tuple[Waveform, int]:
        utterance = self.utterances[index]
        samples, rate = read_samples(utterance)
        digest = hashlib.sha256(rate.to_bytes(4))
        digest.update(samples.data)
        sound = Sound(digest.hexdigest()[:32], len(samples) / rate)
        if self.sounds.setdefault(index, sound) != sound:
            raise InputError(f"{utterance.place}: {utterance.audio} has changed while it was in use. Restore it.")
        return samples, rate


def _side_by_side(decode: Callable[[int], _Result], indices: Sequence[int]) -> list[_Result]:
    with ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1)) as threads:
        return list(threads.map(decode, indices))
