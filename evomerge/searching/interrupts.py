"""Ctrl-C, put off until the search is at a point where it can stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from evomerge.store.summary import Summary


class SearchInterrupted(KeyboardInterrupt):
    """Ctrl-C stopped a search. `summary` describes what was exported, or is None if nothing was scored yet."""

    def __init__(self, summary: Summary | None) -> None:
        super().__init__()
        self.summary = summary


@contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """The first Ctrl-C only sets the event. A second one interrupts as usual."""
    pressed = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield pressed
        return

    def note(*_: object) -> None:
        pressed.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    previous = signal.signal(signal.SIGINT, note)
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, previous)
