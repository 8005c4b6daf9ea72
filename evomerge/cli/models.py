"""The `models` commands."""

import typer

app = typer.Typer()
