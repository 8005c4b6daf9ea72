"""What an evaluator offers for statistics and for the refit. Both are optional."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from evomerge.checkpoints.checkpoint import Checkpoint

Grams = Mapping[tuple[str, ...], Tensor]
"""Σ xxᵀ over a layer's inputs x, by the names of the weights that receive them."""


@runtime_checkable
class SupportsStatistics(Protocol):
    """An evaluator that can compute the statistics of regmean. Having the method is enough."""

    def layer_inputs(self, prepared: Sequence[Any]) -> Grams:
        """What the loaded model's linear layers receive on these clips. `GramRecorder` gathers it.

        A decoder is fed the model's own transcripts. Each matrix is (in, in), and the caller may change it.
        """


@dataclass(frozen=True)
class LayerResidual:
    """How far the linear layers that share an input are from a teacher's. Each row is scaled by how much it counts."""

    inputs: Tensor
    """(rows, in), in the merge."""

    errors: Mapping[str, Tensor]
    """By the name of the weight, as (rows, out): what should be added to the layer's outputs."""


@runtime_checkable
class SupportsRefit(Protocol):
    """An evaluator that can serve a refit. It needs this method, and that of `SupportsStatistics`."""

    def trace(
        self, teacher: Checkpoint, prepared: Sequence[Any], corrections: Mapping[str, Tensor], catch_up: float
    ) -> Iterator[LayerResidual]:
        """Take the loaded model and a teacher through these clips, stopping before each linear layer.

        `trace_linear_layers` does it for any PyTorch model. Every teacher's trace must stop at the same layers.
        At each stop the caller may add to `corrections`, which count as added to the loaded weights. The errors
        include the share `catch_up` of what earlier layers have left. Several traces advance in threads at once, so
        none may change the loaded model.
        """
