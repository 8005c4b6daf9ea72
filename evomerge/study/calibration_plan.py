"""The calibration of a study's models: which audio each gets, and the statistics that a run keeps of it."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from evomerge.calibration.audio import CalibrationSet, check_statistics, recorded
from evomerge.calibration.settings import Calibration, Teacher
from evomerge.calibration.statistics import Statistics
from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.config.documents import blame
from evomerge.errors import InputError
from evomerge.evaluation.evaluator import Evaluator
from evomerge.speech.clips import Clips
from evomerge.speech.overlap import shared
from evomerge.speech.source import DataSource
from evomerge.store.cache import Cache
from evomerge.store.run_folder import RunFolder, RunRecord
from evomerge.study.domains import Data
from evomerge.study.file import Study
from evomerge.study.file_guard import FileGuard
from evomerge.study.holding_out import FittedAudio
from evomerge.study.pairing import Pairing
from evomerge.study.space import BASE
from evomerge.workers.cluster.ray_pool import Batch, Job, WorkerPool
from evomerge.workers.worker import Calibrate

_MORE_CLIPS = 4
"""A refit gets so many times calibration's clips, as far as the limits allow."""

_LESSON_SECONDS, _ALL_LESSONS_SECONDS = 400, 1400
"""For one teacher, and for all. The activations of all this audio are in memory at once."""


def assign_calibration(study: Study, pairing: Pairing) -> dict[str, Calibration]:
    """By model, as the study spells it. The base gets the audio of the guarded domains that are no parent's."""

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
        elif own:
            assigned[name] = audio_of(own)
    taken = {domain for own in pairing.domains.values() for domain in own}
    guarded = [name for name in study.objective.guarded if name not in taken]
    if assigned and guarded:
        assigned[BASE] = audio_of(guarded)
    return assigned


def sparing_dev(
    calibrations: Mapping[str, Calibration], study: Study, data: Data, file: Path
) -> dict[str, Calibration]:
    """Of a dev set, calibration may hear a half, and the other half judges. A dev set of one clip is not heard."""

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


class Calibrator:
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
    ) -> None:
        """Reads and checks all the audio. `statistics` is filled in by model: for audio, once `place` is called."""
        self._checkpoints, self.statistics = checkpoints, statistics
        self._given: dict[str, Calibration] = {}
        self._sets: dict[str, CalibrationSet] = {}
        """Of the models whose statistics are to be computed."""

        self.lessons: dict[str, tuple[Teacher, CalibrationSet]] = {}
        """What each model can teach in a refit."""

        heard: list[Clips] = []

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
            heard.append(audio.clips)
            return audio

        for name, calibration in calibrations.items():
            with _blame_calibration(file, name, study):
                self._given[name] = calibration = calibration.located([file.parent])
                audio = opened(calibration) if calibration.audio else None
                if calibration.statistics:
                    self.statistics[name] = stored = Statistics(Path(calibration.statistics))
                    stored.check({tensor: info.shape for tensor, info in checkpoints[name].tensors.items()})
                    check_statistics(stored, calibration.sha256, name, checkpoints[name], audio)
                elif audio:
                    self._sets[name] = audio
                if refits and audio and calibration.audio:
                    most = min(_LESSON_SECONDS, _ALL_LESSONS_SECONDS / len(calibrations))
                    count = math.ceil(calibration.clips * min(_MORE_CLIPS, most / audio.seconds))
                    teacher = Teacher(model=name, audio=calibration.audio, language=calibration.language, clips=count)
                    self.lessons[name] = teacher, opened(teacher.calibration)
        origins = [stored.origin for stored in self.statistics.values() if stored.origin]
        self.heard = FittedAudio(heard, {digest for origin in origins for digest, _ in origin.clips})

    def inputs(self) -> dict[str, str]:
        """A hash for each model."""
        return {name: (self._sets.get(name) or self.statistics[name]).digest for name in self._given}

    def place(self, folder: RunFolder, device: str) -> None:
        self._keys = {name: clips.key(self._checkpoints[name], device) for name, clips in self._sets.items()}
        self._names = {name: folder.statistics_name(self._keys[name]) for name in self._sets}
        self.statistics |= {name: Statistics(folder.path.resolve() / file) for name, file in self._names.items()}

    def complete(
        self, record: RunRecord, cache: Cache, workers: WorkerPool, file_guard: FileGuard, tick: Callable[[], None]
    ) -> None:
        """Compute the statistics that neither the run nor the cache has, and pin them all in the record."""
        begun: dict[Job, str] = {}

        def jobs() -> Iterator[Job]:
            for name, clips in self._sets.items():
                path = self.statistics[name].path
                if not (path.exists() or cache.fetch(recorded(self._keys[name]), path)):
                    task = Calibrate(name, clips.prepare(), clips.origin(self._checkpoints[name]), path)
                    job = Job(iter([[Batch(task)]]))
                    begun[job] = name
                    yield job

        for job in workers.run(jobs(), tick):
            file_guard.check()
            name = begun.pop(job)
            if job.error:
                raise type(job.error)(f"{name} could not be calibrated: {job.error}")
            cache.keep(recorded(self._keys[name]), self.statistics[name].path)
        for name, calibration in self._given.items():
            statistics = self.statistics[name]
            check_statistics(statistics, calibration.sha256, name, self._checkpoints[name], self._sets.get(name))
            file, known = self._names.get(name, calibration.statistics), record.calibrations.get(name, {})
            if known.get("statistics") == file and known["sha256"] != statistics.digest:
                raise InputError(
                    f"{statistics.path} is not the file that this run's trials used. Restore it, or use another --out."
                )
            pinned = {"statistics": file, "sha256": statistics.digest}
            record.calibrations[name] = calibration.model_copy(update=pinned).model_dump(exclude_none=True)
