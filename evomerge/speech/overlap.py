"""Which clips of one data set are in others too, found without decoding them all."""

import math
import os
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import accumulate

from evomerge.speech.clips import Clips
from evomerge.speech.utterance import Utterance

_LIKENESSES: tuple[Callable[[Utterance], Hashable], ...] = (
    lambda one: one.text and (one.text.casefold(), one.audio.name),
    lambda one: one.text.casefold(),
    lambda one: (one.audio.name, round(one.offset, 1)),
)
"""What a copy is likely to keep."""

_PATIENCE_SECONDS = 300
"""For each likeness, so much audio is decoded in vain before it is taken for chance, as in a corpus of digits."""


def shared(ours: Clips, others: Sequence[Clips]) -> set[int]:
    """Those of our clips that are a stretch of the same recording as one of theirs, or have the same samples.

    The samples of clips that have not been decoded yet are compared if their transcripts or names agree.
    """
    found = _in_same_recording(ours.utterances, (one for clips in others for one in clips.utterances))
    theirs = {sound.digest for clips in others for sound in clips.sounds.values()}
    if any(len(clips.sounds) + len(clips.faults) < len(clips) for clips in (ours, *others)):
        for likeness in _LIKENESSES:
            _decode_lookalikes(ours, others, likeness, found, theirs)
    return found | {index for index, sound in ours.sounds.items() if sound.digest in theirs}


def _recording(utterance: Utterance) -> Hashable:
    return os.path.normpath(str(utterance.audio)), utterance.channels


def _in_same_recording(ours: Sequence[Utterance], theirs: Iterable[Utterance]) -> set[int]:
    """A segment counts if its middle lies in one of theirs, so that neighbours and rounded times do no harm."""
    names = {one.audio.name for one in ours}
    spans: dict[Hashable, list[tuple[float, float]]] = {}
    for one in theirs:
        if one.audio.name in names:
            spans.setdefault(_recording(one), []).append((one.offset, one.offset + (one.duration or math.inf)))
    starts = {key: sorted(start for start, _ in own) for key, own in spans.items()}
    reach = {key: list(accumulate((end for _, end in sorted(own)), max)) for key, own in spans.items()}
    found = set()
    for index, one in enumerate(ours if spans else ()):
        if (key := _recording(one)) in spans:
            middle = one.offset + (one.duration or 0) / 2
            begun = bisect_right(starts[key], middle if one.duration else math.inf)
            if begun and reach[key][begun - 1] > middle:
                found.add(index)
    return found


def _decode_lookalikes(
    ours: Clips, others: Sequence[Clips], likeness: Callable[[Utterance], Hashable], found: set[int], theirs: set[str]
) -> None:
    """Adds to the clips `found`, and to the digests of `theirs`."""
    twins: dict[Hashable, list[tuple[Clips, int]]] = {}
    for clips in others:
        for index, one in enumerate(clips.utterances):
            twins.setdefault(likeness(one), []).append((clips, index))
    patience: float = _PATIENCE_SECONDS
    for index, one in enumerate(ours.utterances):
        if index in found or not (key := likeness(one)) or key not in twins:
            continue
        fresh = index not in ours.sounds
        if not (sound := ours.inspect(index)):
            continue
        spent = sound.seconds * fresh
        while sound.digest not in theirs and twins[key] and spent <= patience + sound.seconds:
            clips, place = twins[key].pop()
            if place not in clips.sounds and (twin := clips.inspect(place)):
                theirs.add(twin.digest)
                spent += twin.seconds
        if sound.digest in theirs:
            found.add(index)
        elif (patience := patience - spent) <= 0:
            return
