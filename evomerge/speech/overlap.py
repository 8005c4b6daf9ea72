"""Which clips of one data set are in others too."""

import logging
import math
import os
from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Iterable, Sequence
from itertools import accumulate

from evomerge.speech.clips import Clips
from evomerge.speech.fingerprint_index import FingerprintIndex
from evomerge.speech.utterance import Utterance

_MANY_CLIPS = 5000
"""So many take minutes to decode."""


def shared(ours: Clips, others: Sequence[Clips]) -> set[int]:
    """Those of our clips that are in one of theirs or hold one, as a stretch of the same file or as a copy.

    All the clips are decoded, once, since a copy need keep nothing but its sound. Bad ones are left in `faults`.
    """
    if not (len(ours) and any(map(len, others))):
        return set()
    remaining = sum(len(clips) - len(clips.fingerprints) for clips in (ours, *others))
    if remaining > _MANY_CLIPS:
        logging.getLogger("evomerge").warning(f"Decoding {remaining:,} clips, to find any that are in two sets.")
    for clips in (ours, *others):
        clips.inspect_all()
    found = _in_same_recording(ours.utterances, (one for clips in others for one in clips.utterances))

    digests = {sound.digest for clips in others for sound in clips.sounds.values()}
    found.update(index for index, sound in ours.sounds.items() if sound.digest in digests)

    # Threads add the fingerprints in any order.
    theirs = FingerprintIndex([clips.fingerprints[index] for clips in others for index in sorted(clips.fingerprints)])
    return found | {index for index, one in ours.fingerprints.items() if index not in found and theirs.has(one)}


class _Segments:
    """The segments of one recording, sorted so that one that overlaps another is found by bisection."""

    def __init__(self, utterances: Sequence[Utterance]) -> None:
        ordered = sorted(utterances, key=lambda one: one.offset)
        self._starts = [one.offset for one in ordered]
        self._reach = list(accumulate(map(_end, ordered), max))
        self._middles = sorted(map(_middle, ordered))

    def overlap(self, segment: Utterance) -> bool:
        """Whether its middle lies in one of them, or the reverse. So neighbours and rounded times do no harm."""
        begun = bisect_right(self._starts, _middle(segment))
        if begun and self._reach[begun - 1] > _middle(segment):
            return True
        return bisect_left(self._middles, segment.offset) < bisect_left(self._middles, _end(segment))


def _end(segment: Utterance) -> float:
    return segment.offset + (segment.duration or math.inf)


def _middle(segment: Utterance) -> float:
    """The start, for one that lasts to the end of its recording."""
    return segment.offset + (segment.duration or 0) / 2


def _recording(utterance: Utterance) -> Hashable:
    return os.path.normpath(str(utterance.audio)), utterance.channels


def _in_same_recording(ours: Sequence[Utterance], theirs: Iterable[Utterance]) -> set[int]:
    names = {one.audio.name for one in ours}
    by_recording: dict[Hashable, list[Utterance]] = {}
    for one in theirs:
        if one.audio.name in names:
            by_recording.setdefault(_recording(one), []).append(one)
    segments = {recording: _Segments(own) for recording, own in by_recording.items()}
    recordings = enumerate(map(_recording, ours))
    return {index for index, key in recordings if key in segments and segments[key].overlap(ours[index])}
