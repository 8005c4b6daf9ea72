"""GGUF files. A tensor is dequantised when it is read, and quantised again as the reference has it."""

import logging
import struct
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gguf import (
    GGML_QUANT_SIZES,
    GGUFEndian,
    GGUFReader,
    GGUFValueType,
    LlamaFileType,
    ReaderField,
    dequantize,
    quantize,
)
from gguf import GGMLQuantizationType as Type

from evomerge.checkpoints.checkpoint import Checkpoint, TensorInfo
from evomerge.checkpoints.formats.streaming import raw_bytes, read_as_stated
from evomerge.errors import InputError
from evomerge.limits import GGUF_LIST_ENTRIES

_log = logging.getLogger("evomerge")

_PLAIN = {
    Type.F16: torch.float16,
    Type.BF16: torch.bfloat16,
    Type.F32: torch.float32,
    Type.F64: torch.float64,
    Type.I8: torch.int8,
    Type.I16: torch.int16,
    Type.I32: torch.int32,
    Type.I64: torch.int64,
}
_FILE_TYPES = {
    Type.F16: LlamaFileType.MOSTLY_F16,
    Type.BF16: LlamaFileType.MOSTLY_BF16,
    Type.F32: LlamaFileType.ALL_F32,
}


class _Reader(GGUFReader):
    """A reader that bounds the header's lists. The package's own would follow one past the end of the file."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type == GGUFValueType.ARRAY:
            entries = int(self._get(orig_offs + 4, np.uint64)[0])
            if entries > min(GGUF_LIST_ENTRIES, len(self.data) - orig_offs):
                raise ValueError(f"its header has a list of {entries:,} entries")
        return super()._get_field_parts(orig_offs, raw_type)


class GgufTensors(Mapping[str, torch.Tensor]):
    """The tensors of a GGUF file, each dequantised when it is looked up."""

    def __init__(self, path: Path) -> None:
        self.reader = _Reader(path, "c")  # Copy on write, since torch takes no read-only arrays.
        if self.reader.endianess != GGUFEndian.LITTLE:
            raise InputError(f"{path}: this GGUF file is big-endian. Convert it with gguf-convert-endian.")
        if (parts := self.reader.get_field("split.count")) and parts.contents() > 1:
            raise InputError(f"{path}: this is one part of a split model. Join them with `llama-gguf-split --merge`.")
        self.stored = {tensor.name: tensor for tensor in self.reader.tensors}
        for kind in {tensor.tensor_type for tensor in self.reader.tensors} - _PLAIN.keys():
            try:
                dequantize(np.zeros(GGML_QUANT_SIZES[kind][1], np.uint8), kind)
            except NotImplementedError:
                raise InputError(f"{path}: the gguf package cannot read {kind.name}. Use another type.") from None
        self.infos = {
            name: TensorInfo(tuple(tensor.shape.tolist()[::-1]), _PLAIN.get(tensor.tensor_type, torch.float32))
            for name, tensor in self.stored.items()
        }

    @property
    def tokens(self) -> tuple[str, ...]:
        field = self.reader.get_field("tokenizer.ggml.tokens")
        return tuple(field.parts[at].tobytes().decode(errors="backslashreplace") for at in field.data) if field else ()

    def __getitem__(self, name: str) -> torch.Tensor:
        stored, info = self.stored[name], self.infos[name]
        values = stored.data if stored.tensor_type in _PLAIN else dequantize(stored.data, stored.tensor_type)
        return torch.from_numpy(values).view(info.dtype).reshape(info.shape)

    def __contains__(self, name: object) -> bool:
        return name in self.stored

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)


def write_gguf(checkpoint: Checkpoint, names: Mapping[str, str], path: Path) -> None:
    """The reference's header is kept byte for byte, but for each tensor's type and offset, and the file's type."""
    template = checkpoint.stored_as.path
    assert template
    reference, ours = GgufTensors(template), {stored: name for name, stored in names.items()}
    for name in sorted(ours.keys() | reference.keys()):
        if (
            name not in ours
            or name not in reference
            or checkpoint.info(ours[name]).shape != reference.infos[name].shape
        ):
            raise InputError(
                f"the metadata of {template} would not describe the result, which differs from it in {name}. "
                "Use --format safetensors."
            )
    reader, widened = reference.reader, Counter[tuple[Type, Type]]()
    header = bytearray(reader.data[: reader.data_offset])
    with path.open("wb") as file:
        file.seek(len(header))
        for name, stored in reference.stored.items():
            kind, content = _encode(read_as_stated(checkpoint, ours[name]), name, reference)
            _replace_end(header, stored.field, struct.pack("<IQ", kind, file.tell() - len(header)))
            file.write(content)
            file.write(bytes(-file.tell() % int(reader.alignment)))
            del content
            if kind != stored.tensor_type:
                widened[stored.tensor_type, kind] += 1
        if widened and (field := reader.get_field("general.file_type")):
            file_type = _FILE_TYPES[widened.most_common(1)[0][0][1]]
            _replace_end(header, field, file_type.to_bytes(field.parts[-1].nbytes, "little"))
        file.seek(0)
        file.write(header)
    for (old, new), count in widened.items():
        _log.warning(
            f"The gguf package cannot write {old.name}, so {count} such tensor(s) are stored as {new.name}. "
            "llama-quantize can quantise the file again."
        )


def _encode(tensor: torch.Tensor, name: str, reference: GgufTensors) -> tuple[Type, memoryview]:
    stored = reference.stored[name]
    kind = stored.tensor_type
    overflow = InputError(f"the merged {name} overflows {kind.name}. Use smaller weights, or a wider reference.")
    if kind in _PLAIN:
        narrowed = tensor.to(_PLAIN[kind])
        if narrowed is not tensor and narrowed.isinf().any():
            raise overflow
        return kind, raw_bytes(narrowed)
    # Quantising again would move a tensor that the merge has left alone, or widen it for nothing.
    if torch.equal(tensor, reference[name].to(tensor.dtype)):
        return kind, stored.data.data
    try:
        with np.errstate(over="raise"):
            return kind, quantize(tensor.float().numpy(), kind).data
    except FloatingPointError:
        raise overflow from None
    except NotImplementedError:
        kind = next((plain for plain in _FILE_TYPES if _PLAIN[plain] == tensor.dtype), Type.F32)
        return kind, raw_bytes(tensor.to(_PLAIN[kind]))


def _replace_end(header: bytearray, field: ReaderField, content: bytes) -> None:
    end = field.offset + sum(part.nbytes for part in field.parts)
    header[end - len(content) : end] = content
