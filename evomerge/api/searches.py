"""Running a search, reporting on it, and exporting its trials."""

import os
import shutil
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from evomerge.api.given import study_content, wrong_type
from evomerge.building.adapter import format_with
from evomerge.config.documents import NO_FILE
from evomerge.config.places import DEMO_FOLDER, default_extension_folder, default_run_folder
from evomerge.errors import InputError
from evomerge.files import read_text, staged, write_text
from evomerge.reporting.page import write_report
from evomerge.reporting.progress import notebook_progress
from evomerge.scoring.monitor import SearchInterrupted
from evomerge.scoring.workspace import full_disk_explained
from evomerge.searching.outputs.export import ExportOptions, export_trials
from evomerge.searching.progress import Progress
from evomerge.searching.run import run_search
from evomerge.store.run_folder import RunFolder
from evomerge.store.summary import Summary
from evomerge.study.drafting.draft import draft_domains, draft_models, draft_reading, open_draft
from evomerge.study.drafting.extension import base_of, extending, place_of
from evomerge.study.drafting.naming import Entries
from evomerge.study.earlier_runs import EarlierRun
from evomerge.study.loaded import LoadedStudy
from evomerge.workers.choice import PoolChoice

_DEMO_DATA = Path(__file__).parents[1] / "demo_data"


def search(
    study: str | Path | Mapping[str, Any],
    out: str | Path | None = None,
    *,
    trials: int | None = None,
    minutes: float | None = None,
    workers: int | None = None,
    seed: int | None = None,
    device: str | None = None,
    pool: str | None = None,
    ray_address: str | None = None,
    on_progress: Callable[[Progress], None] | None = None,
) -> Summary:
    """Find the best merge for a study file, and write it to the run folder `out` (by default `runs/STUDY_NAME`).

    The study may also be a mapping shaped like the file, whose paths start from the working directory. Its data may
    be a `datasets.Dataset`, a DataFrame or a list of rows, which is then saved in the run folder.

    The limits override the study's, and are totals: calling again resumes or extends the run. Ctrl-C or SIGTERM exports
    the best so far, then raises SearchInterrupted. `ray_address`, or else RAY_ADDRESS, names a cluster to run on.
    With `pool="local"` the work is done in this process, without Ray.
    """
    started = time.monotonic()
    choice = PoolChoice.of(pool, ray_address)
    if not isinstance(study, str | os.PathLike | Mapping):
        raise wrong_type("the study", study, "the path of a study file, or a mapping shaped like one")
    file = Path.cwd() / NO_FILE if isinstance(study, Mapping) else Path(study)
    folder = Path(out or default_run_folder("study" if isinstance(study, Mapping) else file))
    content = study_content(study, RunFolder(folder).given_data) if isinstance(study, Mapping) else None
    limits = {"trials": trials, "minutes": minutes, "workers": workers, "seed": seed}
    loaded = LoadedStudy(file, limits, device, out=folder, content=content)
    return _run(loaded, folder, choice, started, on_progress)


def extend(
    run: str | Path,
    models: Entries,
    data: Entries,
    out: str | Path | None = None,
    *,
    base: str | Path | None = None,
    language: Entries = (),
    test_share: float | None = None,
    format: str | None = None,
    columns: Entries = (),
    audio_folder: str | Path | None = None,
    allow_commands: bool = False,
    trials: int | None = None,
    minutes: float | None = None,
    workers: int | None = None,
    seed: int | None = None,
    device: str | None = None,
    pool: str | None = None,
    ray_address: str | None = None,
    on_progress: Callable[[Progress], None] | None = None,
) -> Summary:
    """Add new models to the winner of an earlier run, in a new run folder `out` (by default `RUN-extended`).

    The run's audio and parents are not needed. `base` says where its base is, if that has moved. The models and the
    data are given as to `init`, and the other arguments are those of `search`.
    """
    started = time.monotonic()
    choice = PoolChoice.of(pool, ray_address)
    earlier = EarlierRun(Path(run))
    folder = Path(out or default_extension_folder(run))
    reading = draft_reading(format, columns, audio_folder, allow_commands)
    draft = {
        "domains": draft_domains(data, language, test_share, reading),
        **draft_models(models, base or base_of(earlier), None),
    }
    limits = {"trials": trials, "minutes": minutes, "workers": workers, "seed": seed}

    def load(draft: Mapping[str, Any]) -> LoadedStudy:
        content = extending(earlier, draft, language)
        return LoadedStudy(place_of(earlier), limits, device, out=folder, content=content)

    return _run(open_draft(draft, load), folder, choice, started, on_progress)


def _run(
    study: LoadedStudy, folder: Path, pool: PoolChoice, started: float, listener: Callable[[Progress], None] | None
) -> Summary:
    try:
        summary = run_search(study, folder, pool, started, listener or notebook_progress())
    except SearchInterrupted as interruption:
        if interruption.summary:
            report(folder)
            interruption.summary = interruption.summary.of_run(folder)
        raise
    report(folder)
    return summary.of_run(folder)


def report(run: str | Path) -> Path:
    """Write `report.html` and `tables/` in a run folder, and return the page's path. The search may be running."""
    with full_disk_explained(Path(run)):
        return write_report(RunFolder(Path(run)))


def demo(out: str | Path = DEMO_FOLDER, *, on_progress: Callable[[Progress], None] | None = None) -> Summary:
    """A small search on bundled synthetic speech. `out` becomes its run folder, and gets its `study.yaml` and data."""
    out = Path(out)
    study = out / "study.yaml"
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        with staged(out / "data") as data:
            shutil.copytree(_DEMO_DATA, data, ignore=shutil.ignore_patterns(study.name), copy_function=shutil.copyfile)
        write_text(study, read_text(_DEMO_DATA / study.name))
    elif not (study.is_file() and (out / "data" / "experts").is_dir()):
        raise InputError(f"{out} already holds something other than the demo. Choose a new folder with --out.")
    return search(study, out, on_progress=on_progress)


def export(
    run: str | Path,
    out: str | Path,
    *,
    trial: int | None = None,
    top: int | None = None,
    pareto: bool = False,
    format: str | None = None,
    rank: int | None = None,
    overwrite: bool = False,
    statistics: bool = False,
    device: str = "auto",
) -> list[Path]:
    """Write `out/trial-N/` and `out/trial-N.yaml` for one trial, the `top` finalists or the `pareto` front.

    By default it is the winner. Returns the model folders, best first: fewer than `top` if fewer finalists hold the
    guards. With `statistics`, those of calibration are copied too, so the recipes need neither the run nor its audio.

    With `format="lora"` each is one PEFT adapter of at most `rank`. One that is truncated is scored on the run's data.
    """
    if (trial is not None) + (top is not None) + pareto > 1:
        raise InputError("give only one of --trial, --top and --pareto.")
    if top is not None and top < 1:
        raise InputError(f"--top must be 1 or more, not {top}.")
    options = ExportOptions(format_with(rank, format), rank, overwrite, statistics, device)
    return export_trials(RunFolder(Path(run)), Path(out), trial, top, pareto, options)
