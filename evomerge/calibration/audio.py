"""The audio on which statistics and refits are computed. No transcript is read: the model supplies its own."""

import hashlib
import math
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from evomerge.calibration.fitted import ClipRecord
from evomerge.calibration.protocols import SupportsStatistics
from evomerge.calibration.settings import Calibration
from evomerge.config.plugins import code_version
from evomerge.errors import InputError
from evomerge.evaluation.evaluator import Evaluator
from evomerge.evaluation.speech_set import check_languages, check_stated_language
from evomerge.files import hash_values
from evomerge.speech.audio import Waveform
from evomerge.speech.clips import Clips
from evomerge.speech.formats import read_data
from evomerge.speech.languages import find_language
from evomerge.speech.pauses import split_at_pauses

_CANDIDATES_PER_CLIP = 4
_LONGEST_SECONDS = 30


class PreparedAudio(NamedTuple):
    """Calibration audio as an evaluator takes it, and as a fitted file records it."""

    clips: Sequence[Any]
    records: Sequence[ClipRecord]


class CalibrationSet:
    """The clips that a `calibration` entry stands for, read and checked."""

    def __init__(self, calibration: Calibration, evaluator: Evaluator) -> None:
        """Of lines spread through each data set it keeps the longest clips, which cost no more than short ones."""
        if not isinstance(evaluator, SupportsStatistics):
            raise InputError("this evaluator cannot calibrate. Name stored statistics, or use another merge method.")
        self._evaluator = evaluator
        rate = evaluator.sample_rate
        # A recipe holds no options of the evaluator, so one that has `longest_clip` as an option states its default.
        longest = min(getattr(evaluator, "usual_longest_clip", evaluator.longest_clip), _LONGEST_SECONDS)
        self.paths = [os.path.abspath(source.path) for source in calibration.audio or ()]
        self._chosen: list[tuple[Waveform, str | None]] = []
        self.clips = Clips([])
        """Those that the chosen audio is, or is a piece of."""

        for source in calibration.audio or ():
            check_stated_language(source.language or calibration.language, evaluator)
            utterances = read_data(source, calibration.language, labelled=False)
            count = min(len(utterances), _CANDIDATES_PER_CLIP * calibration.clips)
            spread = Clips([utterances[at] for at in np.linspace(0, len(utterances) - 1, count).round().astype(int)])
            check_languages(spread.utterances, evaluator)
            # Of recordings that last hours, no more is held than could be chosen.
            most = round(rate * _LONGEST_SECONDS * _CANDIDATES_PER_CLIP * math.ceil(calibration.clips / count))
            pieces = [
                (piece, index)
                for index, audio in enumerate(spread.beginnings(most, rate))
                for piece in split_at_pauses(audio, rate, longest)
            ]
            for piece, index in sorted(pieces, key=lambda entry: -len(entry[0]))[: calibration.clips]:
                self._chosen.append((piece, spread.utterances[index].language))
                self.clips.take(spread, index)
        self.seconds = sum(len(audio) for audio, _ in self._chosen) / rate
        digests = [hashlib.sha256(audio.tobytes()).hexdigest() for audio, _ in self._chosen]
        own_code = filter(None, [code_version(type(evaluator))])
        self.digest = hash_values(digests, [language for _, language in self._chosen], evaluator.fingerprint, *own_code)

    @property
    def records(self) -> list[ClipRecord]:
        """The spellings of one language count as the same."""
        languages = [one.language and str(find_language(one.language) or one.language) for one in self.clips.utterances]
        return [(self.clips.digest(index), language) for index, language in enumerate(languages)]

    def prepare(self) -> PreparedAudio:
        return PreparedAudio(
            [self._evaluator.prepare(audio, language) for audio, language in self._chosen], self.records
        )


def paths_of(sets: Iterable[CalibrationSet]) -> list[str]:
    return [path for one in sets for path in one.paths]
