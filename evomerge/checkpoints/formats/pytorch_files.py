"""The files of `torch.save`.

`torch.load` cannot read them all. With `weights_only` it refuses what trainers save beside the weights, and without, it
runs a file's code. It maps neither the form from before PyTorch 1.6 nor a member of an archive, so each worker would
hold its own copy of those. Here the pickle is read inertly, and its tensors become views of the mapped file.
"""

import io
import struct
import zipfile
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import IO, Any

import torch
from torch.serialization import MAGIC_NUMBER, StorageType

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.formats.inert_pickle import Inert, Reference, load_inert
from evomerge.checkpoints.formats.streaming import stream
from evomerge.errors import InputError
from evomerge.tensors.mapping import map_pages

_REPEATED_BYTES = 2**26
"""The most of a tensor that repeats its stored values, as an expanded buffer does."""

_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model", "module")
_RESAVE = "Save the model's `state_dict()` with torch.save."
_Storages = Callable[[str], torch.UntypedStorage]


def map_file(path: Path, start: int = 0, size: int | None = None) -> torch.UntypedStorage:
    """The whole of it, or `size` bytes from `start`."""
    mapped: Any = torch.frombuffer(map_pages(path), dtype=torch.uint8).untyped_storage()
    return mapped if size is None else _part(mapped, start, size)


def read_pytorch(
    file: IO[bytes], mapped: torch.UntypedStorage, path: Path
) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """The state dict, in its own order, and beside it OpenAI's `dims` and Lightning's `global_step` and `callbacks`.

    `mapped` has the same bytes as `file`, which may be a member of an archive. `path` is what messages call it.
    """
    file.seek(0)
    open_form = _open_zip if _bytes(_part(mapped, 0, 2)) == b"PK" else _open_legacy
    content, storages = open_form(file, mapped, path)
    tensors = {}
    for name, value in _state_dict(content, path).items():
        if (tensor := _tensor(value, storages)) is None:
            kind = value.origin if isinstance(value, Inert) else type(value).__name__
            raise InputError(f"{path}: {name} is not a plain tensor ({kind}). Save dense weights, not quantised.")
        if tensor.nbytes > max(tensor.untyped_storage().nbytes(), _REPEATED_BYTES):
            raise InputError(f"{path}: {name} has far more entries than the file holds for it. {_RESAVE}")
        tensors[name] = tensor
    dims = content.get("dims")
    beside = {key: _with_numbers(content.get(key), storages) for key in ("global_step", "callbacks")}
    return tensors, beside | {"dims": dims.state if isinstance(dims, Inert) and not dims else dims}


def write_pytorch(
    checkpoint: Checkpoint, names: Mapping[str, str], path: Path, wrap: Callable[[object], object] = lambda state: state
) -> None:
    """`names` gives the tensors to write, each with its name in the file. Tied ones share their storage.

    `torch.save` needs every tensor at once, so it gets views of a scratch file.
    """
    scratch = path.with_name(f"{path.name}.tensors")
    owners = {name: checkpoint.ties.get(name, name) for name in names}
    offsets, end = {}, 0
    for name in dict.fromkeys(owners.values()):
        offsets[name] = end
        end += checkpoint.info(name).nbytes // 64 * 64 + 64
    with scratch.open("wb") as file:
        file.truncate(end)
    stream(checkpoint, {name: (scratch, offset) for name, offset in offsets.items()})
    mapped, tensors = map_file(scratch), {}
    for name, offset in offsets.items():
        info = checkpoint.info(name)
        tensors[name] = torch.empty(0, dtype=info.dtype).set_(_part(mapped, offset, info.nbytes)).view(info.shape)
    try:
        with path.open("wb") as file:
            torch.save(wrap({names[name]: tensors[owner] for name, owner in owners.items()}), file)
    except RuntimeError as error:  # What its zip writer makes of a failed write.
        raise (error.__context__ if isinstance(error.__context__, OSError) else OSError(error)) from None
    scratch.unlink()


def _part(mapped: torch.UntypedStorage, start: int, size: int) -> Any:
    if start + size > mapped.nbytes():
        raise EOFError("it is cut short")
    return mapped[start : start + size]


def _open_zip(file: IO[bytes], mapped: torch.UntypedStorage, path: Path) -> tuple[Any, _Storages]:
    archive = zipfile.ZipFile(file)
    entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
    if "constants.pkl" in entries or "data.pkl" not in entries:
        kind = "a TorchScript program" if "constants.pkl" in entries else "a zip archive that torch.save did not make"
        raise InputError(f"{path}: this is {kind}. {_RESAVE}")

    @cache
    def record(name: str) -> torch.UntypedStorage:
        entry = entries[name]
        if entry.compress_type != zipfile.ZIP_STORED:
            return torch.UntypedStorage.from_buffer(archive.read(entry), dtype=torch.uint8)
        # The data follows a header of 30 bytes, which ends with the lengths of two more fields.
        lengths = struct.unpack("<HH", _bytes(_part(mapped, entry.header_offset + 26, 4)))
        return _part(mapped, entry.header_offset + 30 + sum(lengths), entry.file_size)

    if "byteorder" in entries and _bytes(record("byteorder")) != b"little":
        raise InputError(f"{path}: it was saved on a big-endian machine. Load it and save it again on this one.")
    return load_inert(io.BytesIO(_bytes(record("data.pkl"))))[0], lambda key: record(f"data/{key}")


