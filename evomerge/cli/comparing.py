"""`compare`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import evomerge
from evomerge.cli.display import print_table, status_line
from evomerge.cli.options import Plugins, PoolName, RayAddress, StudyDevice, Workers, given
from evomerge.config.places import default_comparison_folder
from evomerge.printing import printable
from evomerge.reporting.comparisons import comparison_tables, remarks
from evomerge.scoring.monitor import SearchInterrupted

app = typer.Typer()


@app.command()
def compare(
    context: typer.Context,
    study: Annotated[Path, Argument(help="The study file.")],
    out: Annotated[Path | None, Option(help="Folder for the results. [default: runs/STUDY_NAME-compare]")] = None,
    methods: Annotated[list[str] | None, Option(help="Names, with commas between. [default: all that fit]")] = None,
    trials: Annotated[int, Option(min=0, help="For tuning each method on dev. 0 scores only the defaults.")] = 8,
    workers: Workers = None,
    seed: Annotated[int | None, Option(min=0, help="For the trials, the samples of dev and random masks.")] = None,
    device: StudyDevice = None,
    pool: PoolName = None,
    ray_address: RayAddress = None,
    plugins: Plugins = None,
) -> None:
    """Tabulate the merge methods on a study. The same command resumes."""
    folder = out or default_comparison_folder(study)
    try:
        with status_line("checking the models and the data") as show:
            call = partial(evomerge.compare, **given(context, "methods"), methods=",".join(methods or ()))
            comparison = call(on_progress=lambda activity: show(activity, activity))
    except SearchInterrupted:
        typer.echo("Interrupted. The scores so far are kept; the same command resumes.", err=True)
        raise typer.Exit(130) from None
    print_table(comparison_tables(comparison)["comparison"])
    places = [f"Tables, also by domain and with the settings: {folder / 'tables'}", f"Recipes: {folder / 'recipes'}"]
    typer.echo("\n".join(map(printable, [*remarks(comparison), *places])))
