"""The work that a pool gives to its workers. A task is pickled to reach one, and runs itself there."""

import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch

from evomerge.calibration.audio import PreparedAudio
from evomerge.calibration.refit import refit
from evomerge.calibration.statistics import calibrate
from evomerge.errors import is_out_of_memory
from evomerge.evaluation.evaluator import Proxy, SupportsExpectedErrors, Transcript, in_batches
from evomerge.evaluation.pieces import transcribe
from evomerge.merging.directions import Regression, solve_directions
from evomerge.recipes.recipe import Recipe
from evomerge.tensors.keeping import release_free_pages
from evomerge.tensors.mapping import release_mapped_pages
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

    takes_the_machine: ClassVar[bool] = False
    """Such a task uses all the cores, and the memory of the machine's other workers."""

    model: str
    """Tasks of one model go to one worker where they can, so that the model is built once."""

    clips: Sequence[Any] = ()
    """The prepared clips that it decodes."""

    at_once: int | None = None
    """A pool sets this when memory has run out: how many clips are decoded together, or how many threads work."""

    reads: Path | None = None
    writes: Path | None = None
    """Files beyond those of the workers' configuration. A cluster copies them to and from the worker's node."""

    @abstractmethod
    def run(self, worker: Worker) -> Any: ...

    def timed(self, worker: Worker) -> Done:
        started = time.perf_counter()
        try:
            result = self.run(worker)
        except Exception as error:
            if is_out_of_memory(error):
                traceback.clear_frames(error.__traceback__)  # They hold the batch's tensors.
                worker.make_room()
            raise
        release_mapped_pages(now=True)
        torch.cuda.empty_cache()  # The driver exports on the same GPU.
        return Done(result, time.perf_counter() - started)


@dataclass(frozen=True, kw_only=True)
class Score(Task):
    """Taking a batch of clips through a candidate. If that is refitted, the task `reads` its corrections."""

    is_long = False
    recipe: Recipe
    proxy: Proxy | None

    def _load(self, worker: Worker) -> None:
        refit = self.recipe.refit and self.recipe.refit.model_copy(update={"corrections": str(self.reads)})
        worker.load(self.recipe.with_refit(refit))


@dataclass(frozen=True, kw_only=True)
class Transcribe(Score):
    """Decoding."""

    drafts: Sequence[Sequence[int]]

    def run(self, worker: Worker) -> list[Transcript]:
        self._load(worker)
        transcripts = transcribe(worker.evaluator, self.clips, self.drafts, self.proxy, self.at_once)
        if not self.proxy:
            release_free_pages()  # A proxy has smaller tensors, and tasks too short to pay for new pages.
        return transcripts


@dataclass(frozen=True, kw_only=True)
class Expect(Score):
    """Computing each clip's expected errors."""

    references: Sequence[str]

    def run(self, worker: Worker) -> list[float]:
        self._load(worker)
        evaluator, size = worker.evaluator, self.at_once or len(self.clips)
        assert isinstance(evaluator, SupportsExpectedErrors)
        batches = zip(in_batches(self.clips, size), in_batches(self.references, size), strict=True)
        return [errors for batch in batches for errors in evaluator.expected_errors(*batch, self.proxy)]


@dataclass(frozen=True, kw_only=True)
class Calibrate(Task):
    """Computing the statistics of one of the study's models."""

    audio: PreparedAudio
    format: int = 2
    writes: Path

    def run(self, worker: Worker) -> None:
        with worker.fitting():
            calibrate(worker.checkpoints[self.model], self.audio, worker.evaluator, self.writes, self.format)


@dataclass(frozen=True, kw_only=True)
class Solve(Task):
    """Computing the directions of all the study's models."""

    takes_the_machine = True
    regression: Regression
    audio: Mapping[str, PreparedAudio]
    stored: Mapping[str, str] = field(default_factory=dict)
    """For each earlier run, what the workers call its statistics."""

    writes: Path

    def run(self, worker: Worker) -> None:
        resolve, threads = worker.checkpoints.__getitem__, self.at_once or worker.lanes
        with worker.fitting():
            stored = {name: worker.engine.statistics(key) for name, key in self.stored.items()}
            solve_directions(
                self.regression, resolve, self.audio, worker.evaluator, worker.device, threads, self.writes, stored
            )


@dataclass(frozen=True, kw_only=True)
class Correct(Task):
    """Computing the corrections of a refit, with audio for each teacher."""

    takes_the_machine = True
    recipe: Recipe
    audio: Sequence[PreparedAudio]
    writes: Path

    def run(self, worker: Worker) -> None:
        settings = self.recipe.refit
        assert settings
        with worker.fitting():
            merge = worker.engine.build(self.recipe)
            base = worker.checkpoints.get(str(self.recipe.base_model))
            refit(merge, settings, self.audio, worker.evaluator, self.at_once or worker.lanes, self.writes, base)
