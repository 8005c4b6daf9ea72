"""One clip's pass through Whisper's encoder. Features are (mel bins, frames), and go on as their last frame."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv1d, gelu, pad

from evomerge.tensors.products import attend

from .attention import Encoded, by_head, feed_forward, keys_and_values


def encode(encoder: Any, features: Tensor) -> Encoded:
    """The whole window, as the encoder's own `forward` gives it."""
    x = embed(encoder.get_parameter, features, encoder.embed_positions.num_embeddings)
    for layer in encoder.layers:
        x, _ = through(layer, x, None, None)
    return Encoded(encoder.layer_norm(x))


def embed(read: Callable[[str], Tensor], features: Tensor, frames: int) -> Tensor:
    """What the first layer receives for so many frames. `read` gives the encoder's weights by name."""
    positions = read("embed_positions.weight")
    # Two more than are needed, so that the convolutions' own zero padding shows only at the window's true end.
    length = min(2 * frames + 2, 2 * len(positions))
    x = pad(features[None], (0, length - features.shape[1]), mode="replicate").to(positions)
    for name, stride in (("conv1", 1), ("conv2", 2)):
        x = gelu(conv1d(x, read(f"{name}.weight"), read(f"{name}.bias"), stride, padding=1))
    return positions[:frames] + x[0].T[:frames]  # In this order, the sum is laid out by frames.


def through(layer: Any, x: Tensor, padding: Tensor | None, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """The layer's output, and the keys and values that it attended to."""
    attention, normed = layer.self_attn, layer.self_attn_layer_norm(x)
    memory = keys_and_values(attention, normed)
    if padding is not None:
        memory = torch.cat([memory, padding], dim=2)
    query = by_head(attention, attention.q_proj(normed))
    attended = attend(query, memory[0], memory[1], bias)
    x = x + attention.out_proj(attended.transpose(0, 1).flatten(1))
    return x + feed_forward(layer, x), memory
