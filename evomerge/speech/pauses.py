"""Where a recording has speech, and where to cut one that is too long for a model."""

import math
import warnings
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from evomerge.speech.audio import Waveform, resampled
from evomerge.tensors.threads import fixed_order

_RATE, _FRAME = 16000, 512
"""Of Silero's detector."""

_PAUSE_FRAMES = 11
"""A pause is judged over so many frames, a third of a second, so that the closure of a stop does not count."""

_WORD_FRAMES = 8
_EXAMINED_SECONDS = 10


def split_at_pauses(audio: Waveform, rate: int, longest: float) -> list[Waveform]:
    """Pieces of at most `longest` seconds that hold every sample. No cut leaves less than a third of that."""
    if len(audio) <= longest * rate:
        return [audio]
    most = math.floor(longest * rate)
    cuts = [0]
    while len(audio) - cuts[-1] > most:
        first = cuts[-1] + most // 3
        last = min(cuts[-1] + most, len(audio) - most // 3)
        cuts.append(first + _quietest(audio[first:last], rate))
    return [audio[start:end] for start, end in pairwise([*cuts, len(audio)])]


def has_speech(audio: Waveform, rate: int) -> bool:
    samples = torch.tensor(resampled(audio[: _EXAMINED_SECONDS * rate], rate, _RATE))
    if len(samples) < _WORD_FRAMES * _FRAME:
        return False
    with fixed_order(), torch.inference_mode():
        return int((_detector().audio_forward(samples[None], _RATE) > 0.5).sum()) >= _WORD_FRAMES


def _quietest(audio: Waveform, rate: int) -> int:
    """The sample round which speech is least likely."""
    samples = torch.tensor(resampled(audio, rate, _RATE))
    if len(samples) < _PAUSE_FRAMES * _FRAME:
        return len(audio) // 2
    with fixed_order(), torch.inference_mode():
        speech = _detector().audio_forward(samples[None], _RATE)[0, : len(samples) // _FRAME].numpy()
    # The detector starts out sure of silence, and is slow to drop a word. Loudness settles both.
    loudness = samples[: len(speech) * _FRAME].view(-1, _FRAME).square().mean(1).sqrt().numpy()
    activity = np.convolve(speech + loudness / (loudness.max() or 1), np.ones(_PAUSE_FRAMES), "valid")
    return int((activity.argmin() + _PAUSE_FRAMES / 2) * _FRAME * rate / _RATE)


@cache
def _detector() -> Any:
    threads = torch.get_num_threads()
    import silero_vad

    torch.set_num_threads(threads)  # The import sets it to one.
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated.
        return silero_vad.load_silero_vad()
