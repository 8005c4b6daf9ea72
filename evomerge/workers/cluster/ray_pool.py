"""The sharing out of work among the actors."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from evomerge.errors import Halted, InputError, RunError, is_disk_full, is_out_of_memory
from evomerge.evaluation.evaluator import Transcript
from evomerge.workers.cluster.nodes import Fleet, Seat
from evomerge.workers.cluster.ray_start import is_running, running_ray
from evomerge.workers.retries import Attempts, Fault, Patience
from evomerge.workers.worker import Correct, Done, Task, Transcribe, WorkerConfig

_TICK_SECONDS = 0.25
_FEW_WORKERS = 4
"""So many are seldom idle, and would only get in each other's way with work that may not be needed."""


@dataclass(eq=False)
class Batch:
    task: Task
    transcripts: list[Transcript] | None = None
    attempts: Attempts | None = None
    begun: bool = False

    @property
    def exact_utterances(self) -> int:
        return len(self.task.prepared) if isinstance(self.task, Transcribe) and not self.task.proxy else 0


class Job:
    """Work with one model, in stages. The next stage is asked for once every batch of the last has its transcripts."""

    def __init__(self, stages: Iterator[Sequence[Batch]], foreseen: Collection[Batch] = ()) -> None:
        """`foreseen` is kept up to date with the batches that the next stage will have, if there is one."""
        self.error: InputError | RunError | None = None
        self.batches: Sequence[Batch] = ()
        self.waiting: deque[Batch] = deque()
        self._stages, self._foreseen = stages, foreseen
        self.advance()

    @property
    def unfinished(self) -> list[Batch]:
        """Empty only when the job has ended."""
        return [] if self.error else [batch for batch in self.batches if batch.transcripts is None]

    @property
    def spare(self) -> Batch | None:
        """For a worker that would else be idle."""
        return next((batch for batch in self._foreseen if not batch.begun), None) if self.unfinished else None

    def advance(self) -> None:
        while not (self.error or self.unfinished):
            self.batches = next(filter(None, self._stages), ())
            self.waiting = deque(batch for batch in self.batches if not batch.begun)
            if not self.batches:
                return


@dataclass(frozen=True)
class _Errand:
    """A batch that an actor is working on."""

    job: Job
    batch: Batch
    actor: Any
    promise: Any
    since: float


