"""The errors that users are meant to see."""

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


class Discarded(InputError):
    """The fault lies in a candidate's weights, and not in the machine that was to decode with them."""


class Halted(RunError):
    """The machines are at fault, and no candidate. The same command goes on once that is mended."""


Failure = InputError | RunError
"""Why a task or a candidate has failed."""


def is_disk_full(error: BaseException) -> bool:
    """By its words, which are all that SQLite, safetensors and a study's own program pass on."""
    return any(words in str(error) for words in ("No space left", "Disk quota exceeded", "disk is full"))


def suggest(wrong: str, known: Iterable[str]) -> str:
    """The remedy for a wrong name: the nearest right one, or else all of them."""
    names = sorted(known)
    nearest = get_close_matches(wrong.lower(), names, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Use one of: {', '.join(names)}."
