"""A run folder claimed, with workers to score candidates into it."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from evomerge.errors import InputError, RunError, is_disk_full
from evomerge.recipes.recipe import Recipe
from evomerge.scoring.decoder_check import check_decoder
from evomerge.scoring.fitter import Fitter, place_statistics
from evomerge.scoring.labels import Labeller
from evomerge.scoring.monitor import Monitor
from evomerge.scoring.results import Results
from evomerge.scoring.scorer import Scorer
from evomerge.scoring.subsets import Samples
from evomerge.store.cache import Cache
from evomerge.store.run_folder import RunFolder
from evomerge.store.run_record import RunWriter
from evomerge.study.footprint import fitting_bytes, gram_bytes_held
from evomerge.study.loaded import LoadedStudy
from evomerge.tensors.keeping import release_free_pages
from evomerge.workers.choice import PoolChoice
from evomerge.workers.pool import Pool
from evomerge.workers.resources import Fitting
from evomerge.workers.worker import WorkerConfig


class Workspace:
    """What a search and a comparison both work with."""

    def __init__(self, study: LoadedStudy, folder: RunFolder, writer: RunWriter, pool: Pool) -> None:
        self.study = study
        self.folder = folder
        self.writer = writer
        self.pool = pool
        self.monitor = Monitor()
        self.results = Results(study, folder, Cache())
        self.scorer = Scorer(study, self.results, pool, self.monitor)
        self.fitter = Fitter(study, folder, writer, pool, self.monitor)

    @cached_property
    def samples(self) -> Samples:
        """They go by the references' lengths, so every dev set must have its labels by now."""
        lengths = {name: data.lengths for name, data in self.study.data["dev"].items()}
        return Samples(lengths, self.study.options.sample, self.study.options.seed)


def worker_config(study: LoadedStudy, kept: Sequence[Recipe] = ()) -> WorkerConfig:
    statistics = study.calibration.statistics
    fitting = Fitting(gram_bytes_held(study), fitting_bytes(study))
    return WorkerConfig(study.checkpoints, statistics, study.evaluator, study.device, kept, fitting)


@contextmanager
def open_workspace(
    study: LoadedStudy, out: Path, choice: PoolChoice, inputs: Mapping[str, Any], kept: Sequence[Recipe]
) -> Iterator[Workspace]:
    """The baselines and the `kept` recipes are scored however odd their weights. Unlabelled dev sets get labels."""
    folder = RunFolder(out)
    file_guard = study.file_guard
    Cache()  # A wrong size for it is refused before the folder is made.
    place_statistics(study, folder)
    kept = [*kept, *study.baseline_recipes.values(), *study.unmerged.values()]
    config = worker_config(study, kept)
    release_free_pages()  # Those of the study's checks.
    with (
        full_disk_explained(out),
        folder.claimed(inputs, study.references) as writer,
        closing(choice.open(config, study.options.workers, study.options.timeout)) as pool,
    ):
        writer.locate_sets({split: {name: one.path for name, one in own.items()} for split, own in study.data.items()})
        workspace = Workspace(study, folder, writer, pool)
        with workspace.monitor.deferring_interrupts():
            parents = [study.checkpoints[name] for name in study.settings.models]
            check_decoder(out, study.evaluator, study.reference, parents, list(study.data["dev"].values()))
            for note in study.notes:
                logging.getLogger("evomerge").warning(note)
            try:
                Labeller(study, folder, pool, workspace.monitor).label(inputs)
                yield workspace
            finally:
                pool.close()
                if file_guard.broken:
                    folder.drop_unpinned_statistics(writer.record)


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
