"""The `cache` commands."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal
from typer import Argument, Option

import evomerge
from evomerge.cli.display import print_table
from evomerge.files import cache_folder
from evomerge.printing import printable
from evomerge.reporting.tables import TextTable

app = typer.Typer()
cache = typer.Typer(name="cache", invoke_without_command=True)
app.add_typer(cache)


@cache.callback()
def list_(context: typer.Context) -> None:
    """List what is kept between commands. `cache clear` removes it."""
    if context.invoked_subcommand:
        return
    counts: Counter[tuple[str, str]] = Counter()
    sizes: Counter[tuple[str, str]] = Counter()
    entries = evomerge.list_cache()
    for entry in entries:
        for data in entry.data or ["-"]:
            counts[data, entry.kind] += 1
            sizes[data, entry.kind] += entry.size
    if not entries:
        typer.echo(f"Nothing is kept in {cache_folder()}.")
        return
    rows = [[*key, str(counts[key]), decimal(sizes[key])] for key in sorted(counts)]
    note = f"{decimal(sum(entry.size for entry in entries))} in all. An entry of several sets is listed under each."
    print_table(TextTable(str(cache_folder()), ["data set", "kind", "entries", "size"], rows, note))


@cache.command()
def clear(
    data: Annotated[str | None, Argument(help="A data set, or a folder above it. [default: everything]")] = None,
    runs: Annotated[
        list[Path] | None, Option("--run", help="Also remove the transcripts in this run folder. May be repeated.")
    ] = None,
) -> None:
    """Remove what is kept for one data set, or for all."""
    cleared = evomerge.clear_cache(data, runs=runs or ())
    size = decimal(sum(entry.size for entry in cleared.entries))
    lines = [f"Entries removed from the cache: {len(cleared.entries):,} ({size})."]
    lines += [f"Transcripts removed from {run}: {count:,}." for run, count in cleared.transcripts.items()]
    lines += [
        f"{copy} may hold transcripts. It may be your only copy, so delete it yourself." for copy in cleared.copies
    ]
    lines += [] if runs else ["Run folders hold transcripts too. Name each with --run."]
    typer.echo("\n".join(map(printable, lines)))
