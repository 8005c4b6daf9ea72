"""What an evaluator offers for statistics, the refit and distillation. Each is optional."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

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


class LayerInputs(NamedTuple):
    """What the linear layers that share an input receive. Each row is scaled by how much it counts."""

    weights: Sequence[str]
    rows: Tensor
    """(rows, in)."""


@runtime_checkable
class SupportsStreaming(Protocol):
    """An evaluator that can calibrate layer by layer, so that no model's Gram matrices are ever held or stored."""

    def layer_stream(self, model: Checkpoint, prepared: Sequence[Any]) -> Iterator[LayerInputs]:
        """As `layer_inputs`, for a model that has just been loaded. Every model must stop at the same layers.

        Others are loaded before the iterator is first advanced, and several advance in threads at once. So it must
        read its weights from `model`. `stream_linear_layers` does it for any PyTorch model.
        """


@dataclass(frozen=True)
class LayerResidual:
    """How far the linear layers that share an input are from a teacher's. Each row is scaled by how much it counts."""

    inputs: Tensor
    """(rows, in), in the merge."""

    errors: Mapping[str, Tensor]
    """By the name of the weight, as (rows, out): what should be added to the layer's outputs.

    It may be empty if the layers already give just what the teacher's do.
    """


@dataclass(frozen=True)
class NormResidual:
    """What a BatchNorm receives in the merge, and what it should give. Both are (rows, channels)."""

    layer: str
    inputs: Tensor
    targets: Tensor
    eps: float


class TraceCost(NamedTuple):
    """What estimates take a trace to need. An evaluator that needs less says so in an attribute `trace_cost`."""

    per_clip: float = 5.0
    per_window: float = 0.0
    """In clips decoded at full fidelity. A window is as much audio as its `longest_clip`."""

    streams: int = 8
    """What each model holds for a frame of audio, in multiples of its width."""


def trace_cost(evaluator: object) -> TraceCost:
    return getattr(evaluator, "trace_cost", TraceCost())


@runtime_checkable
class SupportsRefit(Protocol):
    """An evaluator that can serve a refit. It needs this method, and that of `SupportsStatistics`."""

    def trace(
        self, teacher: Checkpoint, prepared: Sequence[Any], corrections: Mapping[str, Tensor], catch_up: float
    ) -> Iterator[LayerResidual | NormResidual]:
        """Take the loaded model and a teacher through these clips, stopping before each linear layer.

        `trace_linear_layers` does it for any PyTorch model. Every teacher's trace must stop at the same layers.
        At each stop the caller may add to `corrections`, which count as added to the loaded weights. The errors
        include the share `catch_up` of what earlier layers have left. Several traces advance in threads at once, so
        none may change the loaded model.
        """


class Transcription(NamedTuple):
    """What a decoder is given for one clip, and what it writes after that, without the end."""

    prompt: list[int]
    tokens: list[int]


class Forced(Protocol):
    """A loaded model that can be taken along given tokens. Its methods are called from several threads at once."""

    trained: Sequence[str]
    """The weights that distillation may change. `encode` must not depend on them."""

    def encode(self, prepared: Sequence[Any]) -> Sequence[Any]: ...

    def transcribe(self, prepared: Sequence[Any], encoded: Sequence[Any], /) -> Sequence[Transcription]: ...

    def logits(self, encoded: Sequence[Any], texts: Sequence[Transcription], weights: Mapping[str, Tensor]) -> Tensor:
        """A row for each token of each text, and one for its end. `weights` replace the loaded ones, with gradients."""


@runtime_checkable
class SupportsDistillation(Protocol):
    """An evaluator that can serve a refit's `steps`. It needs the methods of `SupportsRefit` too."""

    def forcing(self, examples: Sequence[Any]) -> Forced:
        """For the loaded model, until the next load. `examples` are prepared clips like those that it will get."""
