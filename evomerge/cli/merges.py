"""The commands that build one merge."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument

import evomerge
from evomerge.cli.options import Device, Overwrite

app = typer.Typer()


@app.command()
def merge(
    recipe: Annotated[Path, Argument(help="The recipe file.")],
    out: Annotated[Path, Argument(help="Folder for the merged model.")],
    overwrite: Overwrite = False,
    device: Device = "auto",
) -> None:
    """Build one recipe."""
    typer.echo(evomerge.merge(recipe, out, overwrite=overwrite, device=device))
