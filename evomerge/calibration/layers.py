"""The layers of a PyTorch model that are fitted to audio, and how to see what they receive."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from evomerge.checkpoints.spellings import standard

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
    return {name: layer for name, layer in layers.items() if _is_linear(layer) and id(layer.weight) not in embeddings}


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
def tapped(layer: Any, listener: Callable[[Tensor], None]) -> Iterator[None]:
    """In this block, `listener` gets the layer's input, and the layer reads its weights only after that."""
    if not isinstance(layer, _CONVOLUTIONS):
        with layer.register_forward_pre_hook(lambda _, inputs: listener(inputs[0])):
            yield
        return

    def convolve(given: Tensor, *_: object) -> Tensor:
        listener(given)
        return type(layer)._conv_forward(layer, given, layer.weight, layer.bias)

    # A subclass may transpose its input before it convolves, which a hook would not see.
    vars(layer)["_conv_forward"] = convolve
    try:
        yield
    finally:
        del vars(layer)["_conv_forward"]


def _by_weight(model: nn.Module, chosen: Chosen) -> dict[str, Any]:
    names = checkpoint_names(model)
    named = ((names.get(f"{path}.weight"), module) for path, module in model.named_modules())
    return {name: module for name, module in named if name and chosen(name)}


def _is_linear(layer: nn.Module) -> bool:
    if not isinstance(layer, _CONVOLUTIONS):
        return isinstance(layer, nn.Linear)
    return layer.groups == 1 and set(layer.kernel_size) == set(layer.stride) == {1}
