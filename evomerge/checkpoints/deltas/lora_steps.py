"""The changes that an adapter makes to a tensor.

The arithmetic keeps the order of operations of PEFT's `merge_and_unload`, so that the bits agree.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Replace:
    """A whole tensor of the adapter in the place of the base's."""

    key: str

    def apply(self, tensor: Tensor, held: Mapping[str, Tensor]) -> Tensor:
        return held[self.key].float()


@dataclass(frozen=True)
class ReplaceRows:
    """The trained rows of some tokens in the place of the base's."""

    key: str
    rows: tuple[int, ...]

    def apply(self, tensor: Tensor, held: Mapping[str, Tensor]) -> Tensor:
        return tensor.float().index_copy(0, torch.tensor(self.rows), held[self.key].float())


@dataclass(frozen=True)
class AddBias:
    """The scaled bias of the factor B, added to the base's."""

    key: str
    scale: float

    def apply(self, tensor: Tensor, held: Mapping[str, Tensor]) -> Tensor:
        return tensor.float() + held[self.key].float() * self.scale


@dataclass(frozen=True)
class AddProduct:
    """W + scale·BA. With a magnitude (DoRA), the weights of each output are then rescaled to that length."""

    a: str
    b: str
    scale: float
    magnitude: str | None
    is_embedding: bool
    """An embedding is stored as (inputs, outputs), and other weights as (outputs, inputs, ...)."""

    def apply(self, tensor: Tensor, held: Mapping[str, Tensor]) -> Tensor:
        a, b = held[self.a].float(), held[self.b].float()
        product = b @ a if a.ndim == 2 else torch.conv1d(a.transpose(0, 1), b).transpose(0, 1)
        product.mul_(self.scale)
        merged = tensor.float() + (product.T if self.is_embedding else product)
        if self.magnitude is None:
            return merged
        inputs = (0,) if self.is_embedding else tuple(range(1, merged.ndim))
        length = torch.linalg.vector_norm(merged, dim=inputs, keepdim=True)
        return merged.mul_(held[self.magnitude].float().reshape(length.shape) / length)


@dataclass(frozen=True)
class AddSingularProduct:
    """AdaLoRA's W + alpha/r·B·diag(E)·A, where r is the rank before pruning."""

    a: str
    b: str
    e: str
    alpha: float
    rank: int

    def apply(self, tensor: Tensor, held: Mapping[str, Tensor]) -> Tensor:
        product = held[self.b].float() @ (held[self.a].float() * held[self.e].float())
        return tensor.float() + product * self.alpha / (torch.tensor([float(self.rank)]) + 1e-5)


Step = Replace | ReplaceRows | AddBias | AddProduct | AddSingularProduct
"""One change to a tensor. It holds keys, not values, so the factors stay in the mapped file."""
