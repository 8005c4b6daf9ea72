"""A clip as Whisper takes it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from ..pytorch.padding import thin_padding

_TEMPLATE_FRAMES = 150


@dataclass(frozen=True)
class Prepared:
    """The log-mel spectrogram of one clip, and its language."""

    features: NDArray[np.float32]
    """(mel bins, frames), without the repeats of the last frame that fill the 30-second window."""

    language: str | None
    """Its token. None leaves it to the model's configs, or else to detection."""

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.features.tobytes()).hexdigest()

    def window(self, frames: int) -> torch.Tensor:
        """A batch of one, filled up to so many frames."""
        filled = np.pad(self.features, ((0, 0), (0, frames - self.features.shape[1])), mode="edge")
        return torch.from_numpy(filled)[None]

    def counted_rows(self, weight: str, x: torch.Tensor) -> torch.Tensor:
        """Those of a layer's inputs that calibration counts."""
        hears = ".encoder." in weight or weight.endswith(("encoder_attn.k_proj.weight", "encoder_attn.v_proj.weight"))
        return thin_padding(x, self.features.shape[1] // 2) if hears else x


def template_of(examples: Sequence[Prepared]) -> Prepared:
    """The clip whose padding a sketch gives to all: the start of the shortest."""
    shortest = min(examples, key=lambda clip: clip.features.shape[1]).features
    return Prepared(np.hstack([shortest[:, :-1][:, :_TEMPLATE_FRAMES], shortest[:, -1:]]), None)
