"""The work that a pool gives to its workers. A task is pickled to reach one, and runs itself there."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from evomerge.calibration.audio import PreparedAudio
from evomerge.calibration.refit import refit
from evomerge.calibration.statistics import calibrate
from evomerge.evaluation.evaluator import Proxy, Transcript
from evomerge.evaluation.pieces import transcribe
from evomerge.recipes.recipe import Recipe
from evomerge.tensors.keeping import release_free_pages
from evomerge.workers.worker import Worker

KEPT_CLIPS = 1024
"""How many prepared clips the driver holds."""


class Done(NamedTuple):
    """What a worker answers."""

    result: Any
    seconds: float


@dataclass(frozen=True, kw_only=True)
class Task(ABC):
    """A piece of work, with what a pool must know of it."""

    is_long: ClassVar[bool] = True
    """Such a task gets more time, and its worker is replaced when it is cancelled."""

    model: str
    """Tasks of one model go to one worker where they can, so that the model is built once."""

    clips: Sequence[Any] = ()
    """The prepared clips that it decodes."""

    at_once: int | None = None
    """A pool sets this when memory has run out: fewer clips than the evaluator would decode together."""

    reads: Path | None = None
    writes: Path | None = None
    """Files beyond those of the workers' configuration. A cluster copies them to and from the worker's node."""

    @abstractmethod
    def run(self, worker: Worker) -> Any: ...

    def timed(self, worker: Worker) -> Done:
        started = time.perf_counter()
        result = self.run(worker)
        return Done(result, time.perf_counter() - started)


@dataclass(frozen=True, kw_only=True)
class Transcribe(Task):
    """Decoding a batch of clips with a candidate. If that is refitted, the task `reads` its corrections."""

    is_long = False
    recipe: Recipe
    drafts: Sequence[Sequence[int]]
    proxy: Proxy | None

    def run(self, worker: Worker) -> list[Transcript]:
        refit = self.recipe.refit and self.recipe.refit.model_copy(update={"corrections": str(self.reads)})
        worker.load(self.recipe.with_refit(refit) if refit else self.recipe)
        transcripts = transcribe(worker.evaluator, self.clips, self.drafts, self.proxy, self.at_once)
        if not self.proxy:
            release_free_pages()  # A proxy has smaller tensors, and tasks too short to pay for new pages.
        return transcripts


@dataclass(frozen=True, kw_only=True)
class Calibrate(Task):
    """Computing the statistics of one of the study's models."""

    audio: PreparedAudio
    writes: Path

    def run(self, worker: Worker) -> None:
        worker.loaded = None
        calibrate(worker.checkpoints[self.model], self.audio, worker.evaluator, self.writes)
        release_free_pages()


@dataclass(frozen=True, kw_only=True)
class Correct(Task):
    """Computing the corrections of a refit, with audio for each teacher. It takes all the cores of its machine."""

    recipe: Recipe
    audio: Sequence[PreparedAudio]
    writes: Path

    def run(self, worker: Worker) -> None:
        worker.loaded = None
        worker.drop_memo()  # The refit is the search's peak in memory, and the races that the memo served are over.
        release_free_pages()
        settings = self.recipe.refit
        assert settings
        teachers = [worker.checkpoints[teacher.model] for teacher in settings.teachers]
        merge = worker.engine.build(self.recipe)
        refit(merge, settings, teachers, self.audio, worker.evaluator, worker.lanes, self.writes)
        release_free_pages()
