"""Cutting a linear layer's change Δ down to a rank.

It becomes the matrix of that rank whose outputs are nearest to its own on the calibration audio: UUᵀΔ, where U has the
leading eigenvectors of ΔGΔᵀ, and G is the Gram matrix of the layer's inputs.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from evomerge.calibration.condensed import Gram, times
from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.tensors.low_rank import Factors
from evomerge.tensors.products import linear
from evomerge.tensors.spectra import leading_span

_NEGLIGIBLE = 5e-4
"""As a share of the largest singular value. The rounding of a solved regmean stays below it."""

_RIDGE = 0.03
"""So much count the inputs that calibration has not met, where the mean input counts 1."""

_PASSES = 3


@dataclass(frozen=True)
class Layer:
    """A linear layer's change, as the adapter has it."""

    factors: Factors
    is_exact: bool
    is_weighted: bool = False


def truncated(change: Tensor, rank: int, noise: float, weighting: Callable[[], Gram | None]) -> Layer:
    """To at most `rank`. Singular values below `noise` do not count."""

    def leading(metric: Callable[[Tensor], Tensor], passes: int) -> tuple[Tensor, Tensor]:
        """The eigenvalues of Δ · metric · Δᵀ, the largest first, and its eigenvectors as rows."""
        size = len(change)
        span = leading_span(lambda rows: linear(metric(rows @ change), change), size, 2 * rank + 8, device, passes)
        seen = span @ change
        energies, axes = torch.linalg.eigh(metric(seen).double() @ seen.double().T)
        return energies.flip(0), axes.flip(1).T.float() @ span

    def projected(axes: Tensor) -> Factors:
        return Factors(axes.T.contiguous(), axes @ change)

    device = change.device
    energies, axes = leading(lambda rows: rows, 2)
    own_rank = int((energies > max(noise**2, _NEGLIGIBLE**2 * float(energies[0]))).sum())
    if own_rank <= rank:
        return Layer(projected(axes[:own_rank]), is_exact=True)
    if (gram := weighting()) is not None:
        _, axes = leading(lambda rows: times(rows, gram) + _RIDGE * rows, _PASSES)
    return Layer(projected(axes[:rank]), is_exact=False, is_weighted=gram is not None)


class RankLimit:
    """Holds a refitted merge to a rank, layer by layer."""

    def __init__(self, merge: Checkpoint, base: Checkpoint, rank: int) -> None:
        self._merge = merge
        self._base = base
        self._rank = rank

    def held(self, name: str, correction: Tensor, system: Tensor) -> Tensor:
        """The best correction within the limit, given the best of all and the system that it solves."""
        merged, base = (model.read_on(name, system.device).float().flatten(1) for model in (self._merge, self._base))
        change = merged - base
        up, down = truncated(change + correction.float(), self._rank, 0.0, system.float).factors
        return up @ down - change
