"""The layers of a PyTorch model that are fitted to audio, and how to see what they receive."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from evomerge.checkpoints.spellings import standard
from evomerge.tensors.products import linear

Chosen = Callable[[str], bool]
"""Given a checkpoint's name for a layer's weight, whether the layer is wanted."""

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d)


def checkpoint_names(model: nn.Module) -> Mapping[str, str]:
    """What a checkpoint calls each tensor. A model whose files use other names has an attribute of this name."""
    return getattr(model, "checkpoint_names", None) or standard(model.state_dict(keep_vars=True))


def linear_layers(model: nn.Module, chosen: Chosen) -> dict[str, Any]:
    """With the pointwise convolutions, by the name of the weight. One that is tied to an embedding is left out."""
    embeddings = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    layers = _by_weight(model, chosen)
    return {
        name: layer for name, layer in layers.items() if is_linear_layer(layer) and id(layer.weight) not in embeddings
    }


def batch_norms(model: nn.Module, chosen: Chosen) -> dict[str, Any]:
    """Those that have running statistics, by the name of the weight."""
    layers = _by_weight(model, chosen)
    return {
        name: layer for name, layer in layers.items() if isinstance(layer, _BatchNorm) and layer.track_running_stats
    }


def as_rows(layer: nn.Module, given: Tensor) -> Tensor:
    """A layer's input as (rows, in)."""
    channels_last = given if isinstance(layer, nn.Linear) else given.movedim(1, -1)
    return channels_last.reshape(-1, channels_last.shape[-1])


@contextmanager
def tapped(layer: Any, listener: Callable[[Tensor], Tensor | None]) -> Iterator[None]:
    """In this block, `listener` gets the layer's input before the layer reads its weights. It may give the output."""
    # A convolution's subclass may transpose its input in `forward`.
    convolves = isinstance(layer, _CONVOLUTIONS)
    method = "_conv_forward" if convolves else "forward"
    own, earlier = getattr(layer, method), vars(layer).get(method)

    def call(given: Tensor, *others: object) -> Tensor:
        if (output := listener(given)) is not None:
            return output
        return own(given, *((layer.weight, layer.bias) if convolves else others))

    vars(layer)[method] = call
    try:
        yield
    finally:
        del vars(layer)[method]
        if earlier:
            vars(layer)[method] = earlier


@torch.inference_mode()
def computed_together(layer: Any, inputs: Sequence[Tensor]) -> list[Tensor | None]:
    """The layer's outputs, by one product. They are None if it does more than that product."""
    convolves = isinstance(layer, _CONVOLUTIONS) and is_linear_layer(layer) and set(layer.padding) == {0}
    if not (convolves or type(layer) is nn.Linear):
        return [None] * len(inputs)
    rows = [as_rows(layer, given) for given in inputs]
    outputs = linear(torch.cat(rows), layer.weight.flatten(1), layer.bias).split(list(map(len, rows)))

    def shaped(output: Tensor, given: Tensor) -> Tensor:
        if convolves:
            return output.view(len(given), *given.shape[2:], output.shape[1]).movedim(-1, 1).contiguous()
        return output.view(*given.shape[:-1], output.shape[1])

    return list(map(shaped, outputs, inputs))


def _by_weight(model: nn.Module, chosen: Chosen) -> dict[str, Any]:
    names = checkpoint_names(model)
    named = ((names.get(f"{path}.weight"), module) for path, module in model.named_modules())
    return {name: module for name, module in named if name and chosen(name)}


def is_linear_layer(layer: nn.Module) -> bool:
    if not isinstance(layer, _CONVOLUTIONS):
        return isinstance(layer, nn.Linear)
    return layer.groups == 1 and set(layer.kernel_size) == set(layer.stride) == {1}
