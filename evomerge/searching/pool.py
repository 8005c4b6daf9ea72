"""Ray actors, and the sharing out of candidates' batches among them."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.errors import InputError, RunError
from evomerge.evaluation.evaluator import Evaluator, Transcript
from evomerge.merging.recipe import Recipe
from evomerge.searching.private_ray import private_ray
from evomerge.searching.worker import Decoded, Worker

_ATTEMPTS = 2
_MOST_WORKERS = 16
_WORKER_OVERHEAD = 2**30
"""Bytes for an actor's libraries and a batch's activations, beside twice its float32 model."""


@dataclass(eq=False)
class Batch:
    prepared: Sequence[Any]
    drafts: Sequence[Sequence[int]]
    transcripts: list[Transcript] | None = None
    attempts: int = 0


@dataclass(eq=False)
class Job:
    """One candidate on some utterances."""

    recipe: Recipe
    batches: Sequence[Batch]
    error: InputError | RunError | None = None
    waiting: deque[Batch] = field(init=False)

    def __post_init__(self) -> None:
        self.waiting = deque(self.batches)

    @property
    def remaining(self) -> int:
        """Utterances not yet transcribed."""
        return 0 if self.error else sum(len(batch.prepared) for batch in self.batches if batch.transcripts is None)


@dataclass
class _Seat:
    actor: Any
    job: Job | None = None
    """The one whose weights it holds."""

    task: tuple[Any, Job, Batch] | None = None
    warm: bool = False
    """Its first batch also pays for imports and for making the model, and so says little about the pace."""


def fit_workers(cores: int, memory: float, model_bytes: int, wanted: int | None) -> tuple[int, int]:
    """Workers, and threads for each. One-threaded workers use cores best, so threads only make up the rest."""
    most = max(1, min(cores, _MOST_WORKERS, int(memory // (2 * model_bytes + _WORKER_OVERHEAD))))
    workers = wanted or cores // math.ceil(cores / most)
    return workers, max(1, cores // workers)


class WorkerPool:
    """Starts Ray when the first batch is due, so that a finished run opens without it."""

    def __init__(self, checkpoints: Mapping[str, Checkpoint], evaluator: Evaluator, workers: int | None) -> None:
        self._checkpoints, self._evaluator, self._wanted = checkpoints, evaluator, workers
        self._stack = ExitStack()
        self._seats: list[_Seat] = []
        self._jobs: list[Job] = []
        self._timed_seconds, self._timed_utterances = 0.0, 0
        self.utterances_done = 0

    @property
    def backlog(self) -> int:
        """Utterances of the jobs under way."""
        return sum(job.remaining for job in self._jobs)

    @property
    def seconds_per_utterance(self) -> float | None:
        """With all workers busy, building included."""
        return self._timed_seconds / self._timed_utterances / len(self._seats) if self._timed_utterances else None

    def run(self, jobs: Iterator[Job], tick: Callable[[], None]) -> Iterator[Job]:
        """Yield each job as it ends. The next is drawn only when a worker is free for it.

        `tick` is called a few times a second, and may raise to abandon the jobs under way.
        """
        try:
            while True:
                tick()
                if not self._jobs and not self._draw(jobs):
                    return
                if self.backlog:
                    self._dispatch(jobs)
                    self._collect()
                for job in [job for job in self._jobs if not job.remaining]:
                    self._jobs.remove(job)
                    yield job
        finally:
            self._jobs.clear()

    def close(self) -> None:
        for seat in self._seats:
            self._ray.kill(seat.actor)
        self._stack.close()

    def _draw(self, jobs: Iterator[Job]) -> Job | None:
        if job := next(jobs, None):
            self._jobs.append(job)
        return job

    def _dispatch(self, jobs: Iterator[Job]) -> None:
        """A worker stays with the candidate that it has built, then takes a new one, and last helps another worker."""
        for seat in self._seats or self._start():
            if seat.task:
                continue
            if not (seat.job and seat.job in self._jobs and seat.job.waiting):
                taken = [other.job for other in self._seats]
                untaken = next((job for job in self._jobs if job.waiting and job not in taken), None)
                seat.job = untaken or self._draw(jobs) or max(self._jobs, key=lambda job: len(job.waiting))
            if seat.job.waiting:
                batch = seat.job.waiting.popleft()
                future = seat.actor.transcribe.remote(seat.job.recipe, batch.prepared, batch.drafts)
                seat.task = future, seat.job, batch

    def _collect(self) -> None:
        busy = {seat.task[0]: (seat, *seat.task[1:]) for seat in self._seats if seat.task}
        ready, _ = self._ray.wait(list(busy), timeout=0.25)
        for future in ready:
            seat, job, batch = busy[future]
            seat.task = None
            try:
                decoded: Decoded = self._ray.get(future)
            except self._ray.exceptions.RayError as failure:
                self._recover(seat, job, batch, failure)
            else:
                batch.transcripts = decoded.transcripts
                self.utterances_done += len(decoded.transcripts)
                if seat.warm:
                    self._timed_seconds += decoded.seconds
                    self._timed_utterances += len(decoded.transcripts)
                seat.warm = True

    def _recover(self, seat: _Seat, job: Job, batch: Batch, failure: Exception) -> None:
        raised = isinstance(failure, self._ray.exceptions.RayTaskError)
        cause = failure.cause if raised else failure  # type: ignore[attr-defined]
        if not raised:
            self._ray.kill(seat.actor)
            seat.actor, seat.warm = self._new_actor(), False
        batch.attempts += 1
        if batch.attempts < _ATTEMPTS and not job.error:
            job.waiting.appendleft(batch)
        else:
            job.error = cause if isinstance(cause, InputError) else RunError(f"{type(cause).__name__}: {cause}")
            job.waiting.clear()

    def _start(self) -> list[_Seat]:
        self._ray = self._stack.enter_context(private_ray())
        resources = self._ray.cluster_resources()
        tensors = next(iter(self._checkpoints.values())).tensors.values()
        model_bytes = 4 * sum(math.prod(info.shape) for info in tensors)
        workers, self._threads = fit_workers(int(resources["CPU"]), resources["memory"], model_bytes, self._wanted)
        self._seats = [_Seat(self._new_actor()) for _ in range(workers)]
        return self._seats

    def _new_actor(self) -> Any:
        # Threads are shared out here, so Ray is asked for no CPUs: more workers than cores must not wait for ever.
        return self._ray.remote(Worker).options(num_cpus=0).remote(self._checkpoints, self._evaluator, self._threads)