class WorkerPool:
    """Starts Ray when the first batch is due, so that a finished run opens without it."""

    def __init__(
        self, equipment: WorkerConfig, workers: int | None, address: str | None = None, timeout: float | None = None
    ) -> None:
        """`address` is that of a cluster, and `timeout` the seconds after which a batch counts as hung."""
        self._equipment, self._wanted, self._address, self._timeout = equipment, workers, address, timeout
        self._stack = ExitStack()
        self._fleet: Fleet | None = None
        self._jobs: list[Job] = []
        self._errands: dict[Seat, _Errand] = {}
        self._built: dict[Seat, Job] = {}
        """Whose weights each holds."""

        self._at_once = math.inf
        self._cramped: list[int] = []
        """How many clips memory held, each time that it had run out. Once may be another program's doing."""

        self._timed_seconds, self._timed_utterances = 0.0, 0
        self.exact_utterances_done = 0

    @property
    def has_worked(self) -> bool:
        return bool(self._fleet)

    @property
    def lanes(self) -> int:
        """How many things the workers can do at once. Zero until they have started."""
        return self._fleet.lanes if self._fleet else 0

    @property
    def works_ahead(self) -> bool:
        return bool(self._fleet and len(self._fleet.seats) > _FEW_WORKERS)

    @property
    def is_waiting(self) -> bool:
        """For a worker to start, or for a node."""
        return bool(self._fleet and self._jobs and not self._errands and not any(s.is_ready for s in self._fleet.seats))

    @property
    def backlog(self) -> int:
        """Utterances that are due at full fidelity."""
        return sum(batch.exact_utterances for job in self._jobs for batch in job.unfinished)

    @property
    def seconds_per_utterance(self) -> float | None:
        """At full fidelity, with all workers busy, building included."""
        if not (self._fleet and self._timed_utterances):
            return None
        return self._timed_seconds / self._timed_utterances / max(1, len(self._fleet.seats))

    def run(self, jobs: Iterator[Job], tick: Callable[[], None]) -> Iterator[Job]:
        """Yield each job as it ends. The next is drawn only when a worker is free for it.

        `tick` is called a few times a second, and may raise to abandon the jobs under way.
        """
        try:
            while True:
                tick()
                if not self._jobs and not self._draw(jobs):
                    return
                if all(job.unfinished for job in self._jobs):
                    fleet = self._fleet or self._start()
                    self._dispatch(fleet, jobs)
                    self._collect(fleet)
                for job in [job for job in self._jobs if not job.unfinished]:
                    self._jobs.remove(job)
                    yield job
        finally:
            self._jobs.clear()
            for seat, errand in list(self._errands.items()):
                if self._fleet and isinstance(errand.batch.task, Correct):  # It would hold all the cores for long.
                    self._fleet.replace(seat)
                    del self._errands[seat]

    def close(self) -> None:
        self._stack.close()

    def _start(self) -> Fleet:
        is_private = not (self._address or is_running())
        self._ray = self._stack.enter_context(running_ray(self._address))
        self._fleet = Fleet(self._ray, self._equipment, self._wanted, is_private)
        self._stack.callback(self._fleet.close)
        own_limit = self._equipment.evaluator.time_limit
        self._patience = Patience(self._timeout, self._equipment.model_bytes, own_limit)
        return self._fleet

    def _draw(self, jobs: Iterator[Job]) -> Job | None:
        if job := next(jobs, None):
            self._jobs.append(job)
        return job

    def _dispatch(self, fleet: Fleet, jobs: Iterator[Job]) -> None:
        """A worker stays with the candidate that it has built, then takes a new one, then helps another worker, and
        last works ahead."""
        fleet.tend()
        self._built = {seat: job for seat, job in self._built.items() if seat.actor and job in self._jobs}
        for seat in fleet.seats:
            if seat in self._errands or not seat.is_ready:
                continue
            if not ((job := self._built.get(seat)) and job.waiting):
                untaken = next((job for job in self._jobs if job.waiting and job not in self._built.values()), None)
                job = untaken or self._draw(jobs) or max(self._jobs, key=lambda job: len(job.waiting))
            if not (job.waiting or job.spare):
                job = next((job for job in self._jobs if job.spare), job)
            if (batch := job.waiting[0] if job.waiting else job.spare) and fleet.can_take(seat, batch.task):
                if job.waiting:
                    job.waiting.popleft()
                batch.begun, self._built[seat] = True, job
                promise = fleet.send(seat, self._sized(batch))
                self._errands[seat] = _Errand(job, batch, seat.actor, promise, time.monotonic())

    def _sized(self, batch: Batch) -> Task:
        if not isinstance(task := batch.task, Transcribe):
            return task
        batch.attempts = batch.attempts or Attempts(int(min(len(task.prepared), self._at_once)))
        return replace(task, at_once=batch.attempts.at_once if batch.attempts.at_once < len(task.prepared) else None)

    def _collect(self, fleet: Fleet) -> None:
        promises = [errand.promise for errand in self._errands.values()]
        if awaited := [*promises, *(seat.starting for seat in fleet.seats if seat.starting and seat.node.stocked)]:
            self._ray.wait(awaited, timeout=_TICK_SECONDS)
        else:
            time.sleep(_TICK_SECONDS / 5)
        fleet.check_home()  # Before any batch is blamed.
        ready = self._ray.wait(promises, num_returns=len(promises), timeout=0)[0] if promises else []
        for seat, errand in list(self._errands.items()):
            allowed = self._patience.seconds_for(errand.batch.task)
            if errand.actor is not seat.actor:
                self._recover(seat, Fault.DIED, RunError("its node has left"))
            elif errand.promise in ready:
                self._receive(fleet, seat)
            elif time.monotonic() - errand.since > allowed:
                late = f"a worker gave no answer in {allowed:.0f} s. If it needs longer, raise `search.timeout`"
                self._recover(seat, Fault.HUNG, RunError(late))

    def _receive(self, fleet: Fleet, seat: Seat) -> None:
        job, batch, failures = self._errands[seat].job, self._errands[seat].batch, self._ray.exceptions
        try:
            done: Done = self._ray.get(self._errands[seat].promise)
            fleet.collect(seat, batch.task)
        except failures.RayTaskError as failure:
            cause = failure.cause
            if is_disk_full(cause):
                raise Halted(str(cause)) from None
            error = cause if isinstance(cause, InputError | RunError) else RunError(f"{type(cause).__name__}: {cause}")
            return self._recover(seat, Fault.OUT_OF_MEMORY if is_out_of_memory(cause) else Fault.RAISED, error)
        except failures.OutOfMemoryError:
            return self._recover(seat, Fault.OUT_OF_MEMORY, RunError("Ray ended a worker for want of memory"))
        except failures.RayError:
            return self._recover(seat, Fault.DIED, RunError("a worker died, perhaps for want of memory"))
        del self._errands[seat]
        batch.transcripts = done.transcripts
        self._patience.note(batch.task, done.seconds)
        if batch.attempts and batch.attempts.ran_out and isinstance(batch.task, Transcribe):
            self._cramped = [*self._cramped[-1:], batch.attempts.at_once]
            if len(self._cramped) > 1:
                self._at_once = max(self._cramped)
        self.exact_utterances_done += batch.exact_utterances
        if seat.warm and batch.exact_utterances:
            self._timed_seconds += done.seconds
            self._timed_utterances += batch.exact_utterances
        seat.warm = True
        if job in self._jobs:
            job.advance()

    def _recover(self, seat: Seat, fault: Fault, error: InputError | RunError) -> None:
        errand = self._errands.pop(seat)
        job, batch = errand.job, errand.batch
        if fault is not Fault.RAISED and self._fleet and errand.actor is seat.actor:
            self._fleet.replace(seat)
            logging.getLogger("evomerge").warning(f"A worker is replaced: {error}.")
        if batch not in job.batches:  # It was begun ahead. If it is needed after all, it gets its tries then.
            batch.begun = False
            return
        batch.attempts = batch.attempts or Attempts(1)
        if batch.attempts.allow_another(fault) and not job.error:
            job.waiting.appendleft(batch)
        else:
            job.error = job.error or error
            job.waiting.clear()
