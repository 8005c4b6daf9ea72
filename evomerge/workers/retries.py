"""When a batch counts as hung, and how often and in what size a failed one is tried again."""

from dataclasses import dataclass
from enum import Enum

from evomerge.workers.worker import Task, Transcribe

_LEAST_SECONDS, _SECONDS_PER_GB = 600, 600
_SLOWEST = 20
"""A task may take so many times as long as any of its kind has."""

_LONG_TASKS = 10
"""Calibration and the refit get so many times a batch's seconds."""


class Fault(Enum):
    RAISED = "raised"
    HUNG = "hung"
    DIED = "died"
    OUT_OF_MEMORY = "out of memory"


_MOST_STRIKES = 4
_STRIKES = {Fault.RAISED: 2, Fault.HUNG: 2, Fault.DIED: 1, Fault.OUT_OF_MEMORY: 2}
"""A death is seldom the candidate's doing, so it counts for less."""


@dataclass
class Attempts:
    """Those of one batch."""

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


class Patience:
    def __init__(self, seconds: float | None, model_bytes: int, own_limit: float) -> None:
        """`seconds` are the study's, for a batch. `own_limit` is that of an evaluator which has one."""
        self._fixed = seconds
        self._least = _LEAST_SECONDS + _SECONDS_PER_GB * model_bytes / 1e9 + own_limit
        self._longest: dict[type, float] = {}

    def seconds_for(self, task: Task) -> float:
        factor = 1 if isinstance(task, Transcribe) else _LONG_TASKS
        if self._fixed:
            return factor * self._fixed
        return max(factor * self._least, _SLOWEST * self._longest.get(type(task), 0))

    def note(self, task: Task, seconds: float) -> None:
        self._longest[type(task)] = max(seconds, self._longest.get(type(task), 0))
