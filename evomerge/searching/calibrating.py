"""The calibration of a study's models: which audio each gets, and the statistics that a run keeps of it."""

import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.statistics import Statistics
from evomerge.documents import blame
from evomerge.errors import InputError
from evomerge.evaluation.calibration import Calibration, CalibrationSet
from evomerge.evaluation.evaluator import Evaluator
from evomerge.merging.from_files import check_pin
from evomerge.merging.recipe import Teacher
from evomerge.searching.domains import Data
from evomerge.searching.pool import Batch, Job, WorkerPool
from evomerge.searching.space import BASE
from evomerge.searching.study import Study
from evomerge.searching.tampering import Seal
from evomerge.searching.worker import Calibrate
from evomerge.speech.overlap import shared
from evomerge.store.cache import Cache
from evomerge.store.run_folder import RunFolder, RunRecord

_MORE_CLIPS = 4
"""A refit gets so many times calibration's clips, as far as the limits allow."""

_LESSON_SECONDS, _ALL_LESSONS_SECONDS = 400, 1400
"""For one teacher, and for all. The activations of all this audio are in memory at once."""


def assign_calibration(study: Study) -> dict[str, Calibration]:
    """By model, as the study spells it. The base gets the audio of the guarded domains that no parent is named for."""

    def dev_of(names: list[str]) -> Calibration:
        sets = [(study.domains[name].dev, study.domains[name].language) for name in names]
        return Calibration(audio=[dev.model_copy(update={"language": dev.language or own}) for dev, own in sets if dev])

    assigned = {}
    for name, parent in study.models.items():
        domain = study.domains.get(name)
        if given := parent.calibration:
            assigned[name] = given.model_copy(update={"language": given.language or (domain and domain.language)})
        elif domain and domain.dev:
            assigned[name] = dev_of([name])
    guarded = [name for name in study.objective.guarded if name not in study.models]
    if assigned and guarded:
        assigned[BASE] = dev_of(guarded)
    return assigned


class Calibrator:
    def __init__(
        self,
        calibrations: Mapping[str, Calibration],
        file: Path,
        checkpoints: Mapping[str, Checkpoint],
        evaluator: Evaluator,
        data: Data,
        statistics: dict[str, Statistics],
        refits: bool,
    ) -> None:
        """Reads and checks all the audio. `statistics` is filled in by model: for audio, once `place` is called."""
        self._checkpoints, self.statistics = checkpoints, statistics
        self._given: dict[str, Calibration] = {}
        self._sets: dict[str, CalibrationSet] = {}
        self.lessons: dict[str, tuple[Teacher, CalibrationSet]] = {}
        """What each model can teach in a refit."""

        def opened(calibration: Calibration) -> CalibrationSet:
            clips = CalibrationSet(calibration, evaluator)
            dev, test = ([one.clips for one in data[split].values()] for split in ("dev", "test"))
            if (in_test := shared(clips.clips, test)) and (leaked := len(in_test - shared(clips.clips, dev))):
                raise InputError(
                    f"{leaked} of its clips are in a test set, so the merge would be tuned on it. Use other audio."
                )
            return clips

        for name, calibration in calibrations.items():
            with blame(file, *(("domains",) if name == BASE else ("models", name, "calibration"))):
                self._given[name] = calibration = calibration.located([file.parent])
                if calibration.statistics:
                    self.statistics[name] = stored = Statistics(Path(calibration.statistics))
                    stored.check({tensor: info.shape for tensor, info in checkpoints[name].tensors.items()})
                    check_pin(stored, calibration.sha256, name)
                else:
                    self._sets[name] = opened(calibration)
                if refits and calibration.audio:
                    seconds = (self._sets.get(name) or opened(calibration)).seconds
                    most = min(_LESSON_SECONDS, _ALL_LESSONS_SECONDS / len(calibrations))
                    count = math.ceil(calibration.clips * min(_MORE_CLIPS, most / seconds))
                    teacher = Teacher(model=name, audio=calibration.audio, language=calibration.language, clips=count)
                    self.lessons[name] = teacher, opened(teacher.calibration)

    def inputs(self) -> dict[str, str]:
        """A hash for each model."""
        return {name: (self._sets.get(name) or self.statistics[name]).digest for name in self._given}

    def place(self, folder: RunFolder, device: str) -> None:
        self._keys = {name: clips.key(self._checkpoints[name], device) for name, clips in self._sets.items()}
        self._names = {name: folder.statistics_name(self._keys[name]) for name in self._sets}
        self.statistics |= {name: Statistics(folder.path.resolve() / file) for name, file in self._names.items()}

    def complete(
        self, record: RunRecord, cache: Cache, workers: WorkerPool, seal: Seal, tick: Callable[[], None]
    ) -> None:
        """Compute the statistics that neither the run nor the cache has, and pin them all in the record."""
        begun: dict[Job, str] = {}

        def jobs() -> Iterator[Job]:
            for name, clips in self._sets.items():
                path = self.statistics[name].path
                if not (path.exists() or cache.fetch(self._keys[name], path)):
                    job = Job(iter([[Batch(Calibrate(name, clips.prepare(), path))]]))
                    begun[job] = name
                    yield job

        for job in workers.run(jobs(), tick):
            seal.check()
            name = begun.pop(job)
            if job.error:
                raise type(job.error)(f"{name} could not be calibrated: {job.error}")
            cache.keep(self._keys[name], self.statistics[name].path)
        for name, calibration in self._given.items():
            statistics = self.statistics[name]
            check_pin(statistics, calibration.sha256, name)
            file, known = self._names.get(name, calibration.statistics), record.calibrations.get(name, {})
            if known.get("statistics") == file and known["sha256"] != statistics.digest:
                raise InputError(
                    f"{statistics.path} is not the file that this run's trials used. Restore it, or use another --out."
                )
            pinned = {"statistics": file, "sha256": statistics.digest}
            record.calibrations[name] = calibration.model_copy(update=pinned).model_dump(exclude_none=True)
