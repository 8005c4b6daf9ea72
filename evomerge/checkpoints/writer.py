"""Writing a checkpoint as a model folder."""

import shutil
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.errors import InputError, RunError
from evomerge.files import staged, write_json

# Copied as they are, since converters such as whisper.cpp's read files that Transformers no longer writes.
_COMPANIONS = (
    "added_tokens.json",
    "generation_config.json",
    "merges.txt",
    "normalizer.json",
    "preprocessor_config.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)
_MODEL_FILES = (*_COMPANIONS, "config.json", "model*.safetensors", "pytorch_model*.bin", "*.index.json")


def foreign_entries(folder: Path) -> list[Path]:
    """What a folder holds beside a model's files."""
    entries = sorted(folder.glob("*"))
    return [e for e in entries if e.is_dir() or not any(fnmatch(e.name, pattern) for pattern in _MODEL_FILES)]


def holds_weights(folder: Path) -> bool:
    return (folder / "model.safetensors").is_file()


def check_destination(out: Path, inputs: Iterable[Path], overwrite: bool) -> None:
    """Refuse a destination at which writing would destroy something."""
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


def write_checkpoint(checkpoint: Checkpoint, out: Path) -> None:
    """Replace the folder `out`, whole or not at all."""
    with staged(out) as folder:
        folder.mkdir()
        # Safetensors refuses tensors that share memory, as tied ones and those of one mapped file may.
        tensors = {
            name: checkpoint.read(name).to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name in checkpoint.tensors
        }
        try:
            save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
        except SafetensorError as error:
            raise RunError(f"{out} could not be written ({error}). Free some disk space, and try again.") from None
        (folder / "model.safetensors").chmod(folder.stat().st_mode & 0o666)  # It is created for its owner only.
        if checkpoint.folder:
            write_json(folder / "config.json", checkpoint.config)
            for name in _COMPANIONS:
                if (checkpoint.folder / name).is_file():
                    shutil.copyfile(checkpoint.folder / name, folder / name)
