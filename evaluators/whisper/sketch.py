"""An approximation of Whisper's encoder that computes a clip's own frames only.

Whisper pads every clip to 30 seconds, and cutting the padding off changes its output: speech frames attend to the
padding, above all to a few frames of very large norm. But the padding's states hardly depend on the speech. So they are
computed once for each encoder, after a short template clip, and every clip attends to a thinned copy of them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .attention import Encoded
from .encoding import embed, through

_MARGIN = 24
"""Frames after the speech that are still computed."""

_LANDMARKS, _LAST_FRAMES = 56, 8
"""Padding frames that are kept one by one: those of the largest norm, and the end of the window."""

_GROUPS = 48
"""The other padding frames fall in runs that lengthen with the distance from the speech. One frame stands for each."""


@dataclass(frozen=True)
class Window:
    """Which of the encoder's frames a sketch keeps. Features are (mel bins, frames), and go on as their last frame."""

    first_padding: int
    is_landmark: Tensor

    def __len__(self) -> int:
        return len(self.is_landmark)

    def own_frames(self, features: Tensor) -> int:
        return min(len(self), max(features.shape[1] // 2 + _MARGIN, self.first_padding))

    def padding(self, own: int) -> tuple[Tensor, Tensor]:
        """The frames that are kept after a clip's own, and the attention bias of both together."""
        frames = torch.arange(own, len(self))
        landmarks, others = frames[self.is_landmark[own:]], frames[~self.is_landmark[own:]]
        edges = (torch.linspace(0, 1, _GROUPS + 1) ** 2 * len(others)).round().long().unique()
        middles = others[(edges[:-1] + edges[1:]) // 2]
        bias = pad(edges.diff().log(), (own + len(landmarks), 0))[None]
        return torch.cat([landmarks, middles]), bias


def survey(encoder: Any, template: Tensor, keep: Callable[[Tensor], object] = id) -> tuple[Window, Tensor]:
    """From the template's pass, with its output. `keep` gets each layer's keys and values."""
    frames = encoder.embed_positions.num_embeddings
    first_padding = min(frames, template.shape[1] // 2 + _MARGIN)
    x = embed(encoder.get_parameter, template, frames)
    prominence = torch.zeros(frames)
    for layer in encoder.layers:
        x, memory = through(layer, x, None, None)
        keep(memory)
        norms = x.float().norm(dim=1).cpu()
        prominence = torch.maximum(prominence, norms / norms.median())
    prominence[:first_padding] = 0
    prominence[-_LAST_FRAMES:] = torch.inf
    is_landmark = torch.zeros(frames, dtype=torch.bool)
    is_landmark[prominence.topk(_LANDMARKS + _LAST_FRAMES).indices] = True
    return Window(first_padding, is_landmark), encoder.layer_norm(x)


class Sketcher:
    """Sketches clips with one encoder."""

    def __init__(self, encoder: Any, template: Tensor) -> None:
        self._encoder = encoder
        self._memories: list[Tensor] = []
        self.window, self._output = survey(encoder, template, self._memories.append)

    def encode(self, features: Tensor) -> Encoded:
        own = self.window.own_frames(features)
        kept, bias = self.window.padding(own)
        kept, bias = kept.to(self._output.device), bias.to(self._output)
        x = embed(self._encoder.get_parameter, features, own)
        for layer, memory in zip(self._encoder.layers, self._memories, strict=True):
            x, _ = through(layer, x, memory[:, :, kept], bias)
        return Encoded(torch.cat([self._encoder.layer_norm(x), self._output[kept]]), bias)
