"""Where arithmetic runs."""

from typing import Annotated, Literal

import torch

from evomerge.config.documents import ANY_CASE
from evomerge.errors import InputError

DeviceName = Annotated[Literal["auto", "cpu", "cuda"], ANY_CASE]


def choose_device(name: str) -> str:
    """`cpu` or `cuda`."""
    name = name.lower()
    if name == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if name not in ("cpu", "cuda"):
        raise InputError(f"unknown device '{name}'. Use auto, cpu or cuda, and choose GPUs with CUDA_VISIBLE_DEVICES.")
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("PyTorch finds no CUDA device. Use the device auto or cpu, or install a CUDA build of torch.")
    return name


def fast_half_precision(device: str) -> torch.dtype | None:
    """The 16-bit type that this hardware multiplies faster than float32, if it has one."""
    if device == "cuda":
        return torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else None
