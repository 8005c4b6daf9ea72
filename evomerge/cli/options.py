"""Options that several commands have."""

from typing import Annotated

from typer import Option

Overwrite = Annotated[bool, Option("--overwrite", help="Replace a model that is already there.")]
Device = Annotated[str, Option(help="auto, cpu or cuda.")]
