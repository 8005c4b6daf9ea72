"""What runs inside each Ray actor."""

import math
import signal
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from evomerge.calibration.audio import calibrate
from evomerge.calibration.fitted import Origin
from evomerge.calibration.refit import TeacherData, refit
from evomerge.calibration.statistics import Statistics
from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.config.plugins import PythonFile, load_file, loaded_files
from evomerge.errors import InputError, RunError
from evomerge.evaluation.evaluator import Evaluator, Proxy, Transcript
from evomerge.evaluation.pieces import transcribe
from evomerge.merging.engine import MergeEngine
from evomerge.merging.validation import Inspected
from evomerge.recipes.recipe import Recipe
from evomerge.tensors.keeping import release_free_pages

KEPT_FEATURES = 1024
"""How many prepared utterances the driver holds."""

DISCARDED = "discarded before decoding"
"""How the reason starts when the fault lies in a candidate's weights, and not in the machine."""


@dataclass(frozen=True)
class WorkerConfig:
    """What every worker is given once. Models and statistics go by their names in the search."""

    checkpoints: Mapping[str, Checkpoint]
    statistics: Mapping[str, Statistics]
    evaluator: Evaluator
    device: str
    indispensable: Sequence[Recipe] = ()
    """The merges that are scored however odd their weights: the baselines, and the trial on which all others build."""

    plugins: Sequence[PythonFile] = field(default_factory=loaded_files)
    """The plug-in files that this process has loaded."""

    @property
    def model_bytes(self) -> int:
        """In float32. A worker that calibrates also holds Gram matrices, for which half as much again is counted."""
        model = 4 * sum(math.prod(info.shape) for info in next(iter(self.checkpoints.values())).tensors.values())
        return model + model // 2 * bool(self.statistics)


@dataclass(frozen=True)
class Share:
    """What a worker gets of its machine."""

    threads: int
    lanes: int
    """The threads of all the machine's workers."""

    memo_bytes: int


@dataclass(frozen=True)
class Transcribe:
    recipe: Recipe
    prepared: Sequence[Any]
    drafts: Sequence[Sequence[int]]
    proxy: Proxy | None
    at_once: int | None = None
    """Fewer clips than the evaluator would decode together, since memory has run out."""


@dataclass(frozen=True)
class Calibrate:
    model: str
    prepared: Sequence[Any]
    origin: Origin
    path: Path


@dataclass(frozen=True)
class Correct:
    recipe: Recipe
    prepared: Sequence[Sequence[Any]]
    heard: Sequence[Sequence[tuple[str, str | None]]]
    """Both are for each teacher of its refit."""

    path: Path


Task = Transcribe | Calibrate | Correct


@dataclass(frozen=True)
class Done:
    transcripts: list[Transcript]
    seconds: float


class Worker:
    """Holds one model in memory, and builds each candidate straight into it."""

    def __init__(self, equipment: WorkerConfig, share: Share) -> None:
        self._lanes = share.lanes
        torch.set_num_threads(share.threads)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})  # A study's own programs would inherit the block.
        for file in equipment.plugins:
            load_file(file)
        self._checkpoints, self._evaluator = equipment.checkpoints, equipment.evaluator
        self._new_engine = partial(
            MergeEngine, self._checkpoints.__getitem__, equipment.statistics.__getitem__, equipment.device
        )
        self._engine = self._new_engine(share.memo_bytes)
        self._recipe: Recipe | None = None
        self._indispensable = [_essence(recipe) for recipe in equipment.indispensable]
        self._odd: dict[str, tuple[str, str]] = {}
        """The identity and the fault of each odd tensor that the evaluator holds, by name."""

    def perform(self, task: Task) -> Done:
        started = time.perf_counter()
        if not isinstance(task, Transcribe):
            self._recipe = None
            if isinstance(task, Calibrate):
                calibrate(self._checkpoints[task.model], self._evaluator, task.prepared, task.origin, task.path)
            else:
                self._correct(task)
            release_free_pages()
            return Done([], time.perf_counter() - started)
        if task.recipe != self._recipe:
            self._recipe = None  # A load that fails leaves parts of two candidates behind.
            self._load(task.recipe)
            self._recipe = task.recipe
        transcripts = transcribe(self._evaluator, task.prepared, task.drafts, task.proxy, task.at_once)
        if not task.proxy:
            release_free_pages()  # Screening has smaller tensors, and tasks too short to pay for new pages.
        return Done(transcripts, time.perf_counter() - started)

    def _load(self, recipe: Recipe) -> None:
        expendable = not recipe.refit and _essence(recipe) not in self._indispensable
        candidate = Inspected(self._engine.build(recipe))
        try:
            self._evaluator.load(candidate)
        except (InputError, RunError) as error:
            raise (InputError(f"{DISCARDED}: {error}") if expendable else error) from None
        finally:
            # Only changed tensors are read. Without this, the verdict would depend on what the worker held before.
            self._odd |= {one.name: (candidate.identity(one.name), str(one)) for one in candidate.outliers}
        for name, (identity, fault) in sorted(self._odd.items()):
            if expendable and candidate.identity(name) == identity:
                raise InputError(f"{DISCARDED}: {fault}")

    def _correct(self, task: Correct) -> None:
        """On all the cores, since the other workers wait for it."""
        # The refit is the search's peak in memory, and the races that the memo served are over.
        self._engine = self._new_engine(0)
        release_free_pages()
        settings = task.recipe.refit
        assert settings
        teachers = [self._checkpoints[teacher.model] for teacher in settings.teachers]
        lessons = list(map(TeacherData, teachers, task.prepared, task.heard))
        refit(settings, self._engine.build(task.recipe), lessons, self._evaluator, self._lanes, task.path)


def _essence(recipe: Recipe) -> dict[str, Any]:
    """Without the keys that a study adds to every recipe."""
    return recipe.model_dump(exclude={"reference", "out_dtype", "seed", "tokenizer_source"})
