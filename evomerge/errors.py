"""The errors that users are meant to see."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

from evomerge.printing import printable


class _Shown(Exception):
    """An error for the user. It may quote a file, whose control characters must not reach a terminal."""

    def __str__(self) -> str:
        return printable(super().__str__(), but="\n\t")


class InputError(_Shown):
    """The user's input is wrong. The message names the place and the remedy. Exit status 2."""


class RunError(_Shown):
    """The input was accepted, but the work failed. Exit status 1."""


class Halted(RunError):
    """The machines are at fault, and no candidate. The same command goes on once that is mended."""


def is_disk_full(error: BaseException) -> bool:
    """By its words, which are all that SQLite, safetensors and a study's own program pass on."""
    return any(words in str(error) for words in ("No space left", "Disk quota exceeded", "disk is full"))


def suggest(wrong: str, known: Iterable[str]) -> str:
    """The remedy for a wrong name: the nearest right one, or else all of them."""
    names = sorted(known)
    nearest = get_close_matches(wrong.lower(), names, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Use one of: {', '.join(names)}."


_NO_MEMORY = re.compile("can't allocate memory|out of memory|MemoryError")


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch's allocator for the CPU raises a plain RuntimeError, and a study's command can only print it."""
    return isinstance(error, MemoryError) or bool(_NO_MEMORY.search(str(error)))
