"""Single files of tensors. They are read by mapping them into memory."""

import pickle
import zipfile
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from evomerge.errors import InputError, RunError
from evomerge.files import hash_file, staged

PYTORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model")


class WeightFile:
    """A `.safetensors` or PyTorch file. Opening it maps the weights without reading them, and runs no pickled code."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def tensors(self) -> Mapping[str, torch.Tensor]:
        try:
            return load_file(self.path) if self.path.suffix.lower() == ".safetensors" else self._load_pytorch()
        except FileNotFoundError:
            raise InputError(f"{self.path}: this weight file is missing. Copy or download the model again.") from None
        except pickle.UnpicklingError:
            raise InputError(
                f"{self.path}: it is damaged, or holds objects that only running its code could load. "
                "Save the model's state dict alone, or use safetensors."
            ) from None
        except (SafetensorError, OSError, RuntimeError, EOFError, KeyError, IndexError, ValueError) as error:
            raise InputError(
                f"{self.path}: not a readable weight file ({error}). Copy or download the model again."
            ) from None

    @cached_property
    def digest(self) -> str:
        if self.path.is_dir():
            raise InputError(f"{self.path} is a folder. Name one of its files.")
        return hash_file(self.path)

    def _load_pytorch(self) -> Mapping[str, torch.Tensor]:
        content = torch.load(self.path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(self.path))
        if isinstance(content, dict):
            content = next((content[key] for key in _WRAPPER_KEYS if isinstance(content.get(key), dict)), content)
        if not (isinstance(content, dict) and content and all(map(torch.is_tensor, content.values()))):
            raise InputError(f"{self.path}: it holds no state dict. Save the model's `state_dict()` with torch.save.")
        return {name: tensor.detach() for name, tensor in content.items()}

    def __getstate__(self) -> dict[str, Any]:
        """Another process maps the file for itself."""
        return {key: value for key, value in vars(self).items() if key != "tensors"}


def write_tensors(tensors: dict[str, torch.Tensor], path: Path) -> None:
    """As safetensors, whole or not at all."""
    with staged(path) as new:
        try:
            save_file(tensors, new)
        except SafetensorError as error:
            raise RunError(f"{path} could not be written ({error}). Free some disk space, and try again.") from None
        new.chmod(path.parent.stat().st_mode & 0o666)  # It is created for its owner only.
