"""Memory for tensors that outlive the computation that made them."""

import mmap

import torch
from torch import Tensor


def set_apart(tensor: Tensor) -> Tensor:
    """A contiguous copy in pages of its own. A tensor on a GPU is left where it is.

    Kept tensors that lie among temporaries leave holes in the heap, which the allocator can neither join nor return.
    """
    if not (tensor.is_cpu and tensor.nbytes):
        return tensor
    pages = mmap.mmap(-1, tensor.nbytes, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)
