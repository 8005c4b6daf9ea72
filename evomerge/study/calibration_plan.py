"""The calibration of a study's models: which audio each gets, for its statistics and for the refit."""

import math
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from statistics import fmean

from evomerge.calibration.audio import CalibrationSet
from evomerge.calibration.distillation import SHARDS, STEP_CLIPS
from evomerge.calibration.protocols import SupportsDistillation, trace_cost
from evomerge.calibration.settings import Calibration, Teacher
from evomerge.calibration.statistics import Statistics
from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.config.documents import blame
from evomerge.errors import InputError
from evomerge.evaluation.evaluator import Evaluator
from evomerge.recipes.blocks import Block
from evomerge.recipes.recipe import Recipe
from evomerge.speech.clips import Clips
from evomerge.speech.overlap import shared
from evomerge.speech.source import DataSource
from evomerge.study.domains import Data
from evomerge.study.earlier_runs import EarlierRun
from evomerge.study.file import Study
from evomerge.study.holding_out import FittedAudio
from evomerge.study.pairing import Pairing
from evomerge.study.space import BASE

_MORE_CLIPS = 4
"""A refit gets so many times calibration's clips, as far as the limits allow."""

_TEACHER_SECONDS, _ALL_TEACHERS_SECONDS = 400, 1400
"""For one teacher, and for all. The activations of all this audio are in memory at once."""

_PASSES, _MOST_STEPS = 2.5, 64
"""Distillation goes through the teachers' clips so many times, within so many steps."""

_PER_STEP, _PER_TAUGHT_CLIP = 1.0, 0.3
_PER_TEACHER = 9.0
"""What a refit costs beside its traces, in utterances decoded at full fidelity."""


def assign_calibration(study: Study, pairing: Pairing, earlier: Collection[str]) -> dict[str, Calibration]:
    """By model, as the study spells it. The base gets the audio of the guarded domains that are no parent's.

    The `earlier` runs get none, since it would cover only a part of what they have heard.
    """

    def audio_of(names: list[str]) -> Calibration:
        domains = [study.domains[name] for name in names]
        sets = [(domain.train or domain.dev, domain.language) for domain in domains]
        return Calibration(audio=[one.model_copy(update={"language": one.language or own}) for one, own in sets if one])

    assigned = {}
    for name, parent in study.models.items():
        own = pairing.domains[name]
        if given := parent.calibration:
            languages = {study.domains[domain].language for domain in own or study.domains.keys() & {name}}
            language = given.language or (languages.pop() if len(languages) == 1 else None)
            assigned[name] = given.model_copy(update={"language": language})
        elif own and name not in earlier:
            assigned[name] = audio_of(own)
    taken = {domain for own in pairing.domains.values() for domain in own}
    guarded = [name for name in study.objective.guarded if name not in taken]
    if assigned and guarded:
        assigned[BASE] = audio_of(guarded)
    return assigned


def sparing_dev(
    calibrations: Mapping[str, Calibration], study: Study, data: Data, file: Path
) -> dict[str, Calibration]:
    """Of a dev set, calibration may use a half, and the other half is scored. A dev set of one clip is not used."""

    def clips_of(source: DataSource) -> tuple[object, ...]:
        return source.located([file.parent]).path, source.part

    sizes = {clips_of(dev): len(data["dev"][name]) for name, one in study.domains.items() if (dev := one.dev)}
    spared = {}
    for name, calibration in calibrations.items():
        with _blame_calibration(file, name, study):
            found = calibration.located([file.parent])
            usable = [source for source in found.audio or () if sizes.get(clips_of(source)) != 1]
            # Statistics that do not record their origin cannot be checked, so the audio beside them counts.
            if usable and found.statistics and not Statistics(Path(found.statistics)).origin:
                found = found.model_copy(update={"statistics": None, "sha256": None})
        halved = [
            source.model_copy(update={"half": True}) if clips_of(source) in sizes else source for source in usable
        ]
        if halved or found.statistics:
            spared[name] = found.model_copy(update={"audio": halved or None})
    return spared if spared.keys() - {BASE} else {}


def _blame_calibration(file: Path, name: str, study: Study) -> AbstractContextManager[None]:
    is_given = name != BASE and study.models[name].calibration
    return blame(file, "models", name, "calibration") if is_given else blame(file, "domains")


