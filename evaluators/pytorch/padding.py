"""Calibration for models that pad every clip to one window, where the padding would outweigh the speech."""

import torch
from torch import Tensor

_MARGIN = 10
_STRIDE = 16


def thin_padding(frames: Tensor, speech: float) -> Tensor:
    """Of (frames, width), the first `speech` frames, ten more, and every sixteenth of the rest."""
    index = torch.arange(len(frames))
    return frames[(index < speech + _MARGIN) | (index % _STRIDE == 0)]
