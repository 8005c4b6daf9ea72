"""Finding an adapter's files, and the base that they name."""

import os
from pathlib import Path

from evomerge.checkpoints.deltas.adapter_keys import is_factor
from evomerge.checkpoints.folders import WEIGHT_NAMES
from evomerge.checkpoints.formats.weight_files import WeightFile
from evomerge.checkpoints.sources import Source
from evomerge.errors import InputError
from evomerge.files import read_json

CONFIG_NAME = "adapter_config.json"


_WEIGHT_NAMES = ("adapter_model.safetensors", "adapter_model.bin")


def is_adapter(source: Source) -> bool:
    """An adapter's folder or weights, or a trainer's file with factors in it that lies beside an adapter's config."""
    path = source.path
    if not path.is_file():
        return (path / CONFIG_NAME).is_file()
    if path.name in _WEIGHT_NAMES:
        return True
    may_be = path.suffix != ".json" and path.with_name(CONFIG_NAME).is_file()
    return may_be and any(map(is_factor, WeightFile(path).tensors))


def declared_base(source: Source) -> str | None:
    """The model that the adapter says it was trained on, as `NAME@REVISION` if it pins a hub revision."""
    options = read_json(config_path(source))
    name, revision = options.get("base_model_name_or_path"), options.get("revision")
    if not (name and isinstance(name, str)):
        return None
    return f"{name}@{revision}" if revision and not os.path.exists(name) else name


def adapter_files(source: Source) -> tuple[Path, Path]:
    """Its configuration and its weights."""
    names = (*_WEIGHT_NAMES, *(name for name in WEIGHT_NAMES if not name.endswith(".json")))
    path = source.path if source.path.is_file() else next(filter(None, map(source.fetch, names)), None)
    if path is None:
        raise InputError(f"{source.label}: no {' or '.join(_WEIGHT_NAMES)}. Copy or download the adapter again.")
    return config_path(source), path


def config_path(source: Source) -> Path:
    path = (source.path.parent if source.path.is_file() else source.path) / CONFIG_NAME
    if not path.is_file():
        raise InputError(f"{source.label}: its {CONFIG_NAME} is missing. Copy the adapter's whole folder.")
    return path
