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
Models = Annotated[
    list[str], Option("--model", metavar="[NAME=]MODEL", help="A fine-tune or adapter. Repeat it for each.")
]
Data = Annotated[
    list[str],
    Option(
        metavar="[NAME=]DATA",
        help="A domain: DEV,TEST, or a folder that holds both, or one set to be split. Repeat it for each.",
    ),
]
Languages = Annotated[
    list[str] | None, Option(metavar="[NAME=]CODE", help="Of one domain, or without a name of all the others.")
]
TestShare = Annotated[
    float | None, Option(help="Split every lone set, even one named dev or test, with this share for test.")
]
DataFormat = Annotated[str | None, Option(help="Of all sets. [default: recognised from each path]")]
Columns = Annotated[
    list[str] | None,
    Option("--column", metavar="KEY=NAME", help="An unusual column in all sets, as in text=utterance."),
]
AudioFolder = Annotated[Path | None, Option(help="Where audio paths start, if not beside the lists.")]
AllowCommands = Annotated[bool, Option("--allow-commands", help="Run the shell commands in Kaldi or Lhotse sets.")]
Trials = Annotated[int | None, Option(min=1, help="Stop after this many trials in all.")]
Minutes = Annotated[float | None, Option(help="Fix the winner after this many minutes in all.")]
Seed = Annotated[int | None, Option(min=0, help="For the sampler, the samples of dev and random masks.")]
