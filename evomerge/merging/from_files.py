"""Building recipes whose models and calibration lie in files."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import torch

from evomerge.checkpoints.corrections import Corrections
from evomerge.checkpoints.loader import ModelLoader
from evomerge.checkpoints.statistics import Statistics
from evomerge.errors import InputError
from evomerge.evaluation.calibration import Calibration, CalibrationSet, calibrate
from evomerge.evaluation.evaluator import Evaluator, EvaluatorOptions, Traces, open_evaluator
from evomerge.merging.doubts import doubts
from evomerge.merging.engine import MergeEngine
from evomerge.merging.merged import MergedCheckpoint
from evomerge.merging.recipe import Recipe, Refit
from evomerge.merging.refitting import Lesson, cache_key, refit
from evomerge.store.cache import Cache

_log = logging.getLogger("evomerge")


def identity_note(models: list[str]) -> str:
    return (
        f"No calibration audio for {', '.join(models)}: regmean uses identity statistics there, and merges less well. "
        "To mend that, add `calibration: MANIFEST` to each model's entry. It needs no transcripts."
    )


def check_pin(statistics: Statistics, sha256: str | None, model: str) -> None:
    if sha256 and statistics.digest != sha256.lower():
        raise InputError(
            f"the calibration statistics of {model} are not those that its `sha256` pins. The model, the audio, the "
            "hardware or a library has changed. Name the original file as `statistics`, or remove `sha256`."
        )


class FileMerge:
    def __init__(self, recipe: Recipe, load: ModelLoader, device: str) -> None:
        """Checks a located recipe, short of calibrating."""
        self._recipe, self._load, self._device = recipe, load, device
        self._engine = MergeEngine(load, lambda path: Statistics(Path(path)), device)
        unfitted = recipe.with_refit(recipe.refit and recipe.refit.model_copy(update={"corrections": None}))
        planned = self._engine.build(unfitted.recalibrated(lambda *_: None))
        self.inputs, self.doubts = planned.files, doubts(recipe, load)
        self._sets: dict[str, CalibrationSet] = {}
        recipe.recalibrated(self._open_audio)
        if recipe.refit and not recipe.refit.corrections:
            if not isinstance(self._evaluator, Traces):
                raise InputError("this kind of model cannot be refitted. Remove `refit`.")
            self._lessons = [CalibrationSet(teacher.calibration, self._evaluator) for teacher in recipe.refit.teachers]

    @contextmanager
    def built(self) -> Iterator[tuple[MergedCheckpoint, Recipe]]:
        """The merge, and its recipe with its files pinned. Those just computed last as long as the block."""
        blocks = [block for block in self._recipe.blocks().values() if block.strategy.calibrated]
        if bare := [m for block in blocks for m, c in zip(block.models, block.calibrations, strict=True) if not c]:
            _log.warning(identity_note(list(dict.fromkeys(bare))))
        for note in self.doubts:
            _log.warning(note)
        with tempfile.TemporaryDirectory(prefix="evomerge") as scratch:
            recipe = self._recipe.recalibrated(lambda model, given, _: self._stored(model, given, Path(scratch)))
            recipe = recipe.with_refit(recipe.refit and self._corrected(recipe, recipe.refit, Path(scratch)))
            yield self._engine.build(recipe), recipe

    def unrefitted(self, pinned: Recipe) -> MergedCheckpoint:
        """For the recipe that `built` gives."""
        return self._engine.build(pinned.with_refit(None))

    @cached_property
    def _evaluator(self) -> Evaluator:
        return open_evaluator(self._load(self._recipe.reference_model()), EvaluatorOptions(), self._device)

    def _open_audio(self, model: str, calibration: Calibration, _: object) -> Calibration:
        if not calibration.statistics and calibration.model_dump_json() not in self._sets:
            self._sets[calibration.model_dump_json()] = CalibrationSet(calibration, self._evaluator)
        return calibration

    def _stored(self, model: str, calibration: Calibration, scratch: Path) -> Calibration:
        if calibration.statistics:
            path = Path(calibration.statistics)
        else:
            clips, cache = self._sets[calibration.model_dump_json()], Cache()
            key = clips.key(self._load(model), self._device)
            path = scratch / f"{key}.safetensors"
            if not (path.exists() or cache.fetch(key, path)):
                calibrate(self._load(model), self._evaluator, clips.prepare(), path)
                cache.keep(key, path)
        statistics = self._engine.statistics(str(path))
        check_pin(statistics, calibration.sha256, model)
        return calibration.model_copy(update={"statistics": str(path), "sha256": statistics.digest})

    def _corrected(self, recipe: Recipe, given: Refit, scratch: Path) -> Refit:
        path = Path(given.corrections or scratch / "corrections.safetensors")
        if not given.corrections:
            merge, cache = self._engine.build(recipe), Cache()
            key = cache_key(merge, self._lessons, self._device)
            if not cache.fetch(key, path):
                pairs = zip(given.teachers, self._lessons, strict=True)
                lessons = [Lesson(self._load(teacher.model), clips.prepare()) for teacher, clips in pairs]
                refit(given, merge, lessons, self._evaluator, torch.get_num_threads(), path)
                cache.keep(key, path)
        digest = Corrections(path).digest
        if given.sha256 and digest != given.sha256.lower():
            raise InputError(
                "the refit's corrections are not those that its `sha256` pins. The recipe, a model, the audio, the "
                "hardware or a library has changed. Name the original file as `corrections`, or remove `sha256`."
            )
        return given.model_copy(update={"corrections": str(path), "sha256": digest})
