"""Building recipes whose models and calibration lie in files."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path

import torch

from evomerge.calibration.audio import CalibrationSet, paths_of
from evomerge.calibration.corrections import Corrections
from evomerge.calibration.fitted import provide
from evomerge.calibration.protocols import SupportsDistillation, SupportsRefit
from evomerge.calibration.refit import corrections_key, refit
from evomerge.calibration.settings import Calibration, Refit
from evomerge.calibration.statistics import Statistics, calibrate, has_large_grams, statistics_key
from evomerge.checkpoints.loader import ModelLoader
from evomerge.config.documents import Keys
from evomerge.errors import InputError
from evomerge.evaluation.evaluator import Evaluator, EvaluatorOptions, open_evaluator
from evomerge.merging.directions import Regression, solve_directions
from evomerge.merging.engine import MergeEngine
from evomerge.merging.merged import MergedCheckpoint
from evomerge.recipes.blocks import Block
from evomerge.recipes.lint import lint
from evomerge.recipes.recipe import Recipe

_log = logging.getLogger("evomerge")


def no_audio_note(models: list[str]) -> str:
    return (
        f"No calibration audio for {', '.join(models)}: regmean estimates their statistics from their weights. "
        "For a better merge, add `calibration: MANIFEST` to each model's entry. It needs no transcripts."
    )


def _check_models(recipe: Recipe, load: ModelLoader) -> None:
    for name, fingerprint in recipe.pins.models.items() if recipe.pins else ():
        if load(name).fingerprint != fingerprint.lower():
            raise InputError(
                f"{name} has other weights than the recipe's `pins` record, so this would be another model. "
                "Restore it, or remove `pins` to merge it as it is now."
            )


def _placed_blocks(recipe: Recipe) -> Iterator[tuple[Keys, Block]]:
    yield from ((block.keys, block) for block in recipe.blocks().values())
    if weighting := recipe.weighting():
        yield weighting.keys, weighting
    if recipe.refitted_at:
        yield from ((("refitted_at", *keys), block) for keys, block in _placed_blocks(recipe.refitted_at))


class FileMerge:
    """A recipe that is ready to be built. Statistics and corrections that it lacks are computed in this process."""

    def __init__(self, recipe: Recipe, load: ModelLoader, device: str, trusts_files: bool = False) -> None:
        """Checks a located recipe, short of calibrating.

        With `trusts_files`, stored statistics and corrections are not compared with the audio that it names.
        """
        self._trusts_files = trusts_files
        self._warned: set[str] = set()
        self._recipe = recipe
        self._load = load
        self._device = device
        self._engine = MergeEngine(load, lambda path: Statistics(Path(path)), device)
        _check_models(recipe, load)
        unfitted = recipe.with_refit(recipe.refit and recipe.refit.model_copy(update={"corrections": None}))
        self.unfitted = self._engine.build(unfitted.uncalibrated())
        """The merge without its statistics and corrections."""

        self.inputs = self.unfitted.files
        self.lint = lint(recipe, load)
        self._sets: dict[str, CalibrationSet] = {}
        recipe.recalibrated(self._open_audio)
        self._to_solve = {place: block for place, block in _placed_blocks(recipe) if self._is_solved_once(block)}
        if recipe.refit and not recipe.refit.corrections:
            if not isinstance(self._evaluator, SupportsRefit):
                raise InputError("this kind of model cannot be refitted. Remove `refit`.")
            if recipe.refit.steps and not isinstance(self._evaluator, SupportsDistillation):
                raise InputError("this kind of model cannot be distilled. Remove `steps` from `refit`.")
            self._refit_audio = [
                CalibrationSet(teacher.calibration, self._evaluator) for teacher in recipe.refit.teachers
            ]
        elif recipe.refit:
            self._check_corrections(recipe.refit)

    @contextmanager
    def built(self) -> Iterator[tuple[MergedCheckpoint, Recipe]]:
        """The merge, and its recipe with its files pinned. Those just computed last as long as the block."""
        blocks = [block for block in self._recipe.blocks().values() if block.strategy.calibrated]
        if bare := [m for block in blocks for m, c in zip(block.models, block.calibrations, strict=True) if not c]:
            _log.warning(no_audio_note(list(dict.fromkeys(bare))))
        for note in self.lint:
            _log.warning(note)
        with tempfile.TemporaryDirectory(prefix="evomerge") as scratch:
            solved = {place: self._solved(block, Path(scratch)) for place, block in self._to_solve.items()}

            def stored(model: str, given: Calibration, keys: Keys) -> Calibration:
                return self._stored(model, given, solved.get(keys[:-3]), Path(scratch))

            recipe = self._recipe.recalibrated(stored)
            recipe = recipe.with_refit(recipe.refit and self._corrected(recipe, recipe.refit, Path(scratch)))
            yield self._engine.build(recipe), recipe

    def rebuilt(self, variant: Recipe) -> MergedCheckpoint:
        """Of a recipe that needs no other files than the one that `built` gives."""
        return self._engine.build(variant)

    @cached_property
    def _evaluator(self) -> Evaluator:
        return open_evaluator(self._load(self._recipe.reference_model()), EvaluatorOptions(), self._device)

    def _open_audio(self, model: str, calibration: Calibration, _: object) -> Calibration:
        key = calibration.model_dump_json()
        if not calibration.statistics:
            self._sets[key] = self._sets.get(key) or CalibrationSet(calibration, self._evaluator)
            return calibration
        if audio := self._sets.get(key) or self._audio_at_hand(calibration):
            self._sets[key] = audio
        self._engine.statistics(calibration.statistics).check(model, self._load(model), calibration.sha256, audio)
        return calibration

    def _audio_at_hand(self, calibration: Calibration) -> CalibrationSet | None:
        """A stored file serves without its audio, and for a model that cannot be calibrated here."""
        if calibration.audio and not self._trusts_files:
            try:
                return CalibrationSet(calibration, self._evaluator)
            except InputError as error:
                if str(error) not in self._warned:
                    _log.warning(f"A stored file is used without being compared with the audio beside it: {error}")
                self._warned.add(str(error))
        return None

    def _check_corrections(self, given: Refit) -> None:
        stored = Corrections(Path(str(given.corrections)))
        if not stored.origin:
            return
        sets = [self._audio_at_hand(teacher.calibration) for teacher in given.teachers]
        records = [clip for audio in sets if audio for clip in audio.records]
        if records != list(stored.origin.clips) if all(sets) else not set(records) <= set(stored.origin.clips):
            raise InputError(
                f"{stored.path} was computed from other audio than the refit's teachers name. "
                "To refit on theirs, remove `corrections` and `sha256` from `refit`."
            )

    def _is_solved_once(self, block: Block) -> bool:
        """A pin without the key `directions` is that of Gram matrices, and `prior: 0` keeps the weights of format 1."""
        given = list(filter(None, block.calibrations))
        asked = {one.directions for one in given} - {None}
        if not given or any(one.statistics for one in given) or asked == {False}:
            return False
        if asked and (False in asked or not Regression.of(block)):
            raise InputError(
                "`directions` are solved for all the models of a regmean together, with one `emphasis` for each, one "
                "`ridge`, and a `prior`. Remove the key, or the gradients and filters of those."
            )
        regression = Regression.of(block)
        is_open = regression and regression.prior and not any(one.sha256 for one in given)
        return bool(asked or (is_open and has_large_grams(self._load(str(block.base)))))

    def _solved(self, block: Block, scratch: Path) -> Statistics:
        regression = Regression.of(block)
        assert regression
        entries = zip(block.models, block.calibrations, strict=True)
        audio = {model: self._sets[given.model_dump_json()] for model, given in entries if given}
        key = regression.file_key(self._load, {model: own.digest for model, own in audio.items()}, self._device)

        def compute(path: Path) -> Path:
            prepared = {model: own.prepare() for model, own in audio.items()}
            threads = torch.get_num_threads()
            return solve_directions(regression, self._load, prepared, self._evaluator, self._device, threads, path)

        provide({(path := scratch / f"{key}.safetensors"): key}, partial(map, compute), paths_of(audio.values()))
        return self._engine.statistics(str(path))

    def _stored(self, model: str, calibration: Calibration, solved: Statistics | None, scratch: Path) -> Calibration:
        audio = self._sets.get(calibration.model_dump_json())
        if calibration.statistics:
            statistics = self._engine.statistics(calibration.statistics)
            if audio and not statistics.origin and not statistics.resembles(self._computed(model, audio, scratch)):
                raise statistics.other_origin(f"another model or other audio than those of {model}")
        else:
            assert audio
            statistics = solved or self._computed(model, audio, scratch)
            statistics.check(model, self._load(model), calibration.sha256, audio)
        pin = {"statistics": str(statistics.path), "sha256": statistics.digest}
        return calibration.model_copy(update={**pin, "directions": statistics.holds_directions or None})

    def _computed(self, name: str, audio: CalibrationSet, scratch: Path) -> Statistics:
        model, format = self._load(name), self._recipe.format
        key = statistics_key(model, audio, self._device, format)
        path = scratch / f"{key}.safetensors"
        compute = partial(map, lambda due: calibrate(model, audio.prepare(), self._evaluator, due, format))
        provide({path: key}, compute, audio.paths)
        return self._engine.statistics(str(path))

    def _corrected(self, recipe: Recipe, given: Refit, scratch: Path) -> Refit:
        path = Path(given.corrections or scratch / "corrections.safetensors")
        if not given.corrections:
            merge = self._engine.build(recipe.to_correct())

            def compute(path: Path) -> Path:
                audio = [clips.prepare() for clips in self._refit_audio]
                base = self._load(recipe.base_model) if recipe.base_model else None
                return refit(merge, given, audio, self._evaluator, torch.get_num_threads(), path, base)

            key = corrections_key(merge, self._refit_audio, self._device)
            provide({path: key}, partial(map, compute), paths_of(self._refit_audio))
        corrections = Corrections(path)
        if not corrections.fits_pin(given.sha256):
            raise InputError(
                "the refit's corrections are not those that its `sha256` pins. The recipe, a model, the audio, the "
                "hardware or a library has changed. Name the original file as `corrections`, or remove `sha256`."
            )
        return given.model_copy(update={"corrections": str(path), "sha256": corrections.digest})
