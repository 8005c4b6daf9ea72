"""Acoustic fingerprints, which a copy of a recording keeps and another recording of the same words does not.

After Haitsma and Kalker, "A Highly Robust Audio Fingerprinting System" (ISMIR 2002), with frames short enough for a
single word. The energies are taken in decibels, so that a bit's margin tells whether it will survive a codec.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from evomerge.speech.audio import Waveform, resampled

Fingerprint = NDArray[np.uint32]
"""Frames by 2: the paper's 32-bit sub-fingerprint, and a mask of its reliable bits. A silent frame has none."""

_RATE = 4000
_FRAME = 512
_HOP = 64
FRAMES_PER_SECOND = _RATE / _HOP
FRAMES_AT_ONCE = 2048

_LAG = 4
"""A bit compares frames so far apart, and so hardly depends on where a copy's frames happen to start."""

_WINDOW = np.hanning(_FRAME).astype(np.float32)
_EDGES = np.rint(np.geomspace(250, 1800, 34) * _FRAME / _RATE).astype(int)
"""Of the 33 bands, in bins."""

_FLOOR = 1e-4
"""Of a frame's energy. What lies below is a codec's to change."""

_MARGIN_DB = 3.0
_FEWEST_BITS = 8
_QUIET = 1e-3
"""A frame is silent below this share of the energy of the loudest within two seconds."""

_IMPURITY = 3e-3
"""The share of its energy by which a pure tone may depart from a sine wave."""


def fingerprint(samples: Waveform, rate: int) -> Fingerprint:
    """Pure tones have an empty one, since they sound the same whenever they are played."""
    audio = resampled(samples / (abs(samples).max() or 1), rate, _RATE)
    if _is_tonal(audio):
        return np.zeros((0, 2), np.uint32)
    bands = _band_energies(audio)
    energy = bands.sum(axis=1)
    levels = 10 * np.log10(bands + _FLOOR * energy[:, None] + 1e-30)
    slopes = levels[:, :-1] - levels[:, 1:]
    changes = slopes[_LAG:] - slopes[:-_LAG]

    reach = round(2 * FRAMES_PER_SECOND)
    loudest = sliding_window_view(np.pad(energy, reach), 2 * reach + 1).max(axis=1)
    loud = energy > _QUIET * loudest
    reliable = (abs(changes) > _MARGIN_DB) & (loud[_LAG:] & loud[:-_LAG])[:, None]
    reliable[reliable.sum(axis=1) < _FEWEST_BITS] = False
    return np.packbits(np.hstack([changes > 0, reliable]), axis=1, bitorder="little").view("<u4")


def _band_energies(audio: Waveform) -> NDArray[np.float32]:
    """Frames by bands."""
    padded = np.pad(audio, (_FRAME // 2, _FRAME // 2 + _LAG * _HOP))
    frames = sliding_window_view(padded, _FRAME)[::_HOP]
    blocks = []
    for start in range(0, len(frames), FRAMES_AT_ONCE):
        spectra = np.fft.rfft(frames[start : start + FRAMES_AT_ONCE] * _WINDOW)[:, : _EDGES[-1]]
        blocks.append(np.add.reduceat(abs(spectra) ** 2, _EDGES[:-1], axis=1))
    return np.concatenate(blocks)


def _is_tonal(audio: Waveform) -> bool:
    """In a pure tone, each sample is proportional to the sum of its neighbours."""
    signal = np.diff(audio)  # Or an offset or a hum would pass for one.
    count = max(0, len(signal) - 2) // _HOP * _HOP
    middle = signal[1 : count + 1].reshape(-1, _HOP)
    neighbours = (signal[:count] + signal[2 : count + 2]).reshape(-1, _HOP)
    energy = (middle**2).sum(axis=1) + 1e-30
    residual = (neighbours**2).sum(axis=1) - (middle * neighbours).sum(axis=1) ** 2 / energy
    return bool(energy[residual < _IMPURITY * energy].sum() > energy.sum() / 2)
