"""Copies of a PyTorch model that hold no weights of their own."""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from copy import deepcopy
from functools import partial
from typing import Any

from torch import Tensor, nn

from evomerge.calibration.layers import checkpoint_names
from evomerge.calibration.lockstep import Stop, stops
from evomerge.checkpoints.checkpoint import Checkpoint

Forward = Callable[[Any, Any], object]
"""Takes a model and a clip."""

Weights = Callable[[str, Tensor], Tensor]
"""Given a checkpoint's name for a tensor, and the model's own tensor, the one to compute with."""


def shallow_copy(model: nn.Module) -> Any:
    """It shares the model's tensors. Its hooks and other attributes are its own, so another thread can run it."""
    attributes = [value for module in model.modules() for value in vars(module).values() if isinstance(value, Tensor)]
    return deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers(), *attributes)})


def weights_of(checkpoint: Checkpoint, model: nn.Module) -> Weights:
    """A tensor that the checkpoint has under none of its tied names stays the model's."""
    state, known = model.state_dict(keep_vars=True), set(checkpoint.names)
    tied = {id(state[own]): name for own, name in checkpoint_names(model).items() if name in known}

    def read(name: str, own: Tensor) -> Tensor:
        found = name if name in known else tied.get(id(own))
        return checkpoint.read_on(found, own.device).to(own.dtype) if found else own

    return read


class _Deferred(dict[str, Any]):
    """A module's parameters or buffers, of which some are exchanged whenever the module asks for them."""

    def __init__(self, own: Mapping[str, Any], names: Mapping[str, str], weights: Weights) -> None:
        super().__init__(own)
        self._names = names
        self._weights = weights

    def __getitem__(self, key: str) -> Any:
        own = super().__getitem__(key)
        return self._weights(self._names[key], own) if key in self._names else own


class Reweighted:
    """A copy of a model that computes with other weights, which it reads as it comes to them."""

    def __init__(self, model: nn.Module, layers: Mapping[str, nn.Module], weights: Weights) -> None:
        """`layers` are those of the original before which it stops."""
        self._model = shallow_copy(model)
        twins = dict(zip(model.modules(), self._model.modules(), strict=True))
        self.layers: Mapping[str, Any] = {name: twins[layer] for name, layer in layers.items()}
        self._weights = weights
        self._read: dict[str, Tensor] = {}
        """The weights that have been read since the last stop."""

        names = checkpoint_names(model)
        for path, module in self._model.named_modules():
            for kind in ("_parameters", "_buffers"):
                own = vars(module)[kind]
                known = {key: names[name] for key in own if (name := f"{path}.{key}".lstrip(".")) in names}
                vars(module)[kind] = _Deferred(own, known, self._weight)

    def stops(self, forward: Forward, clips: Sequence[Any]) -> Generator[Stop, None, None]:
        """Weights that change during a stop take effect at once."""
        with closing(stops(self.layers, [partial(forward, self._model, clip) for clip in clips])) as each:
            for stop in each:
                self.forget()
                yield stop
                del stop
                self.forget()
        self.forget()

    def forget(self) -> None:
        """The weights that it has read."""
        self._read.clear()

    def _weight(self, name: str, own: Tensor) -> Tensor:
        if name not in self._read:
            self._read[name] = self._weights(name, own)
        return self._read[name]
