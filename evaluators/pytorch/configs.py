"""A model's `config.json` and other small files, as Transformers may be given them."""

import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.family import Companions
from evomerge.errors import InputError
from evomerge.files import write_json

_PROVENANCE = ("_name_or_path", "transformers_version", "dtype", "torch_dtype")
"""Keys that have no say in a transcript."""

_KERNEL = re.compile("_?(attn|experts)_implementation(_internal)?")
"""These may name a repository on the Hub, whose code Transformers would fetch and run."""


def architecture_of(reference: Checkpoint) -> dict[str, Any]:
    return _without_kernels({key: value for key, value in reference.config.items() if key not in _PROVENANCE})


def _without_kernels(config: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if not _KERNEL.fullmatch(key)}
    return {key: _without_kernels(value) if isinstance(value, dict) else value for key, value in kept.items()}


@contextmanager
def quietly() -> Iterator[None]:
    """Transformers logs warnings about arguments that it passes on itself."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


@contextmanager
def gathered(architecture: Mapping[str, Any], files: Companions) -> Iterator[Path]:
    """One folder with a model's tokenizer and feature extractor, which may lie in several folders, or in none yet."""
    with tempfile.TemporaryDirectory(prefix="evomerge") as scratch:
        write_json(Path(scratch, "config.json"), architecture)
        for name, content in files.items():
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
