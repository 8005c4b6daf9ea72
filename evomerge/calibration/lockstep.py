"""Taking many clips through a PyTorch model together, with a stop before each of some layers.

It needs no knowledge of how the layers are joined. Each clip has a thread, since a hook cannot yield, but only one
runs at a time. No clip is padded, and the weights are read as they are needed, so few are in memory at once.
"""

import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import ExitStack, closing
from copy import deepcopy
from functools import partial
from itertools import zip_longest
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor, nn

from evomerge.calibration.layers import as_rows, checkpoint_names, tapped
from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.errors import InputError

Forward = Callable[[Any, Any], object]
"""Takes a model and a clip."""

Weights = Callable[[str, Tensor], Tensor]
"""Given a checkpoint's name for a tensor, and the model's own tensor, the one to compute with."""

Stop = tuple[str, Sequence[Tensor]]
"""The name of a layer's weight, and each clip's input to the layer as (rows, in)."""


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


class Lockstep:
    """A copy of a model that computes with other weights. The original is not changed."""

    def __init__(self, model: nn.Module, layers: Mapping[str, nn.Module], weights: Weights) -> None:
        """`layers` are those of the original before which it stops."""
        self._model = shallow_copy(model)
        twins = dict(zip(model.modules(), self._model.modules(), strict=True))
        self.layers: Mapping[str, Any] = {name: twins[layer] for name, layer in layers.items()}
        self._weights = weights
        self._read: dict[str, Tensor] = {}
        """The weights that have been read since the last stop."""

        self._thread = threading.local()
        names = checkpoint_names(model)
        for path, module in self._model.named_modules():
            for kind in ("_parameters", "_buffers"):
                own = vars(module)[kind]
                known = {key: names[name] for key in own if (name := f"{path}.{key}".lstrip(".")) in names}
                vars(module)[kind] = _Deferred(own, known, self._weight)

    def stops(self, forward: Forward, clips: Sequence[Any]) -> Generator[Stop, None, None]:
        """One before the first call of each layer. Weights that change during a stop take effect at once."""
        with ExitStack() as stack:
            stack.callback(self.forget)
            for name, layer in self.layers.items():
                stack.enter_context(tapped(layer, partial(self._stop, name)))
            passes = [stack.enter_context(closing(self._pass(forward, clip))) for clip in clips]
            for reached in zip_longest(*passes, fillvalue=("nothing", torch.empty(0))):
                names, inputs = zip(*reached, strict=True)
                self.forget()
                yield agreed(names), inputs
                del reached, inputs
                self.forget()

    def forget(self) -> None:
        """The weights that it has read."""
        self._read.clear()

    def _weight(self, name: str, own: Tensor) -> Tensor:
        if name not in self._read:
            self._read[name] = self._weights(name, own)
        return self._read[name]

    def _stop(self, name: str, given: Tensor) -> None:
        thread = self._thread
        if name not in thread.reached:
            thread.reached.add(name)
            thread.stops.put((name, as_rows(self.layers[name], given)))
            if not thread.go_on.get():
                raise GeneratorExit

    def _pass(self, forward: Forward, clip: Any) -> Generator[tuple[str, Tensor], None, None]:
        stops: SimpleQueue[tuple[str, Tensor] | BaseException | None] = SimpleQueue()
        go_on: SimpleQueue[bool] = SimpleQueue()

        @torch.inference_mode()
        def run() -> None:
            vars(self._thread).update(reached=set(), stops=stops, go_on=go_on)
            try:
                forward(self._model, clip)
                stops.put(None)
            except BaseException as error:
                stops.put(error)

        threading.Thread(target=run, daemon=True).start()
        try:
            while (message := stops.get()) is not None:
                if isinstance(message, BaseException):
                    raise message
                yield message
                del message
                go_on.put(True)
        finally:
            go_on.put(False)


def agreed(names: Sequence[str]) -> str:
    """The layer that all have reached."""
    if len(set(names)) > 1:
        differing = " and ".join(sorted(set(names)))
        raise InputError(f"every clip must pass the same layers, but they reached {differing} at once.")
    return names[0]
