"""A run's statistics and corrections: computed on its workers, kept in its folder and pinned in its record."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from evomerge.calibration.audio import paths_of
from evomerge.calibration.corrections import Corrections
from evomerge.calibration.fitted import FittedFile, provide
from evomerge.calibration.refit import corrections_key
from evomerge.calibration.settings import Refit
from evomerge.calibration.statistics import Statistics, statistics_key
from evomerge.errors import InputError
from evomerge.files import hash_values
from evomerge.recipes.candidate import Candidate
from evomerge.scoring.monitor import Monitor
from evomerge.store.run_folder import RunFolder
from evomerge.store.run_record import RunWriter
from evomerge.study.loaded import LoadedStudy
from evomerge.workers.pool import Pool
from evomerge.workers.tasks import Calibrate, Correct, Solve, Task


def place_statistics(study: LoadedStudy, folder: RunFolder) -> dict[Path, str]:
    """Tell the study where the statistics of its audio and of its earlier runs will lie.

    Returns the key of each file that is computed from audio.
    """
    plan = study.calibration
    files: dict[Path, Statistics] = {}

    def placed(key: str) -> Statistics:
        path = folder.path.resolve() / folder.statistics_name(key)
        return files.setdefault(path, Statistics(path))

    for name, run in plan.earlier.items():
        key = hash_values("pooled", run.digest, study.checkpoints[name].fingerprint)
        plan.statistics[name] = plan.statistics[_pooled(name)] = placed(key)
    if study.regression and plan.audio:
        key = study.regression.file_key(study.checkpoints.__getitem__, plan.inputs(), study.device)
        keys = dict.fromkeys([*plan.audio, *plan.earlier], key)
    else:
        keys = {
            name: statistics_key(study.checkpoints[name], audio, study.device, study.format)
            for name, audio in plan.audio.items()
        }
    plan.statistics |= {name: placed(key) for name, key in keys.items()}
    return {plan.statistics[name].path: key for name, key in keys.items()}


def _pooled(name: str) -> str:
    """What an earlier run's own statistics are called, since directions take their place. No model's name has a NUL."""
    return f"{name}\0pooled"


class Fitter:
    """Calibrates a study's models, and refits its trials."""

    def __init__(self, study: LoadedStudy, folder: RunFolder, writer: RunWriter, pool: Pool, monitor: Monitor) -> None:
        self._study = study
        self._folder = folder
        self._writer = writer
        self._pool = pool
        self._monitor = monitor

    def calibrate(self) -> None:
        study, plan = self._study, self._study.calibration
        keys = place_statistics(study, self._folder)
        for name, run in plan.earlier.items():
            if not (path := plan.statistics[_pooled(name)].path).exists():
                run.write_statistics(study.checkpoints[name], path)
        models = {plan.statistics[name].path: name for name in plan.audio}

        def task(path: Path) -> Task:
            if study.regression:
                audio = {name: own.prepare() for name, own in plan.audio.items()}
                stored = {name: _pooled(name) for name in plan.earlier}
                return Solve(model="the models", regression=study.regression, audio=audio, stored=stored, writes=path)
            name = models[path]
            return Calibrate(model=name, audio=plan.audio[name].prepare(), format=study.format, writes=path)

        self._provide(keys, task, paths_of(plan.audio.values()), "{} could not be calibrated: ")
        pinned = {}
        for name, calibration in plan.given.items():
            statistics = plan.statistics[name]
            statistics.check(name, study.checkpoints[name], calibration.sha256, plan.audio.get(name))
            is_own = name in plan.audio or name in plan.earlier
            file = self._folder.statistics_name(statistics.path.stem) if is_own else calibration.statistics
            pin = _pin("statistics", file, statistics, self._writer.record.calibrations.get(name, {}))
            pinned[name] = calibration.model_dump(exclude_none=True, exclude={"directions"}) | pin
            if study.regression:
                pinned[name]["directions"] = True
        self._writer.pin_calibrations(pinned)

    def refit(self, trial: int, candidate: Candidate) -> Candidate:
        """With the settings that the run has had for this trial, if it has refitted it before."""
        study, earlier = self._study, self._writer.record.refits.get(trial, {})
        steps = earlier.get("steps", 0) if earlier else study.calibration.steps_for(candidate.recipe)
        rank = study.settings.adapter.rank if study.settings.adapter else None
        refit = Refit(teachers=study.calibration.teachers_of(candidate.recipe), steps=steps, rank=rank)
        recipe = candidate.recipe.with_refit(refit)
        audio = [study.calibration.teachers[teacher.model][1] for teacher in refit.teachers]
        uncorrected = recipe.to_correct()
        key = corrections_key(study.engine.build(uncorrected), audio, study.device)
        file = self._folder.statistics_name(key)
        path = self._folder.path.resolve() / file

        def task(path: Path) -> Task:
            return Correct(model=key, recipe=uncorrected, audio=[one.prepare() for one in audio], writes=path)

        self._provide({path: key}, task, paths_of(audio), "")
        pin = _pin("corrections", file, Corrections(path), earlier)
        self._writer.pin_refit(trial, refit.model_dump(exclude_none=True) | pin)
        recipe = recipe.with_refit(refit.model_copy(update={**pin, "corrections": str(path)}))
        return Candidate(f"{candidate.label}, refitted", recipe, study.engine.build(recipe).fingerprint)

    def _provide(self, keys: Mapping[Path, str], task: Callable[[Path], Task], data: list[str], preface: str) -> None:
        """The `preface` of an error has a place for the task's model."""

        def compute(missing: list[Path]) -> Iterator[Path]:
            for job in self._pool.run(map(task, missing), self._monitor.tick):
                self._study.file_guard.check()
                if job.failure:
                    raise type(job.failure)(f"{preface.format(job.task.model)}{job.failure}")
                assert job.task.writes
                yield job.task.writes

        provide(keys, compute, data)


def _pin(key: str, name: str | None, file: FittedFile, earlier: dict[str, object]) -> dict[str, object]:
    """The keys by which a recipe names the file. They must agree with what the run has pinned before."""
    if earlier.get(key) == name and earlier["sha256"] != file.digest:
        raise InputError(f"{file.path} is not the file that this run's trials used. Restore it, or use another --out.")
    return {key: name, "sha256": file.digest}
