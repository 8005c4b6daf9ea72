"""The parts of Whisper's attention that our own passes through its encoder and decoder share."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Encoded:
    """The encoder's output for one clip."""

    states: Tensor
    """(frames, width)."""

    bias: Tensor | None = None
    """(1, frames), added to attention scores. A frame that stands for n like it has log n."""

    @property
    def nbytes(self) -> int:
        return self.states.nbytes


def by_head(attention: Any, x: Tensor) -> Tensor:
    """(tokens, width) to (heads, tokens, head width)."""
    return x.unflatten(1, (attention.num_heads, -1)).transpose(0, 1)


def keys_and_values(attention: Any, x: Tensor) -> Tensor:
    """(2, heads, tokens, head width)."""
    return torch.stack([by_head(attention, attention.k_proj(x)), by_head(attention, attention.v_proj(x))])


def feed_forward(layer: Any, x: Tensor) -> Tensor:
    return layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))
