"""Calibration layer by layer, and the trace of a refit, for any PyTorch model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import starmap, zip_longest
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import batch_norm

from evomerge.calibration.copies import Forward, Reweighted, weights_of
from evomerge.calibration.layers import Chosen, batch_norms, linear_layers
from evomerge.calibration.lockstep import agreed
from evomerge.calibration.protocols import LayerInputs, LayerResidual, NormResidual
from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.errors import InputError
from evomerge.tensors.products import linear

ClipRows = Callable[[Any, str, Tensor], Tensor]
"""Given a clip, a weight's name and its input as (rows, in), the rows that count. Values must have no say."""

_OUTLIER = 5.0
"""A row of more than so many median norms is scaled down to that. A language model has a few huge ones."""


def stream_linear_layers(
    model: nn.Module,
    forward: Forward,
    weights: Checkpoint,
    clips: Sequence[Any],
    chosen: Chosen = lambda _: True,
    rows: ClipRows = lambda _, __, x: x,
) -> Iterator[LayerInputs]:
    """`SupportsStreaming.layer_stream`. `model` shows only the architecture. See `trace_linear_layers` for the rest."""
    passing = Reweighted(model, linear_layers(model, chosen), weights_of(weights, model))

    def inputs(name: str, each: Sequence[Tensor]) -> LayerInputs:
        x = _joined(each, clips, name, rows)
        return LayerInputs([name], x.mul_(_scales(x)))

    with closing(passing.stops(forward, clips)) as stops:
        yield from starmap(inputs, stops)


def trace_linear_layers(
    model: nn.Module,
    forward: Forward,
    teacher: Checkpoint,
    clips: Sequence[Any],
    corrections: Mapping[str, Tensor],
    catch_up: float,
    chosen: Chosen = lambda _: True,
    rows: ClipRows = lambda _, __, x: x,
) -> Iterator[LayerResidual | NormResidual]:
    """`SupportsRefit.trace`, for `nn.Linear`, pointwise convolutions and BatchNorm. `model` holds the loaded weights.

    `forward(copy, clip)` takes one clip through a copy of the model, which has the merge's weights or the teacher's.
    It must call the same layers in the same order for every clip. `chosen` is as for `GramRecorder`.
    All clips go through both models at once, so it needs the memory of one batch that holds each clip twice.
    """
    norms = batch_norms(model, chosen)
    layers = linear_layers(model, chosen) | norms
    known = set(teacher.names)
    for name, layer in layers.items():
        if name not in known or teacher.info(name).shape != layer.weight.shape:
            raise InputError(f"{teacher.label} has no {name} like the merge's. Leave that layer out with `chosen`.")
    merged = Reweighted(model, layers, lambda name, own: own + corrections[name] if name in corrections else own)
    taught = Reweighted(model, layers, weights_of(teacher, model))

    def residual(name: str, ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> LayerResidual | NormResidual:
        own, other = layers[name], taught.layers[name]
        x, caught_up = (_joined(each, clips, name, rows) for each in (ours, theirs))
        is_exact = torch.equal(x, caught_up) and _equal(own.weight, other.weight) and _equal(own.bias, other.bias)
        torch.lerp(x, caught_up, catch_up, out=caught_up)
        if name in norms:
            targets = batch_norm(
                caught_up, other.running_mean, other.running_var, other.weight, other.bias, eps=own.eps
            )
            return NormResidual(name.removesuffix(".weight"), x, targets, own.eps)
        scales, errors = _scales(x), {}
        if not is_exact:
            targets = linear(caught_up, other.weight.flatten(1), other.bias)
            errors[name] = targets.sub_(linear(x, own.weight.flatten(1), own.bias)).mul_(scales)
        taught.forget()
        return LayerResidual(x.mul_(scales), errors)

    with closing(merged.stops(forward, clips)) as ours, closing(taught.stops(forward, clips)) as theirs:
        for (name, own), (other_name, other) in zip_longest(ours, theirs, fillvalue=("nothing", ())):
            yield residual(agreed([name, other_name]), own, other)
            del own, other


def _joined(each: Sequence[Tensor], clips: Sequence[Any], name: str, rows: ClipRows) -> Tensor:
    return torch.cat([rows(clip, name, own) for clip, own in zip(clips, each, strict=True)])


def _scales(x: Tensor) -> Tensor:
    norms = x.norm(dim=1, keepdim=True)
    most = _OUTLIER * norms.quantile(0.5)
    return torch.where((norms > most) & (most > 0), most / norms, 1.0)


def _equal(a: Tensor | None, b: Tensor | None) -> bool:
    return a is b if a is None or b is None else torch.equal(a, b)
