"""Finding the clips that share audio with another, by their fingerprints."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from evomerge.speech.fingerprints import FRAMES_AT_ONCE, FRAMES_PER_SECOND, Fingerprint

Places = NDArray[np.int64]
Alignments = dict[int, tuple[int, int]]
"""For each shift from our frames to theirs, the first and the last of our frames that suggest it."""

_KEY_BITS = 28
"""Frames are looked up by their lowest bands, which codecs keep best."""

_FLIPS = np.array([0, *(1 << bit for bit in range(_KEY_BITS))], np.uint32)
_PLACE = 2**32 - 1
_MOST_HITS = 16
_NEIGHBOURS = np.array([-8, -4, 4, 8])
_ONES = np.unpackbits(np.arange(2**16, dtype=np.uint16).view(np.uint8)).reshape(-1, 16).sum(axis=1, dtype=np.int16)

_ERROR_RATE = 0.15
"""Frames agree where fewer of their reliable bits differ, over a quarter of a second. By chance, half do."""

_SMOOTHING = np.ones(15)
_NEARLY_ALL = 0.9
_CONTEXT = round(10 * FRAMES_PER_SECOND)
"""So far around what seems alike, two long recordings are compared."""

_EVIDENCE = 200
"""Bits that must agree beyond `_ERROR_RATE`. One syllable can sound like another by chance, but not as closely."""

_AMPLE = 3 * FRAMES_PER_SECOND
"""Clips that overlap at their ends must share half of the shorter, or so many frames."""


class FingerprintIndex:
    """Fingerprints, among which those that share audio with another are found without trying each."""

    def __init__(self, prints: Sequence[Fingerprint]) -> None:
        self._prints = prints
        gap = np.zeros((_NEIGHBOURS.max(), 2), np.uint32)
        self._frames = np.concatenate([gap, *(part for one in prints for part in (one, gap))])
        self._starts = np.cumsum([len(gap), *(len(one) + len(gap) for one in prints)])
        places = np.flatnonzero(self._frames[:, 1])
        # Each entry holds a key above a place, so that one sort in place orders both.
        self._entries = _keys(self._frames[places, 0])
        self._entries |= places
        self._entries.sort()

    def has(self, ours: Fingerprint) -> bool:
        return next(self.matches(ours), None) is not None

    def matches(self, ours: Fingerprint) -> Iterator[int]:
        """The numbers of those that share audio with it."""
        for number, alignments in self._candidates(ours).items():
            if _share_audio(ours, self._prints[number], alignments):
                yield number

    def _candidates(self, ours: Fingerprint) -> dict[int, Alignments]:
        candidates: dict[int, Alignments] = {}
        sounding = np.flatnonzero(ours[:, 1])
        for start in range(0, len(sounding), FRAMES_AT_ONCE):
            here, there = self._hits(ours, sounding[start : start + FRAMES_AT_ONCE])
            numbers = np.searchsorted(self._starts, there, "right") - 1
            shifts = there - self._starts[numbers] - here
            for number, shift, place in zip(numbers.tolist(), shifts.tolist(), here.tolist(), strict=True):
                alignments = candidates.setdefault(number, {})
                first, _ = alignments.get(shift, (place, place))
                alignments[shift] = first, place
        return candidates

    def _hits(self, frames: Fingerprint, places: Places) -> tuple[Places, Places]:
        """Our frames and indexed ones whose keys differ in at most one unreliable bit, and whose neighbours agree."""
        rows, columns = np.nonzero(frames[places, 1:] & _FLIPS == 0)
        keys = _keys(frames[places[rows], 0] ^ _FLIPS[columns])
        first = np.searchsorted(self._entries, keys)
        counts = np.minimum(np.searchsorted(self._entries, keys | _PLACE) - first, _MOST_HITS)
        here = np.repeat(places[rows], counts)
        ranks = np.arange(len(here)) - np.repeat(counts.cumsum() - counts, counts)
        there = self._entries[np.repeat(first, counts) + ranks] & _PLACE

        around = np.clip(here[:, None] + _NEIGHBOURS, 0, len(frames) - 1)
        errors, compared = _bit_errors(frames[around], self._frames[there[:, None] + _NEIGHBOURS])
        likely = errors.sum(axis=1) < _ERROR_RATE * compared.sum(axis=1)
        return here[likely], there[likely]


def _keys(words: NDArray[np.uint32]) -> NDArray[np.int64]:
    keys = (words % 2**_KEY_BITS).astype(np.int64)
    keys <<= 32
    return keys


def _share_audio(ours: Fingerprint, theirs: Fingerprint, alignments: Alignments) -> bool:
    """They do if they agree wherever they meet, or if one is made of pieces of the other, as when pauses are cut out.

    So a jingle or a spliced word that both have does not count, since they differ beside it.
    """
    shorter = min(np.count_nonzero(ours[:, 1]), np.count_nonzero(theirs[:, 1]))
    enough = min(shorter / 2, _AMPLE)
    covered = np.zeros(len(ours), bool)
    for shift, (first, last) in alignments.items():
        start = max(0, -shift, first - _CONTEXT)
        end = min(len(ours), len(theirs) - shift, last + _CONTEXT)
        errors, compared = _bit_errors(ours[start:end], theirs[start + shift : end + shift])
        evidence = compared - errors / _ERROR_RATE
        agreeing = (compared > 0) & (_smoothed(evidence) > 0)
        if evidence[agreeing].sum() < _EVIDENCE:
            continue
        if agreeing.sum() >= max(enough, _NEARLY_ALL * np.count_nonzero(compared)):
            return True
        covered[start:end] |= agreeing
    return bool(covered.sum() >= _NEARLY_ALL * shorter)


def _smoothed(values: NDArray[np.float64]) -> NDArray[np.floating]:
    return np.convolve(values, _SMOOTHING)[len(_SMOOTHING) // 2 :][: len(values)]


def _bit_errors(ours: Fingerprint, theirs: Fingerprint) -> tuple[NDArray[np.int16], NDArray[np.int16]]:
    """For each frame, how many of the bits that are reliable in both differ, and how many there are."""
    reliable = ours[..., 1] & theirs[..., 1]
    return _ones((ours[..., 0] ^ theirs[..., 0]) & reliable), _ones(reliable)


def _ones(words: NDArray[np.uint32]) -> NDArray[np.int16]:
    return _ONES[words & 0xFFFF] + _ONES[words >> 16]
