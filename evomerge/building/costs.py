"""Estimates of what a merge will take, from a sample of its tensors."""

import math
import re
import time
from collections import defaultdict
from dataclasses import dataclass

from evomerge.merging.merged import MergedCheckpoint
from evomerge.merging.validation import Inspected

_DISK_BYTES_PER_SECOND = 1e8, 2e9
_LIBRARY_BYTES = 3e8
_WORKING_COPIES = 2, 8
"""Of the largest tensor in float32, beside the inputs. The methods differ."""


@dataclass(frozen=True)
class Estimate:
    """A range for the time or the size of something, in `seconds` or `bytes`, and what it is based on."""

    what: str
    low: float
    high: float
    unit: str
    basis: str


def merge_costs(merged: MergedCheckpoint) -> tuple[list[Estimate], str | None]:
    """Computes two layers of each stack, and what lies outside them. Also returns any fault that they show."""
    alike = defaultdict(list)
    for name, info in merged.tensors.items():
        alike[info, re.sub(r"\.\d+\.", ".", name)].append(name)
    sample = Inspected(merged)
    seconds = 0.0
    for names in alike.values():
        # The first counts once, since it may pay for hashing, compiling or a pass over the whole model.
        for name, count in zip(names[:2], (1, len(names) - 1), strict=False):
            started = time.perf_counter()
            sample.read(name)
            seconds += count * (time.perf_counter() - started)
    size = sum(info.nbytes for info in merged.tensors.values())
    slow, fast = (size / pace for pace in _DISK_BYTES_PER_SECOND)
    largest = 4 * max(math.prod(info.shape) for info in merged.tensors.values())
    few, many = _WORKING_COPIES
    memory = [_LIBRARY_BYTES + largest * copies for copies in (few, many + 2 * len(merged.inputs))]
    estimates = [
        Estimate("time to merge", seconds / 2 + fast, seconds * 2 + slow, "seconds", "a sample of tensors, timed here"),
        Estimate("memory", memory[0], memory[1], "bytes", "the largest tensor; mapped files come on top"),
        Estimate("output", size, size, "bytes", "the tensors, unquantised"),
    ]
    failure = sample.failure()
    return estimates, failure and f"the merge will fail validation. In a sample, {failure}"
