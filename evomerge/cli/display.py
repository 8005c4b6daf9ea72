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
from evomerge.reporting.tables import TextTable, percent
from evomerge.searching.progress import Progress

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


def describe(progress: Progress) -> str:
    limit = f" of {progress.trial_limit}" if progress.trial_limit else ""
    lines = [f"[{_clock(progress.seconds)}] {progress.trials}{limit} trials done; {printable(progress.activity)}"]
    if progress.best is not None:
        base = "" if progress.base is None else f", base {percent(progress.base)}%"
        measure = " disagreement with model labels" if progress.model_labelled else ""
        lines.append(f"best so far {percent(progress.best)}%{measure} on dev{base}")
    elif progress.has_model:
        lines.append("best/ holds trial 0, judged on a sample")
    if progress.estimate is not None and not progress.winner_fixed and progress.estimate != progress.best:
        lines.append(f"working on a merge at about {percent(progress.estimate)}%")
    final = "?" if progress.final_seconds is None else _clock(progress.final_seconds)
    if progress.overtime:
        lines.append(f"past the time limit, finishing what the results need; final scoring adds {final}")
    elif progress.winner_fixed:
        lines.append(f"the winner is fixed; {final} of final scoring left")
    else:
        left = "?" if progress.seconds_left is None else _clock(progress.seconds_left)
        lines.append(f"{left} of search left; final scoring adds {final}")
    return "\n".join(lines)


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(max(0, round(seconds)), 60)
    return f"{minutes}:{seconds:02}" if minutes < 60 else f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
