"""Writing safetensors, in one file or in shards. The library's own writer needs every tensor at once."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.formats.streaming import raw_bytes, stream
from evomerge.errors import InputError
from evomerge.files import write_json

_ENTRY_BYTES = 320
"""In a header, for a tensor with a long name."""

_DTYPES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.uint16: "U16",
    torch.uint32: "U32",
    torch.uint64: "U64",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.complex64: "C64",
}


def write_safetensors(
    checkpoint: Checkpoint, names: Mapping[str, str], path: Path, metadata: Mapping[str, str]
) -> None:
    """`names` gives the tensors to write, each with its name in the file."""
    stream(checkpoint, _start(checkpoint, names, path, metadata))


def write_shards(
    checkpoint: Checkpoint, names: Mapping[str, str], folder: Path, metadata: Mapping[str, str], max_bytes: float
) -> None:
    """`model.safetensors`, or if that would be too large, Transformers' numbered shards and their index."""
    shards = _split(checkpoint, sorted(names, key=names.__getitem__), max_bytes)
    places: dict[str, tuple[Path, int]] = {}
    for number, shard in enumerate(shards, 1):
        stem = f"model-{number:05}-of-{len(shards):05}" if len(shards) > 1 else "model"
        places |= _start(checkpoint, {name: names[name] for name in shard}, folder / f"{stem}.safetensors", metadata)
    if len(shards) > 1:
        index = {
            "metadata": {"total_size": sum(checkpoint.info(name).nbytes for name in names)},
            "weight_map": {names[name]: path.name for name, (path, _) in places.items()},
        }
        write_json(folder / "model.safetensors.index.json", index)
    stream(checkpoint, places)


def write_as_they_come(
    tensors: Iterable[tuple[str, torch.Tensor]], most: int, path: Path, metadata: Mapping[str, str]
) -> None:
    """For tensors whose names are not known beforehand. Room is left for a header that lists at `most` so many."""
    header: dict[str, object] = {"__metadata__": dict(metadata)}
    room = (len(json.dumps(header)) + most * _ENTRY_BYTES) // 64 * 64 + 56
    with path.open("wb") as file:
        file.seek(8 + room)
        end = 0
        for name, tensor in tensors:
            start, end = end, end + file.write(raw_bytes(tensor.cpu().contiguous()))
            header[name] = {"dtype": _DTYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": (start, end)}
        text = json.dumps(header, separators=(",", ":")).encode()
        assert len(text) <= room
        file.seek(0)
        file.write(room.to_bytes(8, "little") + text.ljust(room))


def _split(checkpoint: Checkpoint, names: Sequence[str], max_bytes: float) -> list[list[str]]:
    shards: list[list[str]] = [[]]
    filled = 0
    for name in names:
        size = checkpoint.info(name).nbytes
        if shards[-1] and filled + size > max_bytes:
            shards.append([])
            filled = 0
        shards[-1].append(name)
        filled += size
    return shards


def _start(
    checkpoint: Checkpoint, names: Mapping[str, str], path: Path, metadata: Mapping[str, str]
) -> dict[str, tuple[Path, int]]:
    """Write a file's header, and say where each tensor goes."""
    header: dict[str, object] = {"__metadata__": dict(sorted({"format": "pt", **metadata}.items()))}
    offsets, end = {}, 0
    # The format allows no gaps, so only this order leaves every tensor aligned for mapping.
    for name in sorted(names, key=lambda name: (-checkpoint.info(name).dtype.itemsize, names[name])):
        info = checkpoint.info(name)
        if info.dtype not in _DTYPES:
            raise InputError(f"{name} is {info.dtype}, which safetensors cannot hold. Use --format pytorch.")
        offsets[name], end = end, end + info.nbytes
        header[names[name]] = {"dtype": _DTYPES[info.dtype], "shape": info.shape, "data_offsets": (offsets[name], end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    return {name: (path, 8 + len(text) + offsets[name]) for name in names}
