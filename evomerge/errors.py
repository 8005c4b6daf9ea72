"""The errors that users are meant to see."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

from evomerge.printing import printable

_NO_MEMORY = re.compile(
    "can(not|'t) allocate memory|out[ _]of[ _]memory|MemoryError|_STATUS_ALLOC_FAILED|_ALLOCATION_FAILED|"
    "CUFFT_ALLOC_FAILED|cudaErrorMemoryAllocation|std::bad_alloc",
    re.IGNORECASE,
)
MEMORY_REMEDY = "End other programs that use it, or take a larger machine. If it is a GPU's, --device cpu does without."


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


def is_out_of_memory(error: BaseException) -> bool:
    """By its words: PyTorch's allocator for the CPU and CUDA's libraries raise a plain RuntimeError, and a study's
    command can only print it."""
    return isinstance(error, MemoryError) or bool(_NO_MEMORY.search(str(error)))


def suggest(wrong: str, known: Iterable[str]) -> str:
    """The remedy for a wrong name: the nearest right one, or else all of them."""
    names = sorted(known)
    nearest = get_close_matches(wrong.lower(), names, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Use one of: {', '.join(names)}."
