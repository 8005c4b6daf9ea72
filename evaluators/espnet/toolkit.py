"""Importing and calling ESPnet, without its downloads and its chatter."""

import importlib
import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any
from unittest.mock import patch

from evomerge.checkpoints.formats.espnet_config import EspnetConfig
from evomerge.errors import InputError

_FETCHING_PARTS = {
    "frontend": ("s3prl", "espnet_ssl", "fused", "whisper", "huggingface"),
    "encoder": ("wav2vec2", "hubert", "hubert_pretrain", "avhubert", "whisper", "beats"),
    "postencoder": ("hugging_face_transformers",),
    "decoder": ("whisper", "hugging_face_transformers"),
    "token_type": ("whisper_en", "whisper_multilingual", "hugging_face", "qwen2audio"),
    "lm": ("transformer_opt",),
}
"""Building one of these downloads or unpickles another model."""

_BY_COMMAND = "Decode it with your own program (`evaluator: {command: [...]}`)."


def espnet_module(name: str) -> Any:
    """Of the package `espnet2`."""
    try:
        importlib.import_module("espnet2")
        # ESPnet imports g2p_en, which at once fetches two corpora that only phoneme models use.
        with quietly(), patch("nltk.download"):
            return importlib.import_module(f"espnet2.{name}")
    except ImportError as error:
        raise InputError(
            f"decoding an ESPnet model needs ESPnet ({error}). It needs its own version of torch, so make a new "
            "environment, and there run `pip install '.[espnet]'` in evomerge's folder."
        ) from None


@contextmanager
def quietly() -> Iterator[None]:
    """ESPnet prints notices, which would spoil `--json`, and logs in a way that gives the root logger a handler."""
    root, handler = logging.getLogger(), logging.NullHandler()
    root.addHandler(handler)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
            yield
    finally:
        root.removeHandler(handler)


def check_buildable(config: EspnetConfig) -> None:
    for part, choices in _FETCHING_PARTS.items():
        if config.get(part) in choices:
            raise InputError(
                f"{config.path}: its {part}, {config.get(part)}, makes ESPnet fetch another model. {_BY_COMMAND}"
            )
    if config.get("input_size"):
        raise InputError(f"{config.path}: this model takes stored features, not audio (input_size). {_BY_COMMAND}")
    if config.get("use_adapter"):
        raise InputError(f"{config.path}: this model has adapters (use_adapter). {_BY_COMMAND}")
    if config.get("model") in ("maskctc", "pit_espnet"):
        raise InputError(f"{config.path}: a {config.get('model')} model has an inference of its own. {_BY_COMMAND}")
