"""The `init` and `schema` commands."""

import json
import shlex
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import evomerge
from evomerge.cli.display import status_line
from evomerge.cli.options import Plugins, given

app = typer.Typer()


@app.command()
def init(
    context: typer.Context,
    models: Annotated[
        list[str], Option("--model", metavar="[NAME=]MODEL", help="A fine-tune or adapter. Repeat it for each.")
    ],
    data: Annotated[
        list[str],
        Option(
            metavar="[NAME=]DATA",
            help="A domain: DEV,TEST, or a folder that holds both, or one set to be split. Repeat it for each.",
        ),
    ],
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
    language: Annotated[
        list[str] | None, Option(metavar="[NAME=]CODE", help="Of one domain, or without a name of all the others.")
    ] = None,
    test_share: Annotated[
        float | None, Option(help="Split every lone set, even one named dev or test, with this share for test.")
    ] = None,
    format: Annotated[str | None, Option(help="Of all sets. [default: recognised from each path]")] = None,
    columns: Annotated[
        list[str] | None,
        Option("--column", metavar="KEY=NAME", help="An unusual column in all sets, as in text=utterance."),
    ] = None,
    audio_folder: Annotated[Path | None, Option(help="Where audio paths start, if not beside the lists.")] = None,
    allow_commands: Annotated[
        bool, Option("--allow-commands", help="Run the shell commands in Kaldi or Lhotse sets.")
    ] = False,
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
