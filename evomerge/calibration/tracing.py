"""The trace of a refit for any PyTorch model, which needs no knowledge of how its layers are joined."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from copy import deepcopy
from functools import partial
from itertools import zip_longest
from queue import SimpleQueue
from threading import Thread
from typing import Any

import torch
from torch import Tensor, nn

from evomerge.calibration.grams import linear_layers
from evomerge.calibration.protocols import LayerResidual
from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.spellings import standard
from evomerge.errors import InputError
from evomerge.tensors.products import linear

_Stop = tuple[str, Tensor]
"""The name of a linear layer's weight, and the layer's input as (rows, in)."""


def trace_linear_layers(
    model: nn.Module,
    forward: Callable[[Any, Any], object],
    teacher: Checkpoint,
    clips: Sequence[Any],
    corrections: Mapping[str, Tensor],
    catch_up: float,
    chosen: Callable[[str], bool] = lambda _: True,
) -> Iterator[LayerResidual]:
    """`SupportsRefit.trace` for a model of `nn.Linear` layers. `model` holds the loaded weights, and is not changed.

    `forward(copy, clip)` takes one clip through a copy of the model, which has the merge's weights or the teacher's.
    It must call the same layers in the same order for every clip. `chosen` is as for `GramRecorder`.
    All clips go through both models at once, so it needs the memory of one batch that holds each clip twice.
    """
    layers = linear_layers(model, chosen)
    for name, layer in layers.items():
        if name not in teacher.names or teacher.info(name).shape != layer.weight.shape:
            raise InputError(f"{teacher.label} has no {name} like the merge's. Leave that layer out with `chosen`.")
    own = _tensors(model)
    theirs = own | _weights_for(model, teacher)
    merges = [_passing(deepcopy(model, dict(own)), forward, clip, chosen, corrections) for clip in clips]
    teachers = [_passing(deepcopy(model, dict(theirs)), forward, clip, chosen, {}) for clip in clips]
    with ExitStack() as stack:
        passes = [stack.enter_context(closing(one)) for one in merges + teachers]
        for stops in zip_longest(*passes, fillvalue=("nothing", torch.empty(0))):
            names, inputs = zip(*stops, strict=True)
            if len(set(names)) > 1:
                differing = " and ".join(sorted(set(names)))
                raise InputError(f"the refit needs the same layers for every clip, but reached {differing} at once.")
            layer = layers[names[0]]
            x = torch.cat(inputs[: len(clips)])
            caught_up = x.lerp(torch.cat(inputs[len(clips) :]), catch_up)
            target = linear(caught_up, theirs[id(layer.weight)], theirs.get(id(layer.bias)))
            yield LayerResidual(x, {names[0]: target - linear(x, layer.weight, layer.bias)})


def _tensors(model: nn.Module) -> dict[int, Tensor]:
    """As a memo for `deepcopy`, under which a copy shares them."""
    attributes = [value for module in model.modules() for value in vars(module).values() if isinstance(value, Tensor)]
    return {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers(), *attributes)}


def _weights_for(model: nn.Module, teacher: Checkpoint) -> dict[int, Tensor]:
    """As a memo for `deepcopy`, under which a copy has the teacher's weights."""
    state = model.state_dict(keep_vars=True)
    known = set(teacher.names)
    places = {name: state[own] for own, name in standard(state).items() if name in known}
    return {id(tensor): nn.Parameter(teacher.read(name).to(tensor), False) for name, tensor in places.items()}


def _passing(
    model: nn.Module,
    forward: Callable[[Any, Any], object],
    clip: Any,
    chosen: Callable[[str], bool],
    corrections: Mapping[str, Tensor],
) -> Generator[_Stop, None, None]:
    """A forward pass that stops before the first call of each layer. It has a thread, since a hook cannot yield."""
    stops: SimpleQueue[_Stop | BaseException | None] = SimpleQueue()
    go_on: SimpleQueue[bool] = SimpleQueue()
    reached = set()

    def stop(name: str, _: nn.Module, inputs: tuple[Tensor]) -> None:
        if name not in reached:
            reached.add(name)
            stops.put((name, inputs[0].reshape(-1, inputs[0].shape[-1])))
            if not go_on.get():
                raise GeneratorExit

    def correct(name: str, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return output + linear(inputs[0], corrections[name].to(output)) if name in corrections else output

    @torch.inference_mode()
    def run() -> None:
        try:
            forward(model, clip)
            stops.put(None)
        except BaseException as error:
            stops.put(error)

    for name, layer in linear_layers(model, chosen).items():
        layer.register_forward_pre_hook(partial(stop, name))
        layer.register_forward_hook(partial(correct, name))
    Thread(target=run, daemon=True).start()
    try:
        while (message := stops.get()) is not None:
            if isinstance(message, BaseException):
                raise message
            yield message
            go_on.put(True)
    finally:
        go_on.put(False)
