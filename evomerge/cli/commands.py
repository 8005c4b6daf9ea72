"""The commands. They reach the API through the package, which imports it on first use."""

import math
import signal
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import evomerge
from evomerge.cli import caches, checks, comparing, espnet, merges, models, scoring, starting
from evomerge.cli.display import print_table, status_line
from evomerge.cli.options import (
    AllowCommands,
    AudioFolder,
    Columns,
    Data,
    DataFormat,
    Device,
    Languages,
    Minutes,
    Models,
    Overwrite,
    Plugins,
    PoolName,
    Rank,
    RayAddress,
    Seed,
    StudyDevice,
    TestShare,
    Trials,
    Workers,
    given,
)
from evomerge.config.places import DEMO_FOLDER, default_extension_folder, default_run_folder
from evomerge.errors import MEMORY_REMEDY, InputError, RunError, is_out_of_memory, suggest
from evomerge.reporting.decision import decision_table, opening
from evomerge.reporting.progress import describe
from evomerge.reporting.tables import TextTable, result_tables
from evomerge.reporting.verdict import brief_verdict
from evomerge.scoring.monitor import SearchInterrupted
from evomerge.searching.progress import Progress
from evomerge.store.run_folder import RunFolder
from evomerge.store.summary import Summary

_STATUSES = {"ship": 0, "do not ship": 3, "too little data": 4}
_Gate = Annotated[bool, Option("--gate", help="End with status 3 for 'do not ship', and 4 for 'too little data'.")]

