"""Single files of tensors. They are read by mapping them into memory."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from evomerge.checkpoints.checkpoint import Format, TensorInfo
from evomerge.checkpoints.formats.nemo_archives import is_archive, read_nemo
from evomerge.checkpoints.formats.pytorch_files import map_file, read_pytorch
from evomerge.errors import InputError, RunError
from evomerge.files import hash_file, staged
from evomerge.tensors.mapping import map_pages, release_mapped_pages

_AGAIN = "Copy or download the model again."
_LOOKALIKES = {
    (b"lmgg", b"fmgg", b"tjgg"): (
        "this is a ggml file, such as whisper.cpp uses, which is older than GGUF and cannot be read. "
        "Merge the checkpoints that it was converted from, and convert the result."
    ),
    (b"version https://git-lfs",): "this is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.",
}

TOKENS_KEY = "evomerge.tokens"
"""In a safetensors header, the tokens that its rows stand for, one on each line."""


@dataclass(frozen=True)
class _Content:
    """What an opened weight file holds."""

    format: Format
    tensors: Mapping[str, torch.Tensor]
    infos: Mapping[str, TensorInfo] | None = None
    metadata: Mapping[str, str] = field(default_factory=dict)
    beside: Mapping[str, Any] = field(default_factory=dict)
    tokens: tuple[str, ...] = ()


class WeightFile:
    """A safetensors, PyTorch, GGUF or NeMo file, known by its first bytes.

    Opening it maps the weights without reading them, and runs no pickled code. Names are as in the file.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def format(self) -> Format:
        return self._content.format

    @property
    def tensors(self) -> Mapping[str, torch.Tensor]:
        """In the file's order, or for safetensors by name. Each look-up of a quantised tensor dequantises it."""
        release_mapped_pages()
        return self._content.tensors

    @property
    def metadata(self) -> Mapping[str, str]:
        """That of a safetensors header."""
        return self._content.metadata

    @property
    def dims(self) -> object:
        """What a PyTorch file holds under that key, as OpenAI's Whisper files do."""
        return self._content.beside.get("dims")

    @property
    def trainer_state(self) -> Mapping[str, Any]:
        """The `global_step` and `callbacks` of Lightning's checkpoint."""
        return self._content.beside

    @property
    def tokens(self) -> tuple[str, ...]:
        """The vocabulary of a GGUF or NeMo file, or of a part of an ESPnet model."""
        return self._content.tokens

    def info(self, name: str) -> TensorInfo:
        if self._content.infos:
            return self._content.infos[name]
        return TensorInfo(tuple(self.tensors[name].shape), self.tensors[name].dtype)

    @cached_property
    def digest(self) -> str:
        if self.path.is_dir():
            raise InputError(f"{self.path} is a folder. Name one of its files.")
        return hash_file(self.path)

    @cached_property
    def _content(self) -> _Content:
        try:
            return self._open()
        except FileNotFoundError:
            raise InputError(f"{self.path}: this weight file is missing. {_AGAIN}") from None
        except (InputError, RunError):
            raise
        except Exception as error:  # Damaged bytes can make these parsers raise nearly anything.
            cause = str(error).partition("\n")[0] or type(error).__name__
            raise InputError(f"{self.path}: not a readable weight file ({cause}). {_AGAIN}") from None

    def _open(self) -> _Content:
        with self.path.open("rb") as file:
            start = file.read(512)
        for signatures, message in _LOOKALIKES.items():
            if start.startswith(signatures):
                raise InputError(f"{self.path}: {message}")
        if start.startswith(b"GGUF"):
            from evomerge.checkpoints.formats.gguf_files import GgufTensors  # The package is slow to import.

            quantised = GgufTensors(self.path)
            return _Content("gguf", quantised, quantised.infos, tokens=quantised.tokens)
        if start[4:9] == b"\0\0\0\0{":
            tensors, metadata = _read_safetensors(self.path)
            tokens = tuple(metadata[TOKENS_KEY].split("\n")) if TOKENS_KEY in metadata else ()
            return _Content("safetensors", tensors, metadata=metadata, tokens=tokens)
        if start.startswith((b"PK", b"\x80")):
            with self.path.open("rb") as file:
                tensors, beside = read_pytorch(file, map_file(self.path), self.path)
            return _Content("pytorch", tensors, beside=beside)
        if is_archive(start):
            tensors, tokens = read_nemo(self.path)
            return _Content("nemo", tensors, tokens=tokens)
        raise ValueError("it is not safetensors, PyTorch, GGUF or NeMo" if start else "it is empty")

    def __getstate__(self) -> dict[str, Any]:
        """Another process maps the file for itself."""
        return {key: value for key, value in vars(self).items() if key != "_content"}


def _read_safetensors(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """The library checks the file. Its tensors are viewed in our own mapping, whose pages can be released."""
    with safe_open(path, "pt") as opened:
        tensors = {name: opened.get_tensor(name) for name in opened.offset_keys()}
        metadata = opened.metadata() or {}
    pages = map_pages(path)
    offset = len(pages) - sum(tensor.nbytes for tensor in tensors.values())  # The format allows no gaps.
    for name, like in tensors.items():
        if like.numel():
            tensors[name] = torch.frombuffer(pages, dtype=like.dtype, count=like.numel(), offset=offset).view(
                like.shape
            )
        else:
            tensors[name] = torch.empty_like(like)
        offset += like.nbytes
    return dict(sorted(tensors.items())), metadata


def write_tensors(tensors: dict[str, torch.Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    """As safetensors, whole or not at all."""
    with staged(path) as new:
        try:
            save_file(tensors, new, metadata)
        except SafetensorError as error:
            raise RunError(f"{path} could not be written ({error}). Free some disk space, and try again.") from None
        new.chmod(path.parent.stat().st_mode & 0o666)  # It is created for its owner only.
