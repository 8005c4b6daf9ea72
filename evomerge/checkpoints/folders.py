"""Which files of a folder hold its weights."""

import re
from pathlib import Path

from evomerge.checkpoints.formats.weight_files import WeightFile
from evomerge.checkpoints.hub import not_cached, outage
from evomerge.checkpoints.sources import Source
from evomerge.errors import InputError
from evomerge.files import read_json

WEIGHT_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
"""In the order in which Transformers looks for them."""

_NUMBERED = re.compile(r"(.*)-\d+-of-(\d+)\.safetensors")
_AGAIN = "Copy or download the model again."


def find_tensors(source: Source) -> dict[str, WeightFile]:
    """The file that holds each tensor."""
    paths = _entry_points(source)
    if paths[0].suffix == ".json":
        return _indexed(source, paths[0])
    return _joined(source, [WeightFile(path) for path in paths])


def _entry_points(source: Source) -> list[Path]:
    """An index, or files of tensors."""
    if source.path.is_file():
        return [source.path]
    usual = next(filter(None, map(source.fetch, WEIGHT_NAMES)), None)
    if usual and (source.path / "config.json").is_file():
        return [usual]
    if indexes := source.matching("*.safetensors.index.json"):
        return indexes[:1]
    if loose := source.matching("*.safetensors"):
        _check_none_is_missing(source, loose)
        return loose
    # Of the many files in an ESPnet experiment's folder, this is the one that its recipe decodes.
    averages = source.matching("valid.acc.ave.pth") or source.matching("valid.*.ave.pth")
    bare = [path for pattern in ("*.gguf", "*.pt", "*.pth") for path in source.matching(pattern)]
    others = [usual] if usual else averages or bare or source.matching("*.nemo", fetch=True)
    others = others or source.matching("pytorch_model_fsdp.bin") or source.matching("*.ckpt")
    if len(others) > 1:
        raise InputError(f"{source.label} holds several weight files. Name one, such as {others[0]}.")
    if not others and source.repository and (cause := outage()):
        raise not_cached(source.label, cause)
    if not others:
        raise InputError(
            f"{source.label}: no weights here. Name a model folder, or a .safetensors, .pt, .ckpt, .nemo or .gguf file."
        )
    return others


def _check_none_is_missing(source: Source, paths: list[Path]) -> None:
    """Without an index, only the names tell."""
    series = [match.groups() for path in paths if (match := _NUMBERED.fullmatch(path.name))]
    for stem, total in dict.fromkeys(series):
        if (found := series.count((stem, total))) < int(total):
            raise InputError(f"{source.label}: only {found} of the {int(total)} shards of {stem} are here. {_AGAIN}")


def _indexed(source: Source, index: Path) -> dict[str, WeightFile]:
    names = read_json(index).get("weight_map")
    if not (names and isinstance(names, dict) and all(map(_is_file_name, names.values()))):
        raise InputError(f"{index}: `weight_map` must name files in the same folder. Save the model again.")
    shards = {name: WeightFile(source.fetch(name) or index.parent / name) for name in sorted(set(names.values()))}
    for name, shard in names.items():
        if name not in shards[shard].tensors:
            raise InputError(f"{index}: {shard} does not hold {name}. {_AGAIN}")
    return _joined(source, list(shards.values()))


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and name not in ("", "..") and Path(name).name == name


def _joined(source: Source, files: list[WeightFile]) -> dict[str, WeightFile]:
    homes: dict[str, WeightFile] = {}
    metadata_files: dict[str, WeightFile] = {}
    remedy = "They are not shards of one model: name one file, or keep each model in a folder of its own."
    for file in files:
        for name in file.tensors:
            if (other := homes.setdefault(name, file)) is not file:
                raise InputError(f"{source.label}: {other.path.name} and {file.path.name} both hold {name}. {remedy}")
        for key, value in file.metadata.items():
            if (other := metadata_files.setdefault(key, file)).metadata[key] != value:
                raise InputError(
                    f"{source.label}: {other.path.name} and {file.path.name} differ in their metadata '{key}'. {remedy}"
                )
    return homes
