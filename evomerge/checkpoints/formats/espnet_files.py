"""Whether a file is what an ESPnet config says it is. The config may name any path, and an export copies the file."""

import re
import zipfile
from collections.abc import Collection
from pathlib import Path

from evomerge.files import read_text
from evomerge.limits import ESPNET_CONFIG_BYTES

_FIRST_PIECE = re.compile(rb"\n.\n.+\x15", re.DOTALL)
"""A SentencePiece model is a protocol buffer that starts with a piece's text and its score."""

_BRACKETED = re.compile(r"<.{1,40}>|\[.{1,40}\]")


def read_symbols(path: Path) -> list[str]:
    return [line.rstrip() for line in read_text(path, ESPNET_CONFIG_BYTES).removesuffix("\n").split("\n")]


def is_sentencepiece_model(path: Path) -> bool:
    return bool(_FIRST_PIECE.match(_start(path)))


def is_feature_statistics(path: Path) -> bool:
    """ESPnet's archive of sums, or Kaldi's one array."""
    try:
        with zipfile.ZipFile(path) as archive:
            return "sum_square.npy" in archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return _start(path).startswith(b"\x93NUMPY")


def is_token_list(path: Path) -> bool:
    return not {"<blank>", "<unk>"}.isdisjoint(read_symbols(path))


def is_symbol_list(path: Path, tokens: Collection[str]) -> bool:
    """Of symbols such as `<noise>` and `[laughter]`."""
    return all(map(_BRACKETED.fullmatch, set(read_symbols(path)) - {"", *tokens}))


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(128)
