"""Ctrl-C and SIGTERM, put off until the search is at a point where it can stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from evomerge.store.summary import Summary


class SearchInterrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM stopped a search. `summary` describes what was exported, or is None if nothing was scored."""

    def __init__(self, summary: Summary | None) -> None:
        super().__init__()
        self.summary = summary


@contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """The first only sets the event. A second Ctrl-C interrupts as usual.

    A second SIGTERM does not, since programs such as `timeout` send it both to the process and to its group.
    """
    pressed = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield pressed
        return

    def note(*_: object) -> None:
        pressed.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    previous = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield pressed
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
