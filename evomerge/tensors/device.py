"""Where arithmetic runs."""

import logging
from typing import Annotated, Literal

import psutil
import torch

from evomerge.config.documents import ANY_CASE
from evomerge.errors import InputError, is_out_of_memory

DeviceName = Annotated[Literal["auto", "cpu", "cuda"], ANY_CASE]

_LEAST_GPU_BYTES = 2e9


def choose_device(name: str) -> str:
    """`cpu` or `cuda`."""
    name = name.lower()
    if name == "auto":
        return "cuda" if torch.cuda.is_available() and _has_room() else "cpu"
    if name not in ("cpu", "cuda"):
        raise InputError(f"unknown device '{name}'. Use auto, cpu or cuda, and choose GPUs with CUDA_VISIBLE_DEVICES.")
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("PyTorch finds no CUDA device. Use the device auto or cpu, or install a CUDA build of torch.")
    return name


def _has_room() -> bool:
    try:
        free = free_bytes("cuda")
    except RuntimeError as error:  # Even asking takes some.
        if not is_out_of_memory(error):
            raise
        free = 0
    if free < _LEAST_GPU_BYTES:
        logging.getLogger("evomerge").warning(f"The GPU has only {free / 1e9:.1f} GB free, so the CPU is used.")
    return free >= _LEAST_GPU_BYTES


def free_bytes(device: str) -> int:
    """What this process could take now. On a GPU that includes what PyTorch keeps of its own freed tensors."""
    if device == "cpu":
        return psutil.virtual_memory().available
    return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()


def fast_half_precision(device: str) -> torch.dtype | None:
    """The 16-bit type that this hardware multiplies faster than float32, if it has one."""
    if device == "cuda":
        return torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else None
