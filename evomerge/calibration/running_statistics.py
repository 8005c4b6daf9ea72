"""BatchNorm in a refit: its running statistics are measured anew where that brings it nearer to the teachers.

Fine-tunes that updated theirs have moved away from the reference model's. Those that kept them frozen have not, and
statistics of the calibration audio would then be the wrong ones. So each layer gets whichever has the smaller error.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from evomerge.calibration.protocols import NormResidual
from evomerge.checkpoints.checkpoint import Checkpoint


class Moments(NamedTuple):
    """One teacher's audio at one BatchNorm."""

    layer: str
    eps: float
    means: Tensor
    """(4, channels): of the input x, of x², of the teacher's output y, and of xy."""


def moments_of(residual: NormResidual) -> Moments:
    x, y = residual.inputs.double(), residual.targets.double()
    return Moments(residual.layer, residual.eps, torch.stack([one.mean(dim=0) for one in (x, x * x, y, x * y)]))


def remeasured(merge: Checkpoint, each: Sequence[Moments], emphases: Sequence[float]) -> dict[str, Tensor]:
    """What is to be added to the layer's running mean and variance. It is empty if they are better as they are."""
    layer, eps, _ = each[0]
    pooled = torch.stack([one.means * emphasis for one, emphasis in zip(each, emphases, strict=True)]).sum(dim=0)
    x, xx, y, xy = pooled / sum(emphases)
    names = [f"{layer}.{part}" for part in ("running_mean", "running_var", "weight", "bias")]
    mean, variance, gain, bias = (merge.read(name).to(x) for name in names)

    def squared_error(mean: Tensor, variance: Tensor) -> float:
        """Less the mean of y², which no choice changes."""
        slope = gain / (variance + eps).sqrt()
        offset = bias - slope * mean
        return float((slope**2 * xx + 2 * slope * offset * x + offset**2 - 2 * slope * xy - 2 * offset * y).sum())

    measured = (xx - x**2).clamp(min=1e-4 * variance)  # Or rounding could leave a sum below zero.
    if not squared_error(x, measured) < squared_error(mean, variance):
        return {}
    return {names[0]: (x - mean).float(), names[1]: (measured - variance).float()}
