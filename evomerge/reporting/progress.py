"""A search's progress, in words, and in a notebook's cell."""

import sys
import time
from collections.abc import Callable

from evomerge.printing import printable
from evomerge.reporting.tables import percent
from evomerge.searching.progress import Progress


def notebook_progress() -> Callable[[Progress], None] | None:
    """A listener that rewrites one output of the cell, about once a second. None outside a notebook."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if not hasattr(shell, "kernel"):
        return None
    display = sys.modules["IPython.display"].display
    handle = display({"text/plain": "checking the models and the data"}, raw=True, display_id=True)
    shown = 0.0, ""

    def show(progress: Progress) -> None:
        nonlocal shown
        if time.monotonic() > shown[0] + 1 or progress.activity != shown[1]:
            shown = time.monotonic(), progress.activity
            handle.update({"text/plain": describe(progress)}, raw=True)

    return show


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
