"""Audio files become mono waveforms at the rate that a model wants."""

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from evomerge.errors import InputError
from evomerge.speech.utterance import Utterance

Waveform = NDArray[np.float32]


def read_audio(utterance: Utterance, rate: int) -> Waveform:
    def refusal(problem: str) -> InputError:
        return InputError(f"{utterance.place}: {utterance.audio} {problem}. Replace the file, or remove the line.")

    try:
        with soundfile.SoundFile(utterance.audio) as file:
            source_rate = file.samplerate
            start = round(utterance.offset * source_rate)
            frames = file.frames - start
            if utterance.duration is not None:
                frames = min(frames, round(utterance.duration * source_rate))
            if frames <= 0:
                raise refusal(f"has no audio from second {utterance.offset:g} on")
            if start:
                file.seek(start)
            samples = file.read(frames, dtype="float32", always_2d=True).mean(axis=1)
    except (soundfile.SoundFileError, TypeError) as error:  # TypeError: a .raw file, which has no header.
        raise refusal(f"is not readable audio ({str(error).rpartition(': ')[2].rstrip('.')})") from None
    if not (samples.size and np.isfinite(samples).all()):
        raise refusal("holds no usable samples")
    return samples if source_rate == rate else soxr.resample(samples, source_rate, rate)
