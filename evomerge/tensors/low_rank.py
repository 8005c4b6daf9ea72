"""Changes to a matrix that are kept as two thin factors until they are added to it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from evomerge.tensors.engine import TensorEngine


class Factors(NamedTuple):
    """The matrix up · down."""

    up: Tensor
    """(outputs, rank)."""

    down: Tensor
    """(rank, inputs)."""


Change = Tensor | Factors | None
"""To a matrix: whole, in factors, or none."""


def with_changes(
    engine: TensorEngine, origin: Tensor, share: float, changes: Sequence[Change], coefficients: Sequence[float]
) -> Tensor:
    """share · origin + Σ coefficient · change. All factors take one product together."""
    terms = [(change, c) for change, c in zip(changes, coefficients, strict=True) if c]
    whole = [(change, c) for change, c in terms if isinstance(change, Tensor)]
    ups = [engine.widen(change.up) * c for change, c in terms if isinstance(change, Factors)]
    downs = [engine.widen(change.down) for change, _ in terms if isinstance(change, Factors)]
    joined = Factors(torch.cat(ups, dim=1), torch.cat(downs)) if ups else None
    result = engine.empty(origin.shape, torch.promote_types(origin.dtype, torch.float32))

    def fill(rows: slice) -> None:
        total = torch.mul(engine.widen(origin[rows]), share, out=result[rows])
        if joined:
            total += joined.up[rows] @ joined.down
        for change, coefficient in whole:
            total += engine.widen(change[rows]) * coefficient

    engine.in_fixed_runs(fill, origin.shape)
    return result
