"""The audio on which a data-aware merge method watches a model. No transcript is read: the model supplies its own."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, model_validator

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.statistics import write_statistics
from evomerge.documents import Mistake, Section
from evomerge.errors import InputError
from evomerge.evaluation.evaluator import Calibrates, Evaluator
from evomerge.evaluation.speech_set import checked_audio, hash_audio
from evomerge.files import find_path, hash_values
from evomerge.speech.nemo import read_manifest
from evomerge.speech.pauses import split_at_pauses
from evomerge.tensors.threads import fixed_order

_CANDIDATES_PER_CLIP = 4
_LONGEST_SECONDS = 30


def _check_digest(digest: str) -> str:
    if not re.fullmatch("[0-9a-fA-F]{64}", digest):
        raise Mistake("a SHA-256 has 64 hexadecimal digits. Copy all of it, or remove the key.")
    return digest


Sha256 = Annotated[str, AfterValidator(_check_digest)]


class Manifest(Section):
    path: str
    language: str | None = None


def _manifests(written: object) -> list[object]:
    items = written if isinstance(written, list) else [written]
    return [{"path": item} if isinstance(item, str) else item for item in items]


Manifests = Annotated[list[Manifest], BeforeValidator(_manifests), Field(min_length=1)]


class Calibration(Section):
    audio: Manifests | None = None
    language: str | None = None
    clips: PositiveInt = 16
    """From each manifest."""

    statistics: str | None = None
    """Used if the file is there, and else computed from the audio."""

    sha256: Sha256 | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.audio or self.statistics):
            raise Mistake("it names neither `audio` nor `statistics`. Add one.")
        return self

    def located(self, folders: Sequence[Path]) -> Self:
        """With absolute paths. What is not found is left out, provided that the rest will do."""
        stored = self.statistics and find_path(self.statistics, folders)
        found = {manifest.path: find_path(manifest.path, folders) for manifest in self.audio or ()}
        missing = [written for written, path in found.items() if not path]
        if not stored and (missing or not found):
            places = " or ".join(dict.fromkeys(str(folder.resolve()) for folder in folders))
            names = " and no ".join(f"'{name}'" for name in [self.statistics, *missing[:1]] if name)
            raise InputError(f"there is no file {names} (looked from {places}). Correct the path.")
        audio = [
            manifest.model_copy(update={"path": str(path.parent.resolve() / path.name)})
            for manifest in self.audio or ()
            if not missing and (path := found[manifest.path])
        ]
        return self.model_copy(update={"audio": audio or None, "statistics": str(stored.resolve()) if stored else None})


def _spelt_out(written: object) -> object:
    if isinstance(written, str | list):
        return {"statistics" if str(written).lower().endswith(".safetensors") else "audio": written}
    return written


CalibrationEntry = Annotated[Calibration, BeforeValidator(_spelt_out)]
"""As users write it: in full, or as a bare path."""


class CalibrationSet:
    def __init__(self, calibration: Calibration, evaluator: Evaluator) -> None:
        """Of lines spread through each manifest it keeps the longest clips, which cost no more than short ones."""
        if not isinstance(evaluator, Calibrates):
            raise InputError("this evaluator cannot calibrate. Name stored statistics, or use another merge method.")
        self._evaluator = evaluator
        self._chosen = []
        for manifest in calibration.audio or ():
            language = manifest.language or calibration.language
            evaluator.check_language(language)
            utterances = read_manifest(Path(manifest.path), language, labelled=False)
            count = min(len(utterances), _CANDIDATES_PER_CLIP * calibration.clips)
            spread = [utterances[index] for index in np.linspace(0, len(utterances) - 1, count).round().astype(int)]
            clips = []
            for utterance in spread:
                whole = hash_audio(audio := checked_audio(utterance, evaluator))
                cut = split_at_pauses(audio, evaluator.sample_rate, min(evaluator.longest_clip, _LONGEST_SECONDS))
                clips += [(piece, utterance.language, whole) for piece in cut]
            self._chosen += sorted(clips, key=lambda clip: -len(clip[0]))[: calibration.clips]
        self.clips = [whole for *_, whole in self._chosen]
        """For a piece of a long clip, the hash of the whole."""

        self.seconds = sum(len(audio) for audio, *_ in self._chosen) / evaluator.sample_rate
        heard, languages = [hash_audio(clip[0]) for clip in self._chosen], [clip[1] for clip in self._chosen]
        self.digest = hash_values(heard, languages, evaluator.fingerprint)

    def key(self, model: Checkpoint, device: str) -> str:
        """For the statistics of a model on these clips."""
        return hash_values("statistics", model.fingerprint, self.digest, device)

    def prepare(self) -> list[Any]:
        return [self._evaluator.prepare(audio, language) for audio, language, _ in self._chosen]


def calibrate(model: Checkpoint, evaluator: Evaluator, prepared: Sequence[Any], path: Path) -> None:
    assert isinstance(evaluator, Calibrates)
    evaluator.load(model)
    with fixed_order():
        grams = evaluator.layer_inputs(prepared)
        if not all(gram.isfinite().all() for gram in grams.values()):
            raise InputError(f"{model.label} computes NaN or infinity. Use a checkpoint that is not broken.")
        write_statistics(grams, path)
