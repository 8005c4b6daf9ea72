"""The commands that build one merge."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import evomerge
from evomerge.cli.display import print_table, status_line
from evomerge.cli.options import Device, Overwrite, Plugins, Rank, Strict, given
from evomerge.printing import printable
from evomerge.reporting.tables import Figure, TextTable, percent

app = typer.Typer()

_Out = Annotated[Path, Argument(help="A folder, or one .safetensors, .pt, .pth, .gguf or .nemo file.")]
_ShardSize = Annotated[float, Option(help="The largest file in a folder, in GiB.")]


@app.command()
def merge(
    context: typer.Context,
    recipe: Annotated[Path, Argument(help="The recipe file.")],
    out: _Out,
    format: Annotated[
        str | None,
        Option(help="safetensors, pytorch, openai, gguf, nemo or lora. [default: by OUT and the reference model]"),
    ] = None,
    rank: Rank = None,
    max_shard_gib: _ShardSize = 5.0,
    data: Annotated[
        str | None, Option(help="A data set, of which the merge must transcribe a few clips: PATH, or '{path: ...}'.")
    ] = None,
    language: Annotated[str | None, Option(help="Of --data. [default: each line's `lang`, else detected]")] = None,
    strict: Strict = True,
    overwrite: Overwrite = False,
    device: Device = "auto",
    plugins: Plugins = None,
) -> None:
    """Build one recipe."""
    typer.echo(evomerge.merge(**given(context)))


@app.command()
def blend(
    context: typer.Context,
    a: Annotated[str, Argument(help="The first model. It supplies whatever is not blended.")],
    b: Annotated[str, Argument(help="The second model.")],
    out: _Out,
    method: Annotated[str, Option(help="slerp or linear.")] = "slerp",
    t: Annotated[float | None, Option(help="B's share of every tensor. It overrides the four options below.")] = None,
    preset: Annotated[str | None, Option(help="kimi-k275. It overrides the three options below.")] = None,
    attention_t: Annotated[float, Option(help="B's share of self- and cross-attention.")] = 0.3,
    mlp_t: Annotated[float, Option(help="B's share of feed-forward layers and experts.")] = 0.5,
    other_t: Annotated[float, Option(help="B's share of the rest.")] = 0.4,
    missing: Annotated[str, Option(help="error, or a or b: copy the tensors that only that model has.")] = "error",
    dry_run: Annotated[bool, Option("--dry-run", help="Check and count the tensors, and write nothing.")] = False,
    max_shard_gib: _ShardSize = 5.0,
    strict: Strict = True,
    overwrite: Overwrite = False,
    device: Device = "auto",
) -> None:
    """Interpolate two models, without a recipe."""
    report = evomerge.blend(**given(context))
    rows = [[name, str(count), f"{report.shares[name]:g}"] for name, count in report.categories.items()]
    print_table(TextTable(f"By {method.lower()}", ["category", "tensors", "share of B"], rows))
    counts = f"{report.blended} blended, {report.copied_from_a} copied from A, {report.copied_from_b} copied from B"
    typer.echo(f"Tensors: {counts}.\n{'Dry run: nothing was written to' if dry_run else 'Model:'} {report.output}")


@app.command()
def average(
    context: typer.Context,
    run: Annotated[list[str], Argument(help="A trainer's folder, or several checkpoints, the earliest first.")],
    out: _Out,
    last: Annotated[int | None, Option(metavar="K", min=1, help="The last K checkpoints.")] = None,
    best: Annotated[int | None, Option(metavar="K", min=1, help="The K best, by the logged metric.")] = None,
    data: Annotated[
        str | None, Option(metavar="DEV", help="Try last-k, best-k and the greedy soup on this set, and keep the best.")
    ] = None,
    metric: Annotated[str | None, Option(help="A logged one, such as wer. [default: the trainer's own]")] = None,
    language: Annotated[str | None, Option(help="Of --data. [default: each line's `lang`, else the model's]")] = None,
    reference: Annotated[str | None, Option(help="Has the tokenizer, if the run lacks it. Adapters' base.")] = None,
    strict: Strict = True,
    overwrite: Overwrite = False,
    device: Device = "auto",
) -> None:
    """Average the checkpoints of one training run."""
    with status_line("opening the checkpoints") as show:
        report = evomerge.average(**given(context), on_progress=lambda text: show(printable(text), text))
    if report.tried:
        rows = [[one.rule, Figure(str(len(one.checkpoints))), percent(one.rate)] for one in report.tried]
        note = "The first was chosen on this set, so its figure flatters it."
        print_table(TextTable("Error rates on dev", ["average of", "checkpoints", "%"], rows, note))
    names = ", ".join(path.name for path in report.chosen.checkpoints)
    typer.echo(printable(f"Averaged {report.chosen.rule}: {names}."))
    typer.echo(f"Model: {report.output}")
