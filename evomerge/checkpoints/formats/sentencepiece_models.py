"""SentencePiece's `.model` files, which are protocol buffers. The numbers are those of `sentencepiece_model.proto`.

The library's own schema lacks `seed_sentencepieces_file` in the release that ESPnet pins, and would leave that path in.
"""

from collections.abc import Iterator
from typing import NamedTuple

_PIECES, _TRAINER, _NORMALIZER, _SELF_TEST, _DENORMALIZER = 1, 2, 3, 4, 5
_PATHS = {_TRAINER: (1, 2, 54), _NORMALIZER: (6,), _DENORMALIZER: (6,)}
"""`input`, `model_prefix` and `seed_sentencepieces_file`, and `normalization_rule_tsv`."""

_VARINT, _SIZED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


class _Field(NamedTuple):
    """One field of a protocol buffer, with the bytes that encode it."""

    number: int
    value: bytes
    encoded: bytes


def read_pieces(model: bytes) -> list[str]:
    """In the order of their ids. Empty if it is no such model."""
    try:
        pieces = [field.value for field in _fields(model) if field.number == _PIECES]
        return [field.value.decode() for piece in pieces for field in _fields(piece) if field.number == 1]
    except ValueError:
        return []


def without_training_data(model: bytes) -> bytes:
    """Without the paths and sentences that its trainer left in it, which tokenizing does not use.

    Anything but such a model is returned as it is.
    """
    try:
        kept = [_without_paths(field) for field in _fields(model) if field.number != _SELF_TEST]
    except ValueError:
        return model
    return b"".join(kept) if read_pieces(model) else model


def _without_paths(field: _Field) -> bytes:
    if field.number not in _PATHS:
        return field.encoded
    value = b"".join(inner.encoded for inner in _fields(field.value) if inner.number not in _PATHS[field.number])
    return _as_varint(field.number << 3 | _SIZED) + _as_varint(len(value)) + value


def _fields(message: bytes) -> Iterator[_Field]:
    end = 0
    while end < len(message):
        start = end
        tag, at = _read_varint(message, start)
        kind = tag & 7
        if kind == _VARINT:
            end = _read_varint(message, at)[1]
        elif kind == _SIZED:
            size, at = _read_varint(message, at)
            end = at + size
        elif kind in _FIXED_SIZES:
            end = at + _FIXED_SIZES[kind]
        if not at <= end <= len(message):
            raise ValueError("not a protocol buffer")
        yield _Field(tag >> 3, message[at:end], message[start:end])


def _read_varint(message: bytes, start: int) -> tuple[int, int]:
    """The number, and where it ends."""
    number = 0
    for place, byte in enumerate(message[start : start + 10]):
        number |= (byte & 127) << 7 * place
        if byte < 128:
            return number, start + place + 1
    raise ValueError("not a protocol buffer")


def _as_varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _as_varint(number >> 7)
