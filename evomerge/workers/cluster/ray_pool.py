"""The pool whose workers are Ray actors."""

import logging
import time
from collections import Counter
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from evomerge.errors import Failure, RunError
from evomerge.workers.cluster.nodes import Cluster, WorkerSlot
from evomerge.workers.cluster.ray_start import is_running, running_ray
from evomerge.workers.pool import Job, Pool
from evomerge.workers.retries import Fault, Timeouts, diagnose
from evomerge.workers.worker import WorkerConfig

_WAIT_SECONDS = 0.25


@dataclass
class _RunningJob:
    """A job that an actor is working on."""

    job: Job
    actor: Any
    answer: Any
    """Ray's reference to it."""

    since: float
    is_cancelled: bool = False


class RayPool(Pool):
    """Shares jobs out among actors, and replaces an actor that dies or hangs."""

    def __init__(self, config: WorkerConfig, workers: int | None, address: str | None, timeout: float | None) -> None:
        """`address` is that of a cluster, and `timeout` the seconds after which a batch counts as hung."""
        super().__init__()
        self._config = config
        self._wanted = workers
        self._address = address
        self._timeouts = Timeouts(timeout, config.model_bytes, config.evaluator.time_limit)
        self._stack = ExitStack()
        self._running: dict[WorkerSlot, _RunningJob] = {}

    def wait(self) -> None:
        if not self.has_started:
            self._start()
        cluster = self._cluster
        cluster.tend(self._resting())
        size_before = self.size
        self.size = len(cluster.slots)
        self.lanes = cluster.lanes
        self._dispatch()
        self.is_waiting = not (self._running or any(slot.is_ready for slot in cluster.slots))
        if self.size <= size_before:  # Else the caller may have work for the new workers.
            self._collect()

    def cancel(self, jobs: Collection[Job]) -> None:
        super().cancel(jobs)
        for slot, running in list(self._running.items()):
            running.is_cancelled |= running.job in jobs
            if running.is_cancelled and running.job.task.is_long:
                self._cluster.replace(slot)
                del self._running[slot]

    def close(self) -> None:
        self._stack.close()

    def _start(self) -> None:
        is_private = not (self._address or is_running())
        self._ray = self._stack.enter_context(running_ray(self._address))
        self._cluster = Cluster(self._ray, self._config, self._wanted, is_private)
        self._stack.callback(self._cluster.close)
        self.has_started = True

    def _resting(self) -> list[WorkerSlot]:
        """Idle workers make way for a task that takes their machine, and are started again after it."""
        taken = [slot.node for slot, running in self._running.items() if running.job.task.takes_the_machine]
        return [slot for node in taken for slot in node.slots if slot not in self._running]

    def _dispatch(self) -> None:
        idle = [slot for slot in self._cluster.slots if slot.is_ready and slot not in self._running]
        due = {job.task.model for job in self._queue if job.is_due}
        for slot in sorted(idle, key=lambda slot: slot.model not in due):
            if self._queue and self._cluster.can_take(slot, (job := self._next_for(slot)).task):
                slot.model = job.task.model
                answer = self._cluster.send(slot, self._begin(job))
                self._running[slot] = _RunningJob(job, slot.actor, answer, time.monotonic())

    def _next_for(self, slot: WorkerSlot) -> Job:
        """A worker stays with the model that it has built, then takes a new one, then helps another worker, and last
        works ahead."""
        built = {other.model for other in self._cluster.slots}
        backlogs = Counter(job.task.model for job in self._queue if job.is_due and job.task.model in built)

        def rank(job: Job) -> tuple[int, bool, bool, int]:
            model = job.task.model
            return 0 if job.is_due else job.prospect, model != slot.model, model in built, -backlogs[model]

        return min(self._queue, key=rank)

    def _collect(self) -> None:
        answers = [running.answer for running in self._running.values()]
        starting = [slot.starting for slot in self._cluster.slots if slot.starting and slot.node.has_files]
        if answers or starting:
            self._ray.wait([*answers, *starting], timeout=_WAIT_SECONDS)
        else:
            time.sleep(_WAIT_SECONDS / 5)
        self._cluster.check_home()  # Before any job is blamed.
        ready = self._ray.wait(answers, num_returns=len(answers), timeout=0)[0] if answers else []
        for slot, running in list(self._running.items()):
            allowed = self._timeouts.seconds_for(running.job.task)
            if running.actor is not slot.actor:
                self._recover(slot, running, Fault.DIED, RunError("its node has left"))
            elif running.answer in ready:
                self._receive(slot, running)
            elif time.monotonic() - running.since > allowed:
                late = f"a worker gave no answer in {allowed:.0f} s. If it needs longer, raise `search.timeout`"
                self._recover(slot, running, Fault.HUNG, RunError(late))

    def _receive(self, slot: WorkerSlot, running: _RunningJob) -> None:
        del self._running[slot]
        exceptions = self._ray.exceptions
        try:
            done = self._ray.get(running.answer)
            self._cluster.collect(slot, running.job.task)
        except exceptions.RayTaskError as error:
            fault, failure = diagnose(error.cause)
            # A worker has freed what it can. Only a new one can do more for a batch that cannot shrink.
            can_shrink = bool(running.job.attempts and running.job.attempts.at_once > 1)
            return self._recover(slot, running, fault, failure, is_sound=fault is Fault.RAISED or can_shrink)
        except exceptions.OutOfMemoryError:
            return self._recover(slot, running, Fault.OUT_OF_MEMORY, RunError("Ray ended a worker for want of memory"))
        except exceptions.RayError:
            return self._recover(slot, running, Fault.DIED, RunError("a worker died, perhaps for want of memory"))
        self._timeouts.note(running.job.task, done.seconds)
        self._succeed(running.job, done, slot.is_warm)
        slot.is_warm = True

    def _recover(
        self, slot: WorkerSlot, running: _RunningJob, fault: Fault, failure: Failure, is_sound: bool = False
    ) -> None:
        self._running.pop(slot, None)
        if not is_sound and running.actor is slot.actor:
            self._cluster.replace(slot)
            logging.getLogger("evomerge").warning(f"A worker is replaced: {str(failure).rstrip('.')}.")
        if not running.is_cancelled:
            self._fail(running.job, fault, failure)
