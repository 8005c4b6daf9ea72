"""The `espnet` commands."""

import typer

app = typer.Typer(name="espnet")
