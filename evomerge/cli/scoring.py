"""The `evaluate` and `transcribe` commands."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import evomerge
from evomerge.cli.display import print_table, status_line
from evomerge.cli.options import Device, Plugins, given
from evomerge.errors import InputError
from evomerge.reporting.evaluations import aligned_lines, score_table
from evomerge.reporting.terms import evaluation_terms

app = typer.Typer()

_Model = Annotated[str, Argument(help="A hub id, model folder, checkpoint, LoRA adapter or registered name.")]
_Language = Annotated[str | None, Option(help="[default: each utterance's own, else detected]")]
_MaxNewTokens = Annotated[int | None, Option(min=1, help="[default: the model's limit]")]
_BeamSize = Annotated[int | None, Option(min=1, help="[default: greedy]")]
_Evaluator = Annotated[Path | None, Option(help="Decode as the `evaluator:` section of this study says.")]
_Reference = Annotated[str | None, Option(help="A model that has the tokenizer, if MODEL lacks it.")]


@app.command()
def evaluate(
    context: typer.Context,
    model: _Model,
    data: Annotated[list[str], Argument(help="Data sets: manifests, tables or corpus folders.")],
    data_format: Annotated[str | None, Option("--format", help="Of the data. [default: from its path]")] = None,
    column: Annotated[
        list[str] | None, Option(metavar="ROLE=NAME", help="Such as text=sentence or audio=wav. May be repeated.")
    ] = None,
    limit: Annotated[int | None, Option(min=1, help="Score only so many clips of each set, drawn at random.")] = None,
    seed: Annotated[int | None, Option(min=0, help="For --limit. [default: 0]")] = None,
    allow_commands: Annotated[
        bool, Option("--allow-commands", help="Run the shell commands in a Kaldi or Lhotse set.")
    ] = False,
    language: _Language = None,
    normalizer: Annotated[
        str | None, Option(help="plain, english, basic, none or FILE.py:FUNCTION. [default: plain]")
    ] = None,
    metric: Annotated[str | None, Option(help="wer or cer. [default: cer for writing without spaces]")] = None,
    max_new_tokens: _MaxNewTokens = None,
    beam_size: _BeamSize = None,
    evaluator: _Evaluator = None,
    reference: _Reference = None,
    terms: Annotated[Path | None, Option(help="A list of terms, whose recall and precision are given too.")] = None,
    hypotheses: Annotated[Path | None, Option(help="Write each transcript and its errors here, as JSON Lines.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier file of hypotheses.")] = False,
    worst: Annotated[int, Option(min=0, help="Show so many utterances of each set, with their errors aligned.")] = 0,
    device: Device = "auto",
    plugins: Plugins = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with rates as fractions.")] = False,
) -> None:
    """Score one model."""
    if wrong := [written for written in column or () if "=" not in written]:
        raise InputError(f"--column {wrong[0]}: write the role too, such as text={wrong[0]} or audio={wrong[0]}.")
    columns = dict(written.split("=", 1) for written in column or ())
    keys = {"format": data_format, "columns": columns, "limit": limit, "seed": seed, "allow_commands": allow_commands}
    others = given(context, "data_format", "column", "as_json", *keys)
    with status_line("checking the model and the data") as show:
        result = evomerge.evaluate(
            **others, data_options=keys, on_progress=lambda done, total: show(f"{done} of {total} utterances", None)
        )
    if as_json:
        unasked = ["worst"] * (not worst) + ["terms"] * (not terms)
        typer.echo(json.dumps({k: v for k, v in asdict(result).items() if k not in unasked}, ensure_ascii=False))
        return
    for utterance in result.worst:
        typer.echo("\n".join([*aligned_lines(utterance, shutil.get_terminal_size().columns), ""]))
    for table in (*evaluation_terms(result.terms), score_table(model, result)):
        print_table(table)


@app.command()
def transcribe(
    context: typer.Context,
    model: _Model,
    audio: Annotated[list[str], Argument(help="Audio files, folders of them, or data sets.")],
    out: Annotated[Path | None, Option(help="The manifest to write. [default: standard output]")] = None,
    language: _Language = None,
    max_new_tokens: _MaxNewTokens = None,
    beam_size: _BeamSize = None,
    evaluator: _Evaluator = None,
    reference: _Reference = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier manifest.")] = False,
    device: Device = "auto",
    plugins: Plugins = None,
) -> None:
    """Write a manifest with one model's transcripts."""
    with status_line("checking the model and the audio") as show:
        rows = evomerge.transcribe(**given(context), on_progress=lambda done, total: show(f"{done} of {total}", None))
    typer.echo(out or "\n".join(json.dumps(row, ensure_ascii=False) for row in rows))
