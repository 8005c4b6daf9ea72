"""Writing a checkpoint as a model folder."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from evomerge.checkpoints.checkpoint import COMPANIONS, Checkpoint
from evomerge.errors import InputError, RunError
from evomerge.files import staged, write_json

RECORD_NAME = "evomerge.json"
_MODEL_FILES = (*COMPANIONS, RECORD_NAME, "config.json", "model*.safetensors", "pytorch_model*.bin", "*.index.json")


@dataclass(frozen=True)
class Destination:
    """A path that ends in .safetensors, .pt, .pth or .gguf is one file; any other is a folder."""

    path: Path
    format: str | None = None
    """safetensors, pytorch, openai or gguf. None chooses by the path and by how the reference is stored."""

    max_shard_gib: float = 5.0

    @property
    def is_file(self) -> bool:
        return self.path.suffix.lower() in (".safetensors", ".pt", ".pth", ".gguf")

    @property
    def record_path(self) -> Path:
        return self.path.with_name(f"{self.path.name}.{RECORD_NAME}") if self.is_file else self.path / RECORD_NAME


def foreign_entries(folder: Path) -> list[Path]:
    """What a folder holds beside a model's files."""
    entries = sorted(folder.glob("*"))
    return [e for e in entries if e.is_dir() or not any(fnmatch(e.name, pattern) for pattern in _MODEL_FILES)]


def holds_weights(folder: Path) -> bool:
    return (folder / "model.safetensors").is_file()


def check_destination(out: Path | Destination, inputs: Iterable[Path], overwrite: bool) -> None:
    """Refuse a destination at which writing would destroy something."""
    out = out.path if isinstance(out, Destination) else out
    if not out.exists():
        return
    if not out.is_dir():
        raise InputError(f"{out} is a file. Name a folder to write the model in.")
    # A hub snapshot's files are links, so both a file and the folder that names it count.
    if any(place.resolve().is_relative_to(out.resolve()) for file in inputs for place in (file, file.parent)):
        raise InputError(f"{out} holds one of the models being merged. Choose another folder.")
    if foreign := foreign_entries(out):
        raise InputError(f"{out} holds other things than a model, such as {foreign[0].name}. Choose a new folder.")
    if any(out.iterdir()) and not overwrite:
        raise InputError(f"{out} already holds a model. Choose a new folder, or replace it with --overwrite.")


def write_checkpoint(
    checkpoint: Checkpoint,
    out: Path | Destination,
    record: Callable[[], object] | None = None,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Replace `out`, whole or not at all.

    `record` is called once every tensor is written, and may raise to abandon the output. Its result is stored as
    JSON at the destination's `record_path`. `metadata` goes in the header of safetensors files.
    """
    out = out.path if isinstance(out, Destination) else out
    with staged(out) as folder:
        folder.mkdir()
        # Safetensors refuses tensors that share memory, as tied ones and those of one mapped file may.
        tensors = {
            name: checkpoint.read(name).to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name in checkpoint.tensors
        }
        try:
            save_file(tensors, folder / "model.safetensors", metadata={"format": "pt", **(metadata or {})})
        except SafetensorError as error:
            raise RunError(f"{out} could not be written ({error}). Free some disk space, and try again.") from None
        (folder / "model.safetensors").chmod(folder.stat().st_mode & 0o666)  # It is created for its owner only.
        if checkpoint.folder:
            write_json(folder / "config.json", checkpoint.config)
        for name, content in checkpoint.companions().items():
            (folder / name).write_bytes(content if isinstance(content, bytes) else content.read_bytes())
        if record:
            write_json(folder / RECORD_NAME, record())
