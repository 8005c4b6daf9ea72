"""A model's `config.json` and other small files, as Transformers may be given them."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.errors import InputError
from evomerge.files import write_json

_PROVENANCE = ("_name_or_path", "transformers_version", "dtype", "torch_dtype")
"""Keys that have no say in a transcript."""

_KERNEL = re.compile("_?(attn|experts)_implementation(_internal)?")
"""These may name a repository on the Hub, whose code Transformers would fetch and run."""


def architecture_of(reference: Checkpoint) -> dict[str, Any]:
    return {key: value for key, value in reference.config.items() if not (key in _PROVENANCE or _KERNEL.fullmatch(key))}


@contextmanager
def gathered(model: Checkpoint) -> Iterator[Path]:
    """One folder with its tokenizer and feature extractor, which may lie in several folders, or in none yet."""
    with tempfile.TemporaryDirectory(prefix="evomerge") as scratch:
        write_json(Path(scratch, "config.json"), architecture_of(model))
        for name, content in model.companions().items():
            if isinstance(content, bytes):
                Path(scratch, name).write_bytes(content)
            else:
                Path(scratch, name).symlink_to(content.absolute())
        yield Path(scratch)


@contextmanager
def trying_config(reference: Checkpoint) -> Iterator[None]:
    """For building its model once without any memory, so that a bad config is refused before a worker meets it."""
    try:
        with torch.device("meta"):
            yield
    except Exception as error:  # A config can make the constructors raise nearly anything.
        raise InputError(
            f"{reference.label}: Transformers cannot build the model that its config.json describes "
            f"({type(error).__name__}: {' '.join(str(error).split()):.300}). Restore the file."
        ) from None
