"""A worker: one model in memory, into which each candidate is built."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from evomerge.calibration.statistics import Statistics
from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.errors import Discarded, InputError, RunError
from evomerge.evaluation.evaluator import Evaluator, release
from evomerge.merging.engine import MergeEngine
from evomerge.merging.validation import Inspected
from evomerge.recipes.recipe import Recipe
from evomerge.tensors.device import free_bytes
from evomerge.tensors.keeping import release_free_pages
from evomerge.workers.resources import Allocation, Fitting, Machine


@dataclass(frozen=True)
class WorkerConfig:
    """What every worker is given once. Models and statistics go by their names in the study."""

    checkpoints: Mapping[str, Checkpoint]
    statistics: Mapping[str, Statistics]
    evaluator: Evaluator
    device: str
    indispensable: Sequence[Recipe] = ()
    """The merges that are scored however odd their weights: the baselines, and the trial on which all others build."""

    fitting: Fitting = field(default_factory=Fitting)

    @property
    def model_bytes(self) -> int:
        """In float32."""
        return 4 * sum(math.prod(info.shape) for info in next(iter(self.checkpoints.values())).tensors.values())

    def machine(self, cores: int, memory: float, gpus: int) -> Machine:
        gpus = gpus if self.device == "cuda" else 0
        return Machine(cores, memory, self.model_bytes, gpus, self._gpu_memory if gpus else 0, self.fitting)

    @cached_property
    def _gpu_memory(self) -> int:
        """Every GPU is taken to have what the first one here has free before any worker starts."""
        return free_bytes("cuda")


class Worker:
    """What a task runs on: the study's models, a merge engine, and an evaluator that holds the last candidate."""

    def __init__(self, config: WorkerConfig, allocation: Allocation) -> None:
        self._config = config
        self.checkpoints = config.checkpoints
        self.evaluator = config.evaluator
        self.device = config.device
        self.lanes = allocation.lanes
        self._memo_bytes = allocation.memo_bytes
        self.engine = self._new_engine(self._memo_bytes)
        self.loaded: Recipe | None = None
        self._indispensable = [_essence(recipe) for recipe in config.indispensable]
        self._outliers: dict[str, tuple[str, str]] = {}
        """The identity and the fault of each odd tensor that the evaluator holds, by name."""

    def load(self, recipe: Recipe) -> None:
        """Build it into the evaluator. Raises Discarded for a trial whose weights are not worth decoding."""
        if recipe == self.loaded:
            return
        self.loaded = None  # A load that fails leaves parts of two candidates behind.
        is_the_refit = recipe.refit and not recipe.refitted_at
        expendable = not is_the_refit and _essence(recipe) not in self._indispensable
        merge = Inspected(self.engine.build(recipe))
        try:
            self.evaluator.load(merge)
        except (InputError, RunError) as error:
            raise (Discarded(f"discarded before decoding: {error}") if expendable else error) from None
        finally:
            # Only changed tensors are read. Without this, the verdict would depend on what the worker held before.
            self._outliers |= {one.name: (merge.identity(one.name), str(one)) for one in merge.outliers}
        for name, (identity, fault) in sorted(self._outliers.items()):
            if expendable and merge.identity(name) == identity:
                raise Discarded(f"discarded before decoding: {fault}")
        self.loaded = recipe

    def release(self) -> None:
        """All that is kept only to save time."""
        release(self.evaluator)
        self.engine = self._new_engine(self._memo_bytes)
        release_free_pages()

    def make_room(self) -> None:
        """After memory has run out. Its memo stays smaller."""
        self._memo_bytes //= 2
        self.release()

    @contextmanager
    def fitting(self) -> Iterator[None]:
        """For work that loads other models, and is the search's peak in memory."""
        self.loaded = None
        self.release()
        self.engine = self._new_engine(0)
        try:
            yield
        finally:
            self.release()

    def _new_engine(self, memo_bytes: int) -> MergeEngine:
        config = self._config
        return MergeEngine(config.checkpoints.__getitem__, config.statistics.__getitem__, config.device, memo_bytes)


def _essence(recipe: Recipe) -> dict[str, Any]:
    """Without the keys that a study adds to every recipe."""
    return recipe.model_dump(exclude={"reference", "out_dtype", "seed", "tokenizer_source", "format", "adapter"})
