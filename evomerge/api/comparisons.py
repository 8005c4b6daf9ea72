"""Comparing the merge methods on a study."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from evomerge.api.given import wrong_type
from evomerge.comparing.comparison import run_comparison
from evomerge.comparing.methods import for_comparison
from evomerge.config.places import default_comparison_folder
from evomerge.errors import InputError
from evomerge.reporting.comparisons import comparison_tables
from evomerge.reporting.formats import write_tables
from evomerge.scoring.workspace import full_disk_explained
from evomerge.store.comparison import Comparison
from evomerge.store.run_folder import RunFolder
from evomerge.study.loaded import LoadedStudy
from evomerge.workers.choice import PoolChoice

_MOST_TRIALS = 1000


def compare(
    study: str | Path,
    out: str | Path | None = None,
    *,
    methods: str | Sequence[str] | None = None,
    trials: int = 8,
    workers: int | None = None,
    seed: int | None = None,
    device: str | None = None,
    pool: str | None = None,
    ray_address: str | None = None,
    on_progress: Callable[[str], None] | None = None,
) -> Comparison:
    """Score every method that fits the study, or those named, at its defaults and tuned on dev with `trials` each.

    The tables and recipes go to `out` (by default `runs/STUDY_NAME-compare`). Calling again resumes, also with more
    trials or other methods. Ctrl-C or SIGTERM raises SearchInterrupted.
    """
    if not isinstance(study, str | Path):
        raise wrong_type("the study", study, "the path of a study file")
    if not 0 <= trials <= _MOST_TRIALS:
        raise InputError(f"--trials must lie between 0 and {_MOST_TRIALS}, not {trials}.")
    choice = PoolChoice.of(pool, ray_address)
    folder = Path(out or default_comparison_folder(study))
    revise = partial(for_comparison, methods=methods)
    loaded = LoadedStudy(
        Path(study), {"workers": workers, "seed": seed}, device, revise=revise, out=folder, compares=True
    )
    comparison = run_comparison(loaded, folder, choice, trials, on_progress or (lambda _: None))
    with full_disk_explained(folder):
        write_tables(comparison_tables(comparison), RunFolder(folder))
    return comparison
