"""When a batch counts as hung, and how often and in what size a failed one is tried again."""

from dataclasses import dataclass
from enum import Enum

from evomerge.errors import MEMORY_REMEDY, Failure, Halted, RunError, is_disk_full, is_out_of_memory
from evomerge.workers.tasks import Task

_LEAST_SECONDS = 600
_SECONDS_PER_GB = 600
_SLOWEST = 20
"""A task may take so many times as long as any of its kind has."""

_LONG_TASKS = 10
"""Calibration and the refit get so many times a batch's seconds."""


class Fault(Enum):
    """How an attempt at a task went wrong."""

    RAISED = "raised"
    HUNG = "hung"
    DIED = "died"
    OUT_OF_MEMORY = "out of memory"


_MOST_STRIKES = 4
_STRIKES = {Fault.RAISED: 2, Fault.HUNG: 2, Fault.DIED: 1, Fault.OUT_OF_MEMORY: 2}
"""A death is seldom the candidate's doing, so it counts for less."""


def diagnose(error: Exception) -> tuple[Fault, Failure]:
    """What an exception in a task amounts to. A full disk is no task's fault, and halts the work."""
    if is_disk_full(error):
        raise Halted(str(error)) from None
    failure = error if isinstance(error, Failure) else RunError(f"{type(error).__name__}: {error}")
    if is_out_of_memory(error):
        return Fault.OUT_OF_MEMORY, RunError(f"memory ran out, even in the smallest steps ({failure}). {MEMORY_REMEDY}")
    return Fault.RAISED, failure


@dataclass
class Attempts:
    """The attempts at one task so far."""

    at_once: int
    """How many of its clips are decoded together."""

    strikes: int = 0
    ran_out: bool = False

    def allow_another(self, fault: Fault) -> bool:
        self.ran_out |= fault is Fault.OUT_OF_MEMORY
        if fault is Fault.OUT_OF_MEMORY and self.at_once > 1:
            self.at_once //= 2
            return True
        if fault is Fault.DIED and self.strikes:  # The system's own killer gives no reason.
            self.at_once = max(1, self.at_once // 2)
        self.strikes += _STRIKES[fault]
        return self.strikes < _MOST_STRIKES


class Timeouts:
    """How long a worker may take over a task."""

    def __init__(self, seconds: float | None, model_bytes: int, own_limit: float) -> None:
        """`seconds` are the study's, for a batch. `own_limit` is that of an evaluator which has one."""
        self._fixed = seconds
        self._least = _LEAST_SECONDS + _SECONDS_PER_GB * model_bytes / 1e9 + own_limit
        self._longest: dict[type, float] = {}

    def seconds_for(self, task: Task) -> float:
        factor = _LONG_TASKS if task.is_long else 1
        if self._fixed:
            return factor * self._fixed
        return max(factor * self._least, _SLOWEST * self._longest.get(type(task), 0))

    def note(self, task: Task, seconds: float) -> None:
        self._longest[type(task)] = max(seconds, self._longest.get(type(task), 0))
