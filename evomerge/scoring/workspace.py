"""A run folder claimed, with workers to score candidates into it."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evomerge.errors import InputError, RunError, is_disk_full
from evomerge.recipes.recipe import Recipe
from evomerge.scoring.decoder_check import check_decoder
from evomerge.scoring.interrupts import deferred_interrupt
from evomerge.scoring.results import Results
from evomerge.scoring.scorer import Scorer, Tick
from evomerge.store.cache import Cache
from evomerge.store.run_folder import RunFolder, RunRecord
from evomerge.study.loaded import LoadedStudy
from evomerge.workers.cluster.ray_pool import WorkerPool
from evomerge.workers.worker import WorkerConfig


@dataclass(frozen=True)
class Workspace:
    problem: LoadedStudy
    folder: RunFolder
    record: RunRecord
    cache: Cache
    workers: WorkerPool
    results: Results
    scorer: Scorer
    stop: threading.Event
    """Set by Ctrl-C or SIGTERM."""

    def calibrate(self, tick: Tick) -> None:
        self.problem.calibrator.complete(self.record, self.cache, self.workers, self.problem.file_guard, tick)
        self.folder.save_record(self.record)


@contextmanager
def open_workspace(
    problem: LoadedStudy, out: Path, address: str | None, inputs: Mapping[str, Any], kept: Sequence[Recipe]
) -> Iterator[Workspace]:
    """`address` is that of a Ray cluster. The baselines and the `kept` recipes are scored however odd their weights."""
    folder, cache, file_guard = RunFolder(out), Cache(), problem.file_guard
    problem.calibrator.place(folder, problem.device)
    kept = [*kept, *problem.baseline_recipes.values()]
    equipment = WorkerConfig(
        problem.checkpoints, problem.calibrator.statistics, problem.evaluator, problem.device, kept
    )
    with (
        full_disk_explained(out),
        folder.claimed(inputs, problem.references) as record,
        deferred_interrupt() as stop,
        closing(WorkerPool(equipment, problem.options.workers, address, problem.options.timeout)) as workers,
    ):
        parents = [problem.checkpoints[name] for name in problem.settings.models]
        check_decoder(out, problem.evaluator, problem.reference, parents, list(problem.data["dev"].values()))
        results = Results(problem, folder, cache)
        try:
            yield Workspace(problem, folder, record, cache, workers, results, Scorer(problem, results, workers), stop)
        finally:
            if file_guard.broken:
                workers.close()
                folder.drop_unpinned_statistics(record)


@contextmanager
def full_disk_explained(out: Path) -> Iterator[None]:
    try:
        yield
    except (InputError, RunError, OSError) as error:
        if not is_disk_full(error):
            raise
        raise RunError(
            f"a disk is full, that of {out}, of the temporary files or of a node's cache. Free some space; the same "
            f"command then goes on, with no trial lost. The cause: {error}"
        ) from None
