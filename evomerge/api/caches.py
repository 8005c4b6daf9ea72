"""What is kept between commands, and removing it."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from evomerge.errors import InputError
from evomerge.reporting.page import write_report
from evomerge.store.cache import Cache, CacheEntry
from evomerge.store.forgetting import forget, forgotten_sets, kept_copies
from evomerge.store.run_folder import RunFolder


@dataclass(frozen=True)
class Cleared:
    """What `clear_cache` has removed, and the copies of results or data that it has left for the user to judge."""

    entries: list[CacheEntry]
    transcripts: dict[Path, int]
    """By run folder."""

    copies: list[Path]


def list_cache() -> list[CacheEntry]:
    """The entries of this machine's cache."""
    return Cache().entries()


def clear_cache(data: str | Path | None = None, *, runs: str | Path | Sequence[str | Path] = ()) -> Cleared:
    """Remove what was computed from the data sets at or under `data`, or without it all that is cached.

    Their transcripts are also removed from the folders of `runs`, which keep their figures and models.
    """
    if data == "":
        raise InputError("the name of the data set is empty. Give its path, or leave it out to remove everything.")
    place = None if data is None else Path(data).expanduser()
    folders = [RunFolder(Path(run)) for run in dict.fromkeys([runs] if isinstance(runs, str | Path) else runs)]
    chosen = [forgotten_sets(folder, place) for folder in folders]
    cache = Cache()
    if place and not os.path.lexists(place):
        pairs = [(folder.record().sets, is_forgotten) for folder, is_forgotten in zip(folders, chosen, strict=True)]
        is_in_a_run = any(test(split, name) for sets, test in pairs for split in sets for name in sets[split])
        if not (is_in_a_run or any(entry.is_from(place) for entry in cache.entries())):
            raise InputError(f"there is no '{data}', and nothing is kept for it. `evomerge cache` lists the paths.")
    transcripts = {}
    with ExitStack() as locks:
        for folder in folders:
            locks.enter_context(folder.locked())
        for folder, is_forgotten in zip(folders, chosen, strict=True):
            folder.begin_ledger()
            transcripts[folder.path] = forget(folder, is_forgotten)
            if folder.report.exists():
                write_report(folder)
    return Cleared(cache.clear(place), transcripts, [copy for folder in folders for copy in kept_copies(folder)])
