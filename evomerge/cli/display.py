"""What the commands show. Results go to standard output, progress to standard error. No text is read as markup."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from evomerge.printing import printable
from evomerge.reporting.tables import TextTable

_LOG_INTERVAL = 20
"""Seconds between lines when progress goes to a file."""


def _make_printable(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), ()
    return True


logging.getLogger("evomerge").addFilter(_make_printable)


def _console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def print_table(table: TextTable, numeric: bool = True) -> None:
    first, *others = map(printable, table.header)
    columns = [Column(first), *(Column(name, justify="right" if numeric else "left") for name in others)]
    shown = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in table.rows:
        shown.add_row(*map(printable, row))
    console = _console()
    if numeric:  # A wrapped line is better than a figure cut short.
        console.width = max(console.width, console.measure(shown, options=console.options.update_width(10**4)).maximum)
    console.print(printable(table.title), style="bold")
    console.print(shown)
    if table.note:
        console.print(printable(table.note, but="\n"))
    console.print()


@contextmanager
def status_line(first: str) -> Iterator[Callable[[str, object], None]]:
    """Yields `show(text, state)`. A terminal is redrawn; a file gets a line when `state` changes, and now and then."""
    console = _console(stderr=True)
    if console.is_terminal:
        with Live(Text(first), console=console, transient=True, redirect_stdout=False) as live:
            yield lambda text, _: live.update(Text(text))
        return
    last_state = None
    last_time = 0.0

    def log(text: str, state: object) -> None:
        nonlocal last_state, last_time
        if state != last_state or time.monotonic() - last_time > _LOG_INTERVAL:
            console.print(text.replace("\n", " | "), soft_wrap=True)
            last_state = state
            last_time = time.monotonic()

    log(first, first)
    yield log
