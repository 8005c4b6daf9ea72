"""Staying responsive during long work: Ctrl-C and SIGTERM, progress, and time limits."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from evomerge.store.summary import Summary


class SearchInterrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM stopped a search. `summary` describes the best so far, or is None if none is known yet."""

    def __init__(self, summary: Summary | None) -> None:
        super().__init__()
        self.summary = summary


class Monitor:
    """Whatever waits for workers calls `tick` a few times a second. That is where a run reports, and may be stopped."""

    def __init__(self) -> None:
        self.activity = "calibrating"
        self._is_interrupted = False
        self._callbacks: list[Callable[[], None]] = []

    def tick(self) -> None:
        if self._is_interrupted:
            raise SearchInterrupted(None)
        for callback in self._callbacks:
            callback()

    @contextmanager
    def calling(self, callback: Callable[[], None]) -> Iterator[None]:
        """At every tick meanwhile. It may raise, to abandon the work that is under way."""
        self._callbacks.append(callback)
        try:
            yield
        finally:
            self._callbacks.pop()

    @contextmanager
    def deferring_interrupts(self) -> Iterator[None]:
        """Until the next tick. A second Ctrl-C interrupts as usual.

        A second SIGTERM does not, since programs such as `timeout` send it both to the process and to its group.
        """

        def note(*_: object) -> None:
            self._is_interrupted = True
            signal.signal(signal.SIGINT, signal.default_int_handler)

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
