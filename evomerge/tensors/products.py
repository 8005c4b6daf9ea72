"""The matrix products that a model's time goes to, by the faster of PyTorch's two libraries.

PyTorch multiplies float32 with MKL, which does not use AVX-512 on AMD's processors. oneDNN does, and is twice as fast
there. The choice goes by the processor and never by a timing, so one machine always gives the same bits.
"""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

_LARGE = 2**22
"""Multiplications. A smaller product gains less than it costs oneDNN to prepare for its shape."""

_QUERIES_AT_ONCE = 250
"""Their scores stay in the processor's cache."""


@cache
def prefers_onednn() -> bool:
    about = Path("/proc/cpuinfo")
    able = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return able and about.exists() and "AuthenticAMD" in about.read_text()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x Wᵀ + b."""
    if x.dtype == torch.float32 and _is_for_onednn(x, len(weight)):
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight.contiguous(), bias, "none", [], "")
    return functional.linear(x, weight, bias)


def cross_product(a: Tensor, b: Tensor) -> Tensor:
    """AᵀB."""
    first = a.T.contiguous() if _is_for_onednn(a, b.shape[1]) else a.T
    return linear(first, first if a is b else b.T)


def attend(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None = None, causal: bool = False) -> Tensor:
    """Scaled dot-product attention, on (heads, tokens, head width). `bias` is (1, keys)."""
    if causal or not _is_for_onednn(queries[0], keys.shape[1]):
        batch = queries[None], keys[None], values[None]
        return functional.scaled_dot_product_attention(*batch, attn_mask=bias, is_causal=causal)[0]
    attended, shift = [], None if bias is None else bias[0]
    for own, key, value in zip(
        queries * queries.shape[2] ** -0.5, keys.contiguous(), values.mT.contiguous(), strict=True
    ):
        attended += [linear(linear(some, key, shift).softmax(dim=1), value) for some in own.split(_QUERIES_AT_ONCE)]
    return torch.cat(attended).view(queries.shape)


def _is_for_onednn(x: Tensor, outputs: int) -> bool:
    return x.is_cpu and x.numel() * outputs >= _LARGE and prefers_onednn()
