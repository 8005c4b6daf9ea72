"""The `espnet` commands."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import evomerge
from evomerge.cli.options import Overwrite, Strict, given

app = typer.Typer(name="espnet", help="Take ESPnet checkpoints apart and put them together.", no_args_is_help=True)

_Checkpoint = Annotated[str, Argument(help="Such as valid.acc.ave.pth or checkpoint.pth.")]


@app.command()
def export(
    checkpoint: _Checkpoint,
    out: Annotated[Path, Argument(help="The .pth or .pt file to write.")],
    overwrite: Overwrite = False,
) -> None:
    """Write a checkpoint's weights as a bare state dict."""
    typer.echo(evomerge.espnet_export(checkpoint, out, overwrite=overwrite))


@app.command()
def split(
    checkpoint: _Checkpoint,
    out: Annotated[Path, Argument(help="Folder for encoder.safetensors and the other parts.")],
    min_size: Annotated[int, Option(min=0, help="Tensors with fewer entries stay out of merges.")] = 10,
    overwrite: Overwrite = False,
) -> None:
    """Write the encoder, the decoder and the rest as files to merge."""
    for path in evomerge.espnet_split(checkpoint, out, min_size=min_size, overwrite=overwrite).values():
        typer.echo(path)


@app.command()
def rebuild(
    context: typer.Context,
    encoder: Annotated[Path, Option(help="The folder of a merge of encoders.")],
    source: Annotated[Path, Option(help="The split that supplies everything else.")],
    out: Annotated[Path, Option(help="The .pth or .pt file to write.")],
    decoder: Annotated[Path | None, Option(help="The folder of a merge of decoders.")] = None,
    decoder_from: Annotated[Path | None, Option(help="Another split, whose decoder is taken as it is.")] = None,
    strict: Strict = True,
    overwrite: Overwrite = False,
) -> None:
    """Put merged parts into a whole state dict."""
    typer.echo(evomerge.espnet_rebuild(**given(context)))