def _open_legacy(file: IO[bytes], mapped: torch.UntypedStorage, path: Path) -> tuple[Any, _Storages]:
    """Five pickles, the last of which lists the storages that follow, each after its length in elements."""
    storages = {}
    if load_inert(file)[0] != MAGIC_NUMBER:
        raise InputError(f"{path}: this is a pickle that torch.save did not make. {_RESAVE}")
    _, _, (content, references), (keys, _) = (load_inert(file) for _ in range(4))
    start = file.tell()
    found = {reference.arguments[2]: reference for reference in references}
    for key in keys:
        size = found[key].arguments[4] * _dtype(found[key]).itemsize
        storages[key] = _part(mapped, start + 8, size)
        start += 8 + size
    return content, storages.__getitem__


def _bytes(storage: torch.UntypedStorage) -> bytes:
    return torch.empty(0, dtype=torch.uint8).set_(storage).numpy().tobytes()


def _dtype(storage: Reference) -> torch.dtype:
    kind = storage.arguments[1].origin.rpartition(".")[2]
    return torch.uint8 if kind == "UntypedStorage" else StorageType(kind).dtype


def _is_tensor(value: object) -> bool:
    return isinstance(value, Inert) and value.origin.startswith("torch.") and "._rebuild_" in value.origin


def _holds_tensors(value: object, depth: int = 1) -> bool:
    """Whether it is a dictionary with a named tensor, at most `depth` dictionaries down."""
    return isinstance(value, dict) and any(
        isinstance(key, str) and (_is_tensor(inner) or (depth > 1 and _holds_tensors(inner, depth - 1)))
        for key, inner in value.items()
    )


def _state_dict(content: object, path: Path) -> dict[str, Any]:
    if isinstance(content, dict):
        for key in _WRAPPER_KEYS:
            if _holds_tensors(content.get(key), depth=2):
                return _state_dict(content[key], path)
        if any(_is_module(content.get(key)) for key in _WRAPPER_KEYS):
            raise InputError(f"{path}: it holds a pickled model, but no state dict. {_RESAVE}")
        nested = [key for key, value in content.items() if _holds_tensors(value)]
        if _holds_tensors(content) and (not nested or any("." in key for key in content)):
            # What a trainer adds among the weights, such as `epoch`, has no module's name before it.
            return {name: value for name, value in content.items() if _is_tensor(value) or "." in name}
        if len(nested) == 1:
            return _state_dict(content[nested[0]], path)
        if nested:
            raise InputError(f"{path}: it holds several state dicts ({', '.join(map(str, nested))}). Save one alone.")
    raise InputError(f"{path}: it holds no state dict. {_RESAVE}")


def _with_numbers(value: object, storages: _Storages, depth: int = 3) -> object:
    """Tensors of one entry become floats, down to so many dictionaries."""
    if _is_tensor(value):
        tensor = _tensor(value, storages)
        return float(tensor) if tensor is not None and tensor.numel() == 1 else None
    if isinstance(value, dict):
        return {key: _with_numbers(one, storages, depth - 1) for key, one in value.items()} if depth else None
    return value


def _is_module(value: object) -> bool:
    """A whole pickled model, whose state dict only its own code could make."""
    return isinstance(value, Inert) and isinstance(value.state, dict) and "_modules" in value.state


def _tensor(value: object, storages: _Storages) -> torch.Tensor | None:
    """Follows the calls by which PyTorch would rebuild a dense tensor. None for anything else."""
    if not (isinstance(value, Inert) and _is_tensor(value)):
        return None
    match value.origin.rpartition("._rebuild_")[2], value.arguments:
        case "parameter" | "parameter_with_state", (data, *_):
            return _tensor(data, storages)
        case "from_type_v2", (function, _, arguments, _):
            return _tensor(function(*arguments), storages)
        case "tensor" | "tensor_v2", (storage, offset, shape, stride, *rest):
            dtype, flags = _dtype(storage), rest[2:]
        case "tensor_v3", (storage, offset, shape, stride, _, _, named, *flags):
            dtype = vars(torch)[named.origin.removeprefix("torch.")]
        case _:
            return None
    # The flags mark a view that is negated or conjugated, and a sixth part of an id a view of another storage.
    if any(flags) or any(storage.arguments[5:]):
        return None
    return torch.empty(0, dtype=dtype).set_(storages(storage.arguments[2]), offset, shape, stride)
