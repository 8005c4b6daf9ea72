"""Simulated acoustic channels. Each takes clean 16 kHz speech and draws fresh noise from the generator it is given."""

import numpy as np
from scipy import signal

RATE = 16_000


def tiled_room(speech: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A reverberant room with a ventilation fan."""
    seconds = np.arange(int(0.4 * RATE)) / RATE
    response = rng.standard_normal(seconds.size) * 10 ** (-3 * seconds / seconds[-1])
    response *= 0.5 / np.linalg.norm(response)
    response[0] = 1.0
    reverberant = signal.fftconvolve(speech, response)[: speech.size]
    return _mix(reverberant, _band(rng.standard_normal(speech.size), 80, 2000, order=1), snr_db=18)


def airband(speech: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """An overdriven microphone, static and a 300-3000 Hz passband."""
    narrow = _band(speech, 300, 3000, order=4)
    overdriven = np.tanh(narrow / (2 * narrow.std()))
    return _band(_mix(overdriven, rng.standard_normal(speech.size), snr_db=15), 300, 3000, order=4)


def windy_field(speech: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Low rumble that rises and falls in gusts."""
    knots = rng.uniform(0.3, 1.0, size=2 + speech.size // RATE)
    gusts = np.interp(np.linspace(0, knots.size - 1, speech.size), np.arange(knots.size), knots)
    return _mix(speech, gusts * _band(rng.standard_normal(speech.size), 40, 500, order=1), snr_db=12)


def _band(audio: np.ndarray, low: float, high: float, order: int) -> np.ndarray:
    return signal.sosfilt(signal.butter(order, [low, high], "bandpass", fs=RATE, output="sos"), audio)


def _mix(speech: np.ndarray, noise: np.ndarray, snr_db: float) -> np.ndarray:
    return speech + noise * speech.std() / noise.std() * 10 ** (-snr_db / 20)
