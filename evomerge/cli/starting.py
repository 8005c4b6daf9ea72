"""The `init` and `schema` commands."""

import json
import shlex
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import evomerge
from evomerge.cli.display import status_line
from evomerge.cli.options import (
    AllowCommands,
    AudioFolder,
    Columns,
    Data,
    DataFormat,
    Languages,
    Models,
    Plugins,
    TestShare,
    given,
)

app = typer.Typer()


@app.command()
def init(
    context: typer.Context,
    models: Models,
    data: Data,
    command: Annotated[
        list[str] | None,
        Argument(metavar="[-- PROGRAM ARGUMENT...]", help="Your own decoder, with {model} {utterances} {output}."),
    ] = None,
    base: Annotated[
        str | None, Option(metavar="MODEL", help="What the models were tuned from. [default: the adapters' own]")
    ] = None,
    reference: Annotated[
        str | None, Option(metavar="MODEL", help="Has the tokenizer and head, if the base lacks them.")
    ] = None,
    language: Languages = None,
    test_share: TestShare = None,
    format: DataFormat = None,
    columns: Columns = None,
    audio_folder: AudioFolder = None,
    allow_commands: AllowCommands = False,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run the Python files in the model's repository.")
    ] = False,
    out: Annotated[Path, Option(help="The study file to write.")] = Path("study.yaml"),
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a study that is already there.")] = False,
) -> None:
    """Write a commented study for your models and data."""
    with status_line("checking the models and the data"):
        study = evomerge.init(**given(context))
    name = shlex.quote(f"./{study}" if str(study).startswith("-") else str(study))
    typer.echo(f"Wrote {study}. `evomerge check {name}` estimates the time and memory. Next:\n  evomerge search {name}")


@app.command()
def schema(kind: Annotated[str, Argument(metavar="study | recipe")], plugins: Plugins = None) -> None:
    """Print a JSON Schema, with which editors complete and check the file."""
    typer.echo(json.dumps(evomerge.schema(kind), indent=2))
