"""Weights that are stored as a length g and a direction v, such as wav2vec2's positional convolution: g·v/‖v‖.

The mean of two directions is shorter than either, and each may have any scale, so the factors cannot be merged apart.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.views import View
from evomerge.files import hash_values
from evomerge.tensors.threads import fixed_order


def factor_pairs(model: Checkpoint) -> Mapping[str, str]:
    """The name of each length, by that of its direction."""
    pairs = {name: f"{name[:-1]}g" for name in model.tensors if f".{name}".endswith(".weight_v")}
    return {v: g for v, g in pairs.items() if g in model.tensors and _fit(model.info(g).shape, model.info(v).shape)}


def lengths(direction: Tensor, shape: tuple[int, ...]) -> Tensor:
    """‖v‖, in the shape of g."""
    wide = direction.to(torch.promote_types(direction.dtype, torch.float32))
    with fixed_order():
        return wide.square().sum_to_size(shape).sqrt()


class Multiplied(View):
    """A view with the whole weight in the place of one weight norm's direction."""

    def __init__(self, origin: Checkpoint, direction: str, length: str) -> None:
        super().__init__(origin)
        self.factors = origin
        self._direction = direction
        self._length = length

    def read(self, name: str) -> Tensor:
        if name != self._direction:
            return super().read(name)
        v, g = self.factors.read(name), self.factors.read(self._length)
        return v * (g / lengths(v, g.shape))

    def identity(self, name: str) -> str:
        own = self.factors.identity(name)
        return hash_values(own, self.factors.identity(self._length)) if name == self._direction else own


def _fit(g: tuple[int, ...], v: tuple[int, ...]) -> bool:
    return g != v and (not g or (len(g) == len(v) and all(a in (1, b) for a, b in zip(g, v, strict=True))))
