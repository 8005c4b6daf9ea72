"""Comparing a merge's tensors with its parents' as they are read.

Wrong shapes, NaN and infinity never get this far, since `MergedCheckpoint` refuses them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evomerge.checkpoints.views import View
from evomerge.merging.merged import MergedCheckpoint
from evomerge.strategies.operands import sample_of

_FEWEST = 16
"""Fewer entries have no distribution to speak of."""

_SCALE_SLACK, _SPREAD_SLACK = 1 / 3, 5.0
"""A merge may lie this share of the parents' size from the nearest one, plus so many times their differences."""

_GAIN_SLACK = 0.06
_RESCALED_SHARE = 1 / 4
_ENOUGH_ENTRIES = 256
"""A model fails if its gain is off by more than the first in over the second share of the tensors of so many entries.

One tensor bears far more, but through the layers it compounds: a tenth more or less of every weight ruins a Whisper.
"""

_VANISHED = 0.1
"""Below this share of another's size, a tensor is as good as zero."""

_LISTED = 20
_REMEDY = "Check `weight`, `lambda` and `normalize`."


@dataclass(frozen=True)
class Comparison:
    """One tensor beside its parents, on a sample of the entries. Sizes and distances are root mean squares."""

    name: str
    mean: float
    std: float
    parent_means: list[float]
    parent_stds: list[float]
    size: float
    """As a multiple of the parent's that is closest in size."""

    distance: float
    """From the nearest parent, as a multiple of the largest parent's size."""

    allowed: float
    gain: float
    """Its projection on the first input. That is near 1 for any sum of task vectors, and 2 for a sum of two models."""

    is_rescaled: bool | None
    """Whether the gain is further from 1 than the parents' own explain. None if there are too few entries to tell."""

    @property
    def is_odd(self) -> bool:
        return self.distance > self.allowed or self.size < _VANISHED

    def __str__(self) -> str:
        return (
            f"{self.name} is {self.size:.3g} times the size of its parents, and differs from the nearest by "
            f"{self.distance:.0%}"
        )


def compare(name: str, merged: Tensor, parents: Sequence[Tensor]) -> Comparison | None:
    """From the same entries of each. None if there is nothing to go by."""
    count = merged.numel()
    if count < _FEWEST:
        return None
    rows = torch.stack([tensor.flatten() for tensor in (merged, *parents)]).double().numpy()
    # All else follows from the inner products, which saves many small operations for each candidate of a search.
    gram = (np.einsum("ik,jk->ij", rows, rows) / count).tolist()
    size, *sizes = (math.sqrt(gram[i][i]) for i in range(len(rows)))
    if min(sizes) <= _VANISHED * max(sizes):  # It began as zeros, and is all task vector: any size may be right.
        return None

    def distances(i: int) -> list[float]:
        """From row i to each parent, as multiples of the largest."""
        squares = (gram[i][i] - 2 * gram[i][j] + gram[j][j] for j in range(1, len(rows)))
        return [math.sqrt(max(square, 0)) / max(sizes) for square in squares]

    means = (rows.sum(axis=1) / count).tolist()
    stds = [math.sqrt(max(gram[i][i] - mean * mean, 0)) for i, mean in enumerate(means)]
    gain, *gains = (row[1] / gram[1][1] for row in gram)
    leeway = _GAIN_SLACK + _SPREAD_SLACK * sum(abs(own - 1) for own in gains)
    return Comparison(
        name,
        means[0],
        stds[0],
        means[1:],
        stds[1:],
        size=size / min(sizes, key=lambda other: abs(other - size)),
        distance=min(distances(0)),
        allowed=_SCALE_SLACK + _SPREAD_SLACK * sum(distances(1)),
        gain=gain,
        is_rescaled=abs(gain - 1) > leeway if count >= _ENOUGH_ENTRIES else None,
    )


class Inspected(View):
    """A merge whose tensors are compared with their parents as they are read."""

    def __init__(self, merged: MergedCheckpoint) -> None:
        super().__init__(merged)
        self._merged = merged
        self.comparisons: dict[str, Comparison | None] = {}

    def read(self, name: str) -> Tensor:
        tensor, samples = self._merged.read_with_inputs(name)
        parents = () if self._merged.is_passed_through(name) else samples()
        self.comparisons[name] = compare(name, sample_of(tensor), parents) if parents else None
        return tensor

    @property
    def outliers(self) -> list[Comparison]:
        """The worst first."""
        odd = (one for one in self.comparisons.values() if one and one.is_odd)
        return sorted(odd, key=lambda one: (-one.distance / one.allowed, one.name))

    def failure(self) -> str | None:
        if odd := self.outliers:
            return (
                f"the weights are unlike the parents' in {len(odd)} of {len(self.comparisons)} tensors. At worst, "
                f"{odd[0]}. {_REMEDY}"
            )
        judged = [one for one in self.comparisons.values() if one and one.is_rescaled is not None]
        gains = [one.gain for one in judged if one.is_rescaled]
        if len(gains) > _RESCALED_SHARE * len(judged):
            return f"{len(gains)} of the tensors are about {median(gains):.3g} times their parents. {_REMEDY}"
        return None

    def report(self) -> dict[str, Any]:
        """Of the tensors read so far."""
        sizes, odd = [one.size for one in self.comparisons.values() if one], self.outliers
        sound = {"passed": True, "tensors": len(self.comparisons)}  # Either fault would have ended the reading.
        return {
            "shapes": sound,
            "finiteness": sound,
            "distributions": {
                "passed": not self.failure(),
                "tensors": len(sizes),
                "sizes": [min(sizes), max(sizes)] if sizes else None,
                "odd": len(odd),
                "worst": [vars(one) for one in odd[:_LISTED]],
            },
        }
