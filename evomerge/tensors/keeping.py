"""Keeps a long-lived process from growing: holes in its heap are avoided, or given back."""

import ctypes
import mmap
import platform

import torch
from torch import Tensor

from evomerge.tensors.mapping import release_mapped_pages


def set_apart(tensor: Tensor) -> Tensor:
    """A contiguous copy in pages of its own. On a GPU, a plain copy.

    Kept tensors that lie among temporaries leave holes in the heap, which the allocator cannot join.
    """
    if not (tensor.is_cpu and tensor.nbytes):
        return tensor.clone()
    pages = mmap.mmap(-1, tensor.nbytes, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)


def release_free_pages() -> None:
    """Freed tensors leave holes of hundreds of megabytes, which glibc and CUDA keep unless they are asked for them."""
    release_mapped_pages(now=True)
    torch.cuda.empty_cache()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
