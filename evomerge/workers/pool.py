"""The interface to workers, wherever they are. A pool only runs tasks, and tries those that fail again."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

from evomerge.errors import Failure
from evomerge.workers.retries import Attempts, Fault
from evomerge.workers.tasks import Done, Task


class Prospect(IntEnum):
    """Work that is not due, in the order in which it is begun. A race that goes on holds up its whole round."""

    LIKELY = 1
    NEXT_ROUND = 2
    POSSIBLE = 3


@dataclass(eq=False)
class Job:
    """A task that a pool has been given, and what has come of it."""

    task: Task
    is_due: bool
    """False for work that may not be needed. Only a worker that would else be idle begins it."""

    prospect: Prospect = Prospect.POSSIBLE
    attempts: Attempts | None = None
    done: bool = False
    failure: Failure | None = None
    result: Any = None
    seconds: float = 0.0
    was_warm: bool = False
    """A worker's first task also pays for making the model, and so says little about the pace."""

    @property
    def has_ended(self) -> bool:
        return self.done or self.failure is not None


class Pool(ABC):
    """Workers that run tasks. They start when the first task is awaited, so a finished run opens without them."""

    has_started: bool = False
    size: int = 0
    """The number of workers. Zero until they have started."""

    lanes: int = 0
    """How many things they can do at once: their threads, or on GPUs their number."""

    is_waiting: bool = False
    """Whether there is work, and no worker is ready for it."""

    def __init__(self) -> None:
        self._queue: list[Job] = []
        self._at_once = math.inf
        self._last_fitted: int | None = None
        """How many clips memory held after it last ran out."""

    def submit(self, task: Task, is_due: bool = True) -> Job:
        self._queue.append(job := Job(task, is_due))
        return job

    @abstractmethod
    def wait(self) -> None:
        """Let the work go on for a moment. Jobs end only in here."""

    def cancel(self, jobs: Collection[Job]) -> None:
        self._queue = [job for job in self._queue if job not in jobs]

    @abstractmethod
    def close(self) -> None: ...

    def run(self, tasks: Iterable[Task], tick: Callable[[], None]) -> Iterator[Job]:
        """Yield each task's job as it ends. A task is drawn only when a worker is free, and `tick` may raise."""
        waiting = iter(tasks)
        jobs: list[Job] = []
        try:
            while True:
                task = next(waiting, None) if len(jobs) < max(1, self.size) else None
                if not (task or jobs):
                    return
                tick()
                if task:
                    jobs.append(self.submit(task))
                else:
                    self.wait()
                for job in [job for job in jobs if job.has_ended]:
                    jobs.remove(job)
                    yield job
        finally:
            self.cancel(jobs)

    def _begin(self, job: Job) -> Task:
        """The job's task, with no more clips at once than memory is known to hold."""
        self._queue.remove(job)
        clips = len(job.task.clips)
        job.attempts = job.attempts or Attempts(int(min(clips, self._at_once)))
        is_cut = job.attempts.at_once < clips or (not clips and job.attempts.strikes)
        return replace(job.task, at_once=max(1, job.attempts.at_once) if is_cut else None)

    def _succeed(self, job: Job, done: Done, was_warm: bool) -> None:
        job.done = True
        job.result, job.seconds = done
        job.was_warm = was_warm
        if job.task.clips and job.attempts and job.attempts.ran_out:
            if self._last_fitted:  # Once may be another program's doing.
                self._at_once = max(self._last_fitted, job.attempts.at_once)
            self._last_fitted = job.attempts.at_once

    def _fail(self, job: Job, fault: Fault, failure: Failure) -> None:
        if job.attempts and job.attempts.allow_another(fault):
            self._queue.insert(0, job)
        else:
            job.failure = failure
