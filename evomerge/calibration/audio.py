"""The audio on which a data-aware merge method watches a model. No transcript is read: the model supplies its own."""

import hashlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from evomerge.calibration.fitted import Origin
from evomerge.calibration.protocols import SupportsStatistics
from evomerge.calibration.settings import Calibration
from evomerge.calibration.statistics import Statistics, write_statistics
from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.config.plugins import code_version
from evomerge.errors import InputError
from evomerge.evaluation.evaluator import Evaluator
from evomerge.evaluation.speech_set import check_languages
from evomerge.files import hash_values
from evomerge.speech.audio import Waveform
from evomerge.speech.clips import Clips
from evomerge.speech.formats import read_data
from evomerge.speech.languages import find_language
from evomerge.speech.pauses import split_at_pauses
from evomerge.tensors.threads import fixed_order

_CANDIDATES_PER_CLIP = 4
_LONGEST_SECONDS = 30


class CalibrationSet:
    def __init__(self, calibration: Calibration, evaluator: Evaluator) -> None:
        """Of lines spread through each data set it keeps the longest clips, which cost no more than short ones."""
        if not isinstance(evaluator, SupportsStatistics):
            raise InputError("this evaluator cannot calibrate. Name stored statistics, or use another merge method.")
        self._evaluator = evaluator
        rate, longest = evaluator.sample_rate, min(evaluator.longest_clip, _LONGEST_SECONDS)
        self._chosen: list[tuple[Waveform, str | None]] = []
        self.clips = Clips([])
        """Those that the chosen audio is, or is a piece of."""

        for source in calibration.audio or ():
            evaluator.check_language(source.language or calibration.language)
            utterances = read_data(source, calibration.language, labelled=False)
            count = min(len(utterances), _CANDIDATES_PER_CLIP * calibration.clips)
            spread = Clips([utterances[at] for at in np.linspace(0, len(utterances) - 1, count).round().astype(int)])
            check_languages(spread.utterances, evaluator)
            # Of recordings that last hours, no more is held than could be chosen.
            most = round(rate * _LONGEST_SECONDS * _CANDIDATES_PER_CLIP * math.ceil(calibration.clips / count))
            pieces = [
                (piece, index)
                for index in range(count)
                for piece in split_at_pauses(spread.read(index, rate)[:most].copy(), rate, longest)
            ]
            for piece, index in sorted(pieces, key=lambda entry: -len(entry[0]))[: calibration.clips]:
                self._chosen.append((piece, spread.utterances[index].language))
                self.clips.take(spread, index)
        self.seconds = sum(len(audio) for audio, _ in self._chosen) / rate
        heard = [hashlib.sha256(audio.tobytes()).hexdigest() for audio, _ in self._chosen]
        own_code = filter(None, [code_version(type(evaluator))])
        self.digest = hash_values(heard, [language for _, language in self._chosen], evaluator.fingerprint, *own_code)

    def key(self, model: Checkpoint, device: str) -> str:
        """For the statistics of a model on these clips."""
        return hash_values("statistics", model.fingerprint, self.digest, device)

    def origin(self, model: Checkpoint) -> Origin:
        return Origin(model=model.fingerprint, clips=self.heard)

    @property
    def heard(self) -> list[tuple[str, str | None]]:
        """The hash and the language of each clip. The spellings of one language count as the same."""
        languages = [one.language and str(find_language(one.language) or one.language) for one in self.clips.utterances]
        return [(self.clips.digest(index), language) for index, language in enumerate(languages)]

    def prepare(self) -> list[Any]:
        return [self._evaluator.prepare(audio, language) for audio, language in self._chosen]


def recorded(key: str) -> str:
    """The cache's key for a file that records its origin. Under the plain key may lie one that does not."""
    return hash_values(key, "with its origin")


def check_statistics(
    statistics: Statistics, sha256: str | None, name: str, model: Checkpoint, audio: CalibrationSet | None
) -> None:
    """That they are the pinned ones, and, as far as they record it, those of this model on this audio."""
    if not statistics.fits_pin(sha256):
        raise InputError(
            f"the calibration statistics of {name} are not those that its `sha256` pins. The model, the audio, the "
            "hardware or a library has changed. Name the original file as `statistics`, or remove `sha256`."
        )
    if statistics.origin and statistics.origin.model != model.fingerprint:
        raise other_origin(statistics, f"another model than {name} as it is now")
    if statistics.origin and audio and list(statistics.origin.clips) != audio.heard:
        raise other_origin(statistics, f"other audio than the calibration of {name} names")


def other_origin(statistics: Statistics, origin: str) -> InputError:
    return InputError(
        f"{statistics.path} was computed from {origin}. "
        "To compute the statistics anew, keep `audio`, and remove `statistics` and `sha256`."
    )


def calibrate(model: Checkpoint, evaluator: Evaluator, prepared: Sequence[Any], origin: Origin, path: Path) -> None:
    assert isinstance(evaluator, SupportsStatistics)
    evaluator.load(model)
    with fixed_order():
        grams = evaluator.layer_inputs(prepared)
        if not all(gram.isfinite().all() for gram in grams.values()):
            raise InputError(f"{model.label} computes NaN or infinity. Use a checkpoint that is not broken.")
        write_statistics(grams, path, origin)