app = typer.Typer(
    help="Find the best weight merge of fine-tuned speech recognisers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

for group in (comparing, starting, scoring, merges, checks, espnet, models, caches):
    app.add_typer(group.app)


@app.command()
def demo(out: Annotated[Path, Option(help="Folder for the demo's study, data and results.")] = DEMO_FOLDER) -> None:
    """Run a small search on bundled synthetic speech."""
    _search(partial(evomerge.demo, out), out)
    typer.echo(f"The demo's speech is synthetic. Use {out / 'study.yaml'} as a template for your own study.")


@app.command()
def search(
    context: typer.Context,
    study: Annotated[Path, Argument(help="The study file.")],
    out: Annotated[Path | None, Option(help="The run folder. [default: runs/STUDY_NAME]")] = None,
    trials: Trials = None,
    minutes: Minutes = None,
    workers: Workers = None,
    seed: Seed = None,
    device: StudyDevice = None,
    pool: PoolName = None,
    ray_address: RayAddress = None,
    plugins: Plugins = None,
    gate: _Gate = False,
) -> None:
    """Find the best merge. The same command resumes a run; a higher limit extends it."""
    summary = _search(partial(evomerge.search, **given(context, "gate")), out or default_run_folder(study))
    if gate:
        _exit_with(summary)


@app.command()
def extend(
    context: typer.Context,
    run: Annotated[Path, Argument(help="The folder of an earlier search.")],
    models: Models,
    data: Data,
    out: Annotated[Path | None, Option(help="The new run folder. [default: RUN-extended]")] = None,
    base: Annotated[str | None, Option(metavar="MODEL", help="Where the run's base is, if it has moved.")] = None,
    language: Languages = None,
    test_share: TestShare = None,
    format: DataFormat = None,
    columns: Columns = None,
    audio_folder: AudioFolder = None,
    allow_commands: AllowCommands = False,
    trials: Trials = None,
    minutes: Minutes = None,
    workers: Workers = None,
    seed: Seed = None,
    device: StudyDevice = None,
    pool: PoolName = None,
    ray_address: RayAddress = None,
    plugins: Plugins = None,
    gate: _Gate = False,
) -> None:
    """Add new models to a run's winner, without that run's audio."""
    summary = _search(partial(evomerge.extend, **given(context, "gate")), out or default_extension_folder(run))
    if gate:
        _exit_with(summary)


@app.command()
def report(run: Annotated[Path, Argument(help="A run folder.")], plugins: Plugins = None, gate: _Gate = False) -> None:
    """Write a run's report.html and tables, also while it is going on."""
    typer.echo(evomerge.report(run))
    if gate and (summary := RunFolder(run).read_summary(interim=True)):
        typer.echo(opening(summary)[0], err=True)
        _exit_with(summary)


@app.command()
def export(
    context: typer.Context,
    run: Annotated[Path, Argument(help="A run folder.")],
    out: Annotated[Path, Argument(help="Folder for trial-N/ and trial-N.yaml.")],
    trial: Annotated[int | None, Option(help="Any one trial.")] = None,
    top: Annotated[int | None, Option(help="The best fully scored trials that hold the guards. [default: 1]")] = None,
    pareto: Annotated[bool, Option("--pareto", help="Every trial of the Pareto front.")] = False,
    format: Annotated[
        str | None, Option(help="lora for one PEFT adapter, or as for merge. [default: as best/]")
    ] = None,
    rank: Rank = None,
    overwrite: Overwrite = False,
    statistics: Annotated[bool, Option("--statistics", help="Copy the calibration statistics too.")] = False,
    device: Device = "auto",
    plugins: Plugins = None,
) -> None:
    """Write the recipes and models of a run's trials."""
    models = evomerge.export(**given(context))
    typer.echo("\n".join(map(str, models)))
    if top and len(models) < top:
        typer.echo(f"Only {len(models)} fully scored trials hold the guards. --trial exports any other.", err=True)


@app.command()
def methods(
    names: Annotated[list[str] | None, Argument(help="[default: all]")] = None, plugins: Plugins = None
) -> None:
    """List the merge methods and their parameters."""
    known = {spelling: method for method in evomerge.methods() for spelling in (method.name, *method.aliases)}
    for name in names or ():
        if name.lower() not in known:
            raise InputError(f"unknown merge method '{name}'. {suggest(name, known)}")
    for method in dict.fromkeys(known[name.lower()] for name in names or known):
        rows = [
            [
                p.name,
                "model" if p.per_model else "all",
                "required" if p.default is None else str(p.default).lower(),
                p.meaning + ("" if math.isinf(p.limits[0]) else f" ({p.limits[0]} to {p.limits[1]})"),
            ]
            for p in method.parameters
        ]
        title = f"{' or '.join([method.name, *method.aliases])}: {method.summary}"
        note = "Needs base_model." if method.needs_base else None
        print_table(TextTable(title, ["parameter", "set for", "default", "meaning"], rows, note), numeric=False)


def _search(call: Callable[..., Summary], folder: Path) -> Summary:
    def update(show: Callable[[str, object], None], progress: Progress) -> None:
        show(describe(progress), (progress.activity, progress.trials))

    try:
        with status_line("checking the models and the data") as show:
            summary = call(on_progress=partial(update, show))
    except SearchInterrupted as interruption:
        if interruption.summary:
            _print_results(interruption.summary, folder)
        unknown = "No winner is known yet" + ", and best/ is provisional" * (folder / "best").is_dir()
        saved = "The best so far is exported" if interruption.summary else unknown
        typer.echo(f"Interrupted. {saved}; the same command resumes.", err=True)
        raise typer.Exit(130) from None
    _print_results(summary, folder)
    return summary


def _exit_with(summary: Summary) -> None:
    raise typer.Exit(_STATUSES[summary.decision.answer if summary.decision else "too little data"])


def _print_results(summary: Summary, folder: Path) -> None:
    typer.echo("\n".join([*opening(summary), ""]))
    front = result_tables(summary).get("pareto")
    for table in filter(None, [decision_table(summary), front if summary.trades_off else None]):
        for piece in table.pieces:
            print_table(piece)
    files = {"Model": "best", "Recipe": "best.yaml", "Report": "report.html"}
    typer.echo("\n".join([*brief_verdict(summary), *(f"{name}: {folder / file}" for name, file in files.items())]))


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that half-written outputs are cleared away.
    try:
        app(prog_name="evomerge")
    except (InputError, RunError, OSError) as error:
        typer.echo(f"error: {error}", err=True)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        typer.echo(f"error: memory ran out ({cause}). {MEMORY_REMEDY}", err=True)
        sys.exit(1)
