"""Taking many clips through a PyTorch model together, without padding and with no knowledge of how it is built.

Each clip has a thread, since a hook cannot yield, but only one runs at a time. They wait for each other at each linear
layer, which is then computed for all their rows at once. On a CPU that is twice as fast as for one short clip.
"""

import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

import torch
from torch import Tensor

from evomerge.calibration.layers import as_rows, computed_together, tapped
from evomerge.errors import InputError
from evomerge.tensors.threads import fixed_order

Stop = tuple[str, Sequence[Tensor]]
"""The name of a layer, and each clip's input to it as (rows, in)."""

_Result = TypeVar("_Result")


class _Pass(threading.Thread):
    """One clip's way through the model. It runs only while its maker waits for it."""

    def __init__(self, work: Callable[[], object]) -> None:
        super().__init__(daemon=True)
        self._work = work
        self._replies: SimpleQueue[Tensor | GeneratorExit | None] = SimpleQueue()
        self._paused: SimpleQueue[BaseException | None] = SimpleQueue()
        self.layer: str | None = None
        """That at which it waits, with the input `given`. None once it has its `result`."""

    def begin(self) -> None:
        with fixed_order():  # A thread keeps the setting of its start, and needs no team of its own.
            self.start()
            self._wait()

    def resume(self, output: Tensor | None) -> None:
        """Without an output, the layer computes its own."""
        self._replies.put(output)
        self._wait()

    def abandon(self) -> None:
        self._replies.put(GeneratorExit())

    def run(self) -> None:
        torch.get_num_threads()
        failure = None
        try:
            with torch.inference_mode():
                self.result = self._work()
        except BaseException as error:
            failure = error
        self.layer = None
        self._paused.put(failure)

    def pause(self, layer: str, given: Tensor) -> Tensor | None:
        self.layer, self.given = layer, given
        self._paused.put(None)
        reply = self._replies.get()
        del self.given
        if isinstance(reply, GeneratorExit):
            raise reply
        return reply

    def _wait(self) -> None:
        if failure := self._paused.get():
            raise failure


def stops(layers: Mapping[str, Any], passes: Sequence[Callable[[], object]]) -> Generator[Stop, None, None]:
    """One before the first call of each layer, which every pass must reach next. Weights may change during a stop."""
    threads = list(map(_Pass, passes))
    for name in _advancing(layers, threads):
        agreed([thread.layer or "nothing" for thread in threads])
        yield name, [as_rows(layers[name], thread.given) for thread in threads]


def together(layers: Mapping[str, Any], passes: Sequence[Callable[[], _Result]]) -> list[_Result]:
    """What each pass returns."""
    threads = list(map(_Pass, passes))
    for _ in _advancing(layers, threads):
        pass
    return [thread.result for thread in threads]  # type: ignore[misc]


def agreed(names: Sequence[str]) -> str:
    """The layer that all have reached."""
    if len(set(names)) > 1:
        differing = " and ".join(sorted(set(names)))
        raise InputError(f"every clip must pass the same layers, but they reached {differing} at once.")
    return names[0]


def _advancing(layers: Mapping[str, Any], threads: Sequence[_Pass]) -> Generator[str, None, None]:
    """Yields before the first call of each layer. A pass that calls an earlier layer again catches up first."""
    called = set()
    with ExitStack() as stack:
        for name, layer in layers.items():
            stack.enter_context(tapped(layer, partial(_pause, name)))
        for thread in threads:
            stack.callback(thread.abandon)
            thread.begin()
        while waiting := [thread.layer for thread in threads if thread.layer]:
            name = next((one for one in waiting if one in called), waiting[0])
            if name not in called:
                called.add(name)
                yield name
            group = [thread for thread in threads if thread.layer == name]
            outputs = computed_together(layers[name], [thread.given for thread in group])
            for thread in group:
                thread.resume(outputs.pop(0))


def _pause(layer: str, given: Tensor) -> Tensor | None:
    thread = threading.current_thread()
    return thread.pause(layer, given) if isinstance(thread, _Pass) else None
