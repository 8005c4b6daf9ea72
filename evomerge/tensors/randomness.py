"""Random numbers in [0, 1) that depend on a key and their place alone, and so on neither chunks nor the device."""

import numpy as np
import torch
from torch import Tensor

from evomerge.files import hash_values

RandomKey = tuple[int | str, ...]

_ROUNDS = ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 0x31848BAB))
"""A shift and an odd multiplier each, from Wellons's search for 32-bit hashes of low bias."""

_KEPT_BITS = 24


def counted(count: int, key: RandomKey, start: int, device: str) -> Tensor:
    """Each is a keyed hash of its place. Whole numbers give the same bits on any device."""
    digest = int(hash_values(*key), 16)
    x = torch.arange(count, dtype=torch.int32, device=device).add_(_signed(start))
    for index, (shift, multiplier) in enumerate(_ROUNDS):
        x ^= _signed(digest >> 32 * index)
        x ^= _upper_bits(x, 32 - shift)
        x *= _signed(multiplier)
    return _upper_bits(x, _KEPT_BITS).float().mul_(2.0**-_KEPT_BITS)


def streamed(count: int, key: RandomKey, start: int, device: str) -> Tensor:
    """Those of recipes before format 3. They are drawn on the host."""
    stream = np.random.PCG64(int(hash_values(*key), 16)).advance(start // 2)  # A step gives two float32.
    numbers = np.random.Generator(stream).random(count + start % 2, dtype=np.float32)[start % 2 :]
    return torch.from_numpy(numbers).to(device)


def _upper_bits(x: Tensor, count: int) -> Tensor:
    return (x >> (32 - count)).bitwise_and_(2**count - 1)


def _signed(number: int) -> int:
    """Its last 32 bits, as PyTorch's int32 holds them."""
    return (number + 2**31) % 2**32 - 2**31