class CalibrationPlan:
    """The calibration audio and the stored statistics of a study's models, read and checked."""

    def __init__(
        self,
        calibrations: Mapping[str, Calibration],
        study: Study,
        file: Path,
        checkpoints: Mapping[str, Checkpoint],
        evaluator: Evaluator,
        data: Data,
        statistics: dict[str, Statistics],
        refits: bool,
        earlier: Mapping[str, EarlierRun],
    ) -> None:
        """`statistics` is filled in by model: here with stored ones, and by a run with those that it computes."""
        self.statistics = statistics
        self._longest_clip = evaluator.longest_clip
        self._trace = trace_cost(evaluator)
        self._distils = isinstance(evaluator, SupportsDistillation)
        self.earlier = earlier
        """The parents that are earlier runs with statistics."""

        self.given = {name: Calibration(statistics=name) for name in earlier}
        self.audio: dict[str, CalibrationSet] = {}
        """Of the models whose statistics are to be computed."""

        self.teachers: dict[str, tuple[Teacher, CalibrationSet]] = {}
        """The models that a refit can follow, with their audio."""

        used: list[Clips] = []

        def opened(calibration: Calibration) -> CalibrationSet:
            audio = CalibrationSet(calibration, evaluator)
            dev, test = ([one.clips for one in data[split].values()] for split in ("dev", "test"))
            leaked = shared(audio.clips, test)
            if leaked:
                leaked -= shared(audio.clips, dev)
            if 2 * len(leaked) > len(audio.clips):
                raise InputError(
                    f"{len(leaked)} of its clips are in a test set, so the merge would be tuned on it. Use other audio."
                )
            used.append(audio.clips)
            return audio

        for name, calibration in calibrations.items():
            with _blame_calibration(file, name, study):
                self.given[name] = calibration = calibration.located([file.parent])
                audio = opened(calibration) if calibration.audio else None
                if calibration.statistics:
                    self.statistics[name] = stored = Statistics(Path(calibration.statistics))
                    if stored.holds_directions:
                        raise InputError(
                            f"{stored.path} holds the directions of one merge, and not a model's statistics. "
                            "Name audio, or a file from a run with `search.directions: false`."
                        )
                    stored.check(name, checkpoints[name], calibration.sha256, audio)
                elif audio:
                    self.audio[name] = audio
                if refits and audio and calibration.audio:
                    most = min(_TEACHER_SECONDS, _ALL_TEACHERS_SECONDS / len(calibrations))
                    count = math.ceil(calibration.clips * min(_MORE_CLIPS, most / audio.seconds))
                    teacher = Teacher(model=name, audio=calibration.audio, language=calibration.language, clips=count)
                    self.teachers[name] = teacher, opened(teacher.calibration)
        origins = [stored.origin for stored in self.statistics.values() if stored.origin]
        heard = [*(origin.clips for origin in origins), *(run.clips for run in earlier.values())]
        self.fitted_audio = FittedAudio(used, {digest for clips in heard for digest, _ in clips})

    def inputs(self) -> dict[str, str]:
        """A hash for each model."""
        return {
            name: (self.audio.get(name) or self.earlier.get(name) or self.statistics[name]).digest
            for name in self.given
        }

    def teachers_of(self, recipe: Recipe) -> list[Teacher]:
        """Its parents that have audio, and the base if it has. None unless that makes two, since one is the answer."""
        shares = [_shares(block) for block in recipe.blocks().values()]
        teachers = []
        for name, (teacher, _) in self.teachers.items():
            if emphasis := round(fmean(own.get(name, name == BASE) for own in shares), 4):
                teachers.append(teacher.model_copy(update={"emphasis": emphasis}))
        return teachers if len(teachers) > 1 else []

    def steps_for(self, recipe: Recipe) -> int:
        """Of the distillation that ends its refit."""
        clips = sum(len(self.teachers[teacher.model][1].clips) for teacher in self.teachers_of(recipe))
        return min(_MOST_STEPS, math.ceil(_PASSES * clips / STEP_CLIPS)) if self._distils else 0

    def refit_cost(self, recipe: Recipe, lanes: int) -> float:
        """In utterances at full fidelity. Each teacher keeps one lane busy."""
        sets = [self.teachers[teacher.model][1] for teacher in self.teachers_of(recipe)]
        if not sets:
            return 0.0
        per_clip, per_second = self._trace.per_clip, self._trace.per_window / self._longest_clip
        each = fmean(_PER_TEACHER + per_clip * len(one.clips) + per_second * one.seconds for one in sets)
        distilling = (
            _PER_STEP * self.steps_for(recipe) + _PER_TAUGHT_CLIP * sum(len(s.clips) for s in sets) * self._distils
        )
        return each * math.ceil(len(sets) / lanes) * lanes + distilling * math.ceil(lanes / SHARDS)


def _shares(block: Block) -> dict[str, float]:
    """How much each model counts in a module: its emphasis, or else its weight beside the largest."""
    name = "emphasis" if block.strategy.calibrated else "weight"
    sizes = [max(0.0, fmean(rules[name][0].knots)) if name in rules else 1.0 for rules in block.model_rules]
    unit = 1.0 if block.strategy.calibrated else max(sizes, default=0.0) or 1.0
    return {model: size / unit * (model in block.contributors) for model, size in zip(block.models, sizes, strict=True)}
