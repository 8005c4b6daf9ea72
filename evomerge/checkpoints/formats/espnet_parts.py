"""An ESPnet state dict as wmerge's six files, and back. Names, values and dtypes are kept as they are stored."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError
from torch import Tensor

from evomerge.checkpoints.checkpoint import Checkpoint, TensorInfo
from evomerge.checkpoints.destination import Destination
from evomerge.checkpoints.families.generic import BATCH_NORM_STATISTICS
from evomerge.checkpoints.folders import WEIGHT_NAMES, find_tensors
from evomerge.checkpoints.formats.espnet_config import config_beside
from evomerge.checkpoints.formats.weight_files import TOKENS_KEY, WeightFile
from evomerge.checkpoints.sources import Source
from evomerge.checkpoints.writer import write_scratch
from evomerge.errors import InputError
from evomerge.files import hash_values
from evomerge.ledger import Ledger

PARTS = ("rest", "small_tensors", "bn_stats", "ctc", "encoder", "decoder")
"""In the order of a rebuilt state dict."""

_HEADER_KEY = "evomerge.espnet_split"
_SPLIT_AGAIN = "Split the checkpoint again with `evomerge espnet split`."


class _Header(BaseModel):
    """What every file of a split says of the whole, so that a missing or stray one shows."""

    format: Literal[1]
    checkpoint: str
    min_size: int
    parts: list[str]


class StateDict(Checkpoint):
    """Tensors of weight files, under their own names. It has no ties, since ESPnet loads both names of one."""

    def __init__(self, label: str, homes: Mapping[str, WeightFile]) -> None:
        self.label = label
        self.homes = homes

    @classmethod
    def of(cls, file: WeightFile) -> "StateDict":
        return cls(str(file.path), dict.fromkeys(file.tensors, file))

    @cached_property
    def tensors(self) -> Mapping[str, TensorInfo]:
        return {name: home.info(name) for name, home in self.homes.items()}

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(dict.fromkeys(home.path for home in self.homes.values()))

    def read(self, name: str) -> Tensor:
        return self.homes[name].tensors[name]

    def identity(self, name: str) -> str:
        return hash_values(self.homes[name].digest, name)


def part_of(name: str, size: int, min_size: int) -> str:
    if any(word in name for word in BATCH_NORM_STATISTICS):
        return "bn_stats"
    if size < min_size:
        return "small_tensors"
    return next((part for part in ("encoder", "decoder", "ctc") if name.startswith(part)), "rest")


def split(file: WeightFile, out: Path, min_size: int, overwrite: bool) -> dict[str, Path]:
    _check_split_destination(out, file.path, overwrite)
    groups: dict[str, dict[str, WeightFile]] = {}
    for name, tensor in file.tensors.items():
        groups.setdefault(part_of(name, tensor.numel(), min_size), {})[name] = file
    if "encoder" not in groups:
        raise InputError(
            f"{file.path} has no tensor of {min_size} entries or more whose name starts with `encoder`. Name an ESPnet "
            "checkpoint, or lower --min-size. To merge parts of another kind of model, use a recipe's `modules`."
        )
    header = _Header(format=1, checkpoint=file.digest, min_size=min_size, parts=[p for p in PARTS if p in groups])
    config = config_beside(file.path)
    with Ledger(out).replacing(out) as folder:
        for part in header.parts:
            tensors, path = StateDict(str(file.path), groups[part]), _path(folder, part)
            metadata = {_HEADER_KEY: header.model_dump_json()}
            if config and part in ("decoder", "ctc"):
                metadata[TOKENS_KEY] = "\n".join(config.tokens)
            write_scratch(tensors, Destination(path), metadata=metadata)
    return {part: _path(out, part) for part in header.parts}


def _path(folder: Path, part: str) -> Path:
    return folder / f"{part}.safetensors"


def _check_split_destination(out: Path, checkpoint: Path, overwrite: bool) -> None:
    """The folder is replaced whole, so that no file of an earlier split stays."""
    if not out.exists():
        return
    if not out.is_dir():
        raise InputError(f"{out} is a file. Name a folder to write the parts in.")
    if any(place.resolve().is_relative_to(out.resolve()) for place in (checkpoint, checkpoint.parent)):
        raise InputError(f"{out} holds the checkpoint that is being split. Choose another folder.")
    entries, parts = sorted(out.iterdir()), [_path(out, part) for part in PARTS]
    if foreign := [entry for entry in entries if entry not in parts or entry.is_dir()]:
        raise InputError(f"{out} holds other things than a split, such as {foreign[0].name}. Choose a new folder.")
    if entries and not overwrite:
        raise InputError(f"{out} already holds a split. Choose a new folder, or replace it with --overwrite.")


def read_split(folder: Path, flag: str) -> dict[str, StateDict]:
    """Its parts, once they are known to be those of one checkpoint. A split by wmerge has no headers to tell by."""
    files = {part: WeightFile(_path(folder, part)) for part in PARTS if _path(folder, part).exists()}
    if "encoder" not in files:
        found = "it has no encoder.safetensors" if folder.is_dir() else "there is no such folder"
        raise InputError(f"{flag} {folder}: {found}. Name a folder that `evomerge espnet split` wrote.")
    parts = {part: StateDict.of(file) for part, file in files.items()}
    header, owners = _read_header(files["encoder"]), dict[str, str]()
    for part, file in files.items():
        if _read_header(file) != header:
            raise InputError(
                f"{file.path} is from another split than the encoder.safetensors beside it. {_SPLIT_AGAIN}"
            )
        for name in file.tensors:
            if (owner := owners.setdefault(name, part)) != part:
                raise InputError(
                    f"{_path(folder, owner)} and {file.path} both hold {name}, so one is left over from an earlier "
                    f"split. {_SPLIT_AGAIN}"
                )
    for part in header.parts if header else ():
        if part not in parts:
            raise InputError(f"{_path(folder, part)} is missing. {_SPLIT_AGAIN}")
    return parts


def _read_header(file: WeightFile) -> _Header | None:
    text = file.metadata.get(_HEADER_KEY)
    try:
        return None if text is None else _Header.model_validate_json(text)
    except ValidationError:
        raise InputError(f"{file.path} is damaged, or from a newer evomerge. {_SPLIT_AGAIN}") from None


def read_merged(path: Path, flag: str) -> StateDict:
    """The output of a merge: a folder, sharded or not, or one file."""
    if not (path.is_file() or any((path / name).is_file() for name in WEIGHT_NAMES)):
        found = "it has no model.safetensors" if path.is_dir() else "there is no such folder"
        raise InputError(f"{flag} {path}: {found}. Name a folder that `evomerge merge` wrote.")
    return StateDict(str(path), find_tensors(Source(str(path), path)))


def rebuild(source: Mapping[str, StateDict], replacements: Mapping[str, StateDict]) -> StateDict:
    for part, new in replacements.items():
        if part not in source:
            folder = source["encoder"].files[0].parent
            raise InputError(f"--source {folder} has no {part} to replace. Leave out --{part} and --{part}-from.")
        _check_fit(new, source[part], part)
    parts = {**source, **replacements}
    return StateDict("the rebuilt model", {name: home for p in parts.values() for name, home in p.homes.items()})


def _check_fit(new: StateDict, old: StateDict, part: str) -> None:
    remedy = f"Use the {part} of models with the source's architecture and vocabulary, split with the same --min-size."
    for holder, other in ((old, new), (new, old)):
        if lacking := sorted(holder.homes.keys() - other.homes.keys()):
            others = f" and {len(lacking) - 1} more" if len(lacking) > 1 else ""
            raise InputError(f"{holder.label} has {lacking[0]}{others}, but {other.label} does not. {remedy}")
    if len({home.tokens for one in (new, old) for home in set(one.homes.values())} - {()}) > 1:
        raise InputError(f"{new.label} has another token list than {old.label}. {remedy}")
    for name in old.homes:
        if (shape := new.info(name).shape) != (expected := old.info(name).shape):
            raise InputError(f"{name} is {shape} in {new.label}, but {expected} in {old.label}. {remedy}")
