"""The refit of a search's best trial: who teaches it, what that costs, and the corrections that the run keeps."""

import math
from collections.abc import Callable
from statistics import fmean

from evomerge.calibration.audio import recorded
from evomerge.calibration.corrections import Corrections
from evomerge.calibration.refit import cache_key
from evomerge.calibration.settings import Refit, Teacher
from evomerge.errors import InputError
from evomerge.recipes.blocks import Block
from evomerge.recipes.candidate import Candidate
from evomerge.recipes.recipe import Recipe
from evomerge.searching.trials import Trial
from evomerge.store.cache import Cache
from evomerge.store.run_folder import RunFolder, RunRecord
from evomerge.study.loaded import LoadedStudy
from evomerge.study.space import BASE
from evomerge.workers.cluster.ray_pool import Batch, Job, WorkerPool
from evomerge.workers.worker import Correct

_PER_TEACHER, _PER_CLIP, _PER_WINDOW = 9.0, 0.15, 3.0
"""What a refit costs, in utterances decoded at full fidelity. The last is for audio as long as the longest clip."""


def _shares(block: Block) -> dict[str, float]:
    """How much each model counts in a module: its emphasis, or else its weight beside the largest."""
    name = "emphasis" if block.strategy.calibrated else "weight"
    sizes = [max(0.0, fmean(rules[name][0].knots)) if name in rules else 1.0 for rules in block.model_rules]
    unit = 1.0 if block.strategy.calibrated else max(sizes, default=0.0) or 1.0
    return {model: size / unit for model, size in zip(block.models, sizes, strict=True)}


class Refitter:
    def __init__(
        self, problem: LoadedStudy, folder: RunFolder, record: RunRecord, cache: Cache, workers: WorkerPool
    ) -> None:
        self._problem, self._folder, self._record, self._cache, self._workers = problem, folder, record, cache, workers
        self._lessons = problem.calibrator.lessons

    def teachers(self, recipe: Recipe) -> list[Teacher]:
        """Its parents that have audio, and the base if it has. None unless that makes two, since one is the answer."""
        shares = [_shares(block) for block in recipe.blocks().values()]
        teachers = []
        for name, (teacher, _) in self._lessons.items():
            if emphasis := round(fmean(own.get(name, name == BASE) for own in shares), 4):
                teachers.append(teacher.model_copy(update={"emphasis": emphasis}))
        return teachers if len(teachers) > 1 else []

    def cost(self, recipe: Recipe, lanes: int) -> float:
        """In utterances at full fidelity. Each teacher keeps one lane busy."""
        sets = [self._lessons[teacher.model][1] for teacher in self.teachers(recipe)]
        if not sets:
            return 0.0
        window = self._problem.evaluator.longest_clip
        each = fmean(_PER_TEACHER + _PER_CLIP * len(one.clips) + _PER_WINDOW * one.seconds / window for one in sets)
        return each * math.ceil(len(sets) / lanes) * lanes

    def refitted(self, trial: Trial, tick: Callable[[], None]) -> Candidate:
        """Computes the corrections if neither the run nor the cache has them, and pins them in the record."""
        problem, refit = self._problem, Refit(teachers=self.teachers(trial.candidate.recipe))
        recipe, sets = trial.candidate.recipe.with_refit(refit), [self._lessons[t.model][1] for t in refit.teachers]
        key = cache_key(problem.engine.build(recipe), sets, problem.device)
        name = self._folder.statistics_name(key)
        path = self._folder.path.resolve() / name
        if not (path.exists() or self._cache.fetch(recorded(key), path)):
            task = Correct(recipe, [clips.prepare() for clips in sets], [clips.heard for clips in sets], path)
            [job] = self._workers.run(iter([Job(iter([[Batch(task)]]))]), tick)
            problem.file_guard.check()
            if job.error:
                raise job.error
            self._cache.keep(recorded(key), path)
        digest, known = Corrections(path).digest, self._record.refits.get(trial.number, {})
        if known.get("corrections") == name and known["sha256"] != digest:
            raise InputError(f"{path} is not the file that this run scored. Restore it, or use another --out.")
        pinned = refit.model_copy(update={"corrections": name, "sha256": digest})
        self._record.refits[trial.number] = pinned.model_dump(exclude_none=True)
        recipe = recipe.with_refit(pinned.model_copy(update={"corrections": str(path)}))
        return Candidate(f"{trial.candidate.label}, refitted", recipe, problem.engine.build(recipe).fingerprint)
