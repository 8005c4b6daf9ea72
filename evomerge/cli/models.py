"""The `task-vector` command and the `models` commands."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from typer import Argument, Option

import evomerge
from evomerge.cli.options import Overwrite

if TYPE_CHECKING:
    from evomerge.store.model_registry import Ancestor, RegisteredModel

app = typer.Typer()
registry = typer.Typer(name="models", help="Give models names for recipes and studies.", no_args_is_help=True)
app.add_typer(registry)

_Name = Annotated[str, Argument(help="The model's name.")]
_Json = Annotated[bool, Option("--json", help="Print JSON.")]
_RELATIONS = {"declared": "made from", "base": "applies to", "merged": "merged from"}


@app.command("task-vector")
def task_vector(
    model: Annotated[str, Argument(help="A fine-tune or an adapter.")],
    out: Annotated[Path, Argument(help="The .safetensors file to write.")],
    base: Annotated[str, Option(help="The model that it was trained from.")],
    overwrite: Overwrite = False,
) -> None:
    """Save a model's difference from its base, to use as a parent."""
    typer.echo(evomerge.save_task_vector(model, out, base=base, overwrite=overwrite))


@registry.command()
def add(
    name: _Name,
    model: Annotated[str, Argument(help="A folder, file, hub id, adapter or task vector.")],
    parent: Annotated[list[str] | None, Option(help="A model that it was made from. May be repeated.")] = None,
    note: Annotated[str, Option(help="Any text to keep with it.")] = "",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace what the name stands for.")] = False,
    as_json: _Json = False,
) -> None:
    """Register a model. Its files stay where they are."""
    _show(evomerge.add_model(name, model, parents=parent or (), note=note, overwrite=overwrite), as_json)


@registry.command("list")
def list_(as_json: _Json = False) -> None:
    """List the registered models, and whether their files are unchanged."""
    models = evomerge.list_models()
    if as_json:
        typer.echo(json.dumps(list(map(asdict, models)), ensure_ascii=False))
    elif not models:
        typer.echo("No model is registered. Add one with `evomerge models add NAME MODEL`.", err=True)
    else:
        table = Table("name", "kind", "sha256", "files", "model", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for model in models:
            state = "CHANGED" if model.problem else "ok"
            table.add_row(model.name, model.kind, model.sha256[:12], state, model.reference)
        # So wide that no name or path is cut short.
        Console(markup=False, highlight=False, emoji=False, width=10**4).print(table)
        for model in models:
            if model.problem:
                typer.echo(f"{model.name}: {model.problem}")


@registry.command()
def show(name: _Name, as_json: _Json = False) -> None:
    """Show a model's hashes and lineage."""
    _show(evomerge.find_model(name), as_json)


@registry.command()
def remove(name: _Name) -> None:
    """Forget a name. No file of the model is deleted."""
    evomerge.remove_model(name)
    typer.echo(f"'{name}' is no longer registered.")


def _show(model: "RegisteredModel", as_json: bool) -> None:
    if as_json:
        typer.echo(json.dumps(asdict(model), ensure_ascii=False))
        return
    facts = {
        "model": model.reference,
        "kind": model.kind,
        "sha256": model.sha256,
        "files": model.problem or "unchanged",
        "added": model.added,
        "note": model.note,
    }
    lines = [f"{label:8}{value}" for label, value in facts.items() if value]
    typer.echo("\n".join([model.name, *_tree(model.parents), "", *lines]))


def _tree(parents: Sequence["Ancestor"]) -> Iterator[str]:
    for count, parent in enumerate(parents, 1):
        branch, indent = ("└── ", "    ") if count == len(parents) else ("├── ", "│   ")
        yield f"{branch}{_RELATIONS[parent.relation]} {parent.name or parent.reference + ' (not registered)'}"
        yield from (indent + line for line in _tree(parent.parents))
