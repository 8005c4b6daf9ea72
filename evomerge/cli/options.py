"""Options that several commands have."""

from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

import evomerge


def given(context: Context, *but: str) -> dict[str, Any]:
    """A command's arguments by name, for the API function that has the same ones. `--plugin` has acted already."""
    left_out = ("plugins", *but)
    return {name: value for name, value in context.params.items() if value is not None and name not in left_out}


def _load(files: list[Path] | None) -> list[Path] | None:
    for file in files or ():
        evomerge.load_methods(file)
    return files


Strict = Annotated[bool, Option("--strict/--force", help="Refuse a merge that is broken, or write it anyway.")]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace a model that is already there. Your own files are never lost.")
]
Rank = Annotated[
    int | None, Option(help="The most that an adapter may have. [default: the sum of the parents', and at least 32]")
]
Device = Annotated[str, Option(help="auto, cpu or cuda.")]
StudyDevice = Annotated[str | None, Option(help="auto, cpu or cuda. [default: the study's]")]
Workers = Annotated[int | None, Option(min=1, help="Ray actors. [default: to fit the machine]")]
PoolName = Annotated[str | None, Option(help="ray, or local to work in this process. [default: EVOMERGE_POOL, or ray]")]
RayAddress = Annotated[str | None, Option(help="A Ray cluster: auto or HOST:PORT. [default: RAY_ADDRESS]")]
Plugins = Annotated[
    list[Path] | None,
    Option("--plugin", callback=_load, help="Run this Python file, and add its plug-ins. May be repeated."),
]
