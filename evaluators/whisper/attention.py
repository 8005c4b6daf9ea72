"""The parts of Whisper's attention that our own passes through its encoder and decoder share."""

from collections.abc import Sequence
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


class Ragged:
    """Converts between sequences that lie end to end, and a batch in which they are padded."""

    def __init__(self, sizes: Sequence[int], device: torch.device) -> None:
        self._shape = len(sizes), max(sizes)
        self._slots: Tensor | None = None
        """The place of each row in the flattened batch. None if nothing is padded."""

        if min(sizes) < max(sizes):
            is_held = torch.arange(max(sizes)) < torch.tensor(sizes)[:, None]
            self._slots = is_held.flatten().nonzero()[:, 0].to(device)

    def padded(self, x: Tensor, fill: float = 0) -> Tensor:
        """(rows, width) to (sequences, longest, width)."""
        if self._slots is not None:
            x = x.new_full((self._shape[0] * self._shape[1], x.shape[1]), fill).index_copy_(0, self._slots, x)
        return x.unflatten(0, self._shape)

    def by_head(self, x: Tensor, heads: int) -> Tensor:
        """(rows, width) to (sequences, heads, longest, head width)."""
        return self.padded(x).unflatten(2, (heads, -1)).transpose(1, 2)

    def packed(self, x: Tensor) -> Tensor:
        """From a batch of any shape whose entries are in the order of `padded`."""
        rows = x.reshape(self._shape[0] * self._shape[1], -1)
        return rows if self._slots is None else rows.index_select(0, self._slots)


def audio_mask(encoded: Sequence[Encoded], frames: Ragged) -> Tensor | None:
    """(clips, 1, 1, frames), to be added to attention scores. Whole windows need none, and sketches all have a bias."""
    biases = [one.bias for one in encoded if one.bias is not None]
    return frames.padded(torch.cat(biases, dim=1).T, -torch.inf).mT[:, None].contiguous() if biases else None


def by_head(attention: Any, x: Tensor) -> Tensor:
    """(tokens, width) to (heads, tokens, head width)."""
    return x.unflatten(1, (attention.num_heads, -1)).transpose(0, 1)


def keys_and_values(attention: Any, x: Tensor) -> Tensor:
    """(2, heads, tokens, head width)."""
    return torch.stack([by_head(attention, attention.k_proj(x)), by_head(attention, attention.v_proj(x))])


def feed_forward(layer: Any, x: Tensor) -> Tensor:
    return layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))
