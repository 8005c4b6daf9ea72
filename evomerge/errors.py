"""The errors that users are meant to see."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(Exception):
    """The user's input is wrong. The message names the place and the remedy. Exit status 2."""


class RunError(Exception):
    """The input was accepted, but the work failed. Exit status 1."""


def is_disk_full(error: BaseException) -> bool:
    """By its words, which are all that SQLite, safetensors and a study's own program pass on."""
    return any(words in str(error) for words in ("No space left", "Disk quota exceeded", "disk is full"))


def suggest(wrong: str, known: Iterable[str]) -> str:
    """The remedy for a wrong name: the nearest right one, or else all of them."""
    names = sorted(known)
    nearest = get_close_matches(wrong.lower(), names, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Use one of: {', '.join(names)}."
