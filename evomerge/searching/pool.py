"""Ray actors, and the sharing out of work among them."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from evomerge.errors import InputError, RunError
from evomerge.evaluation.evaluator import Transcript
from evomerge.searching.private_ray import private_ray
from evomerge.searching.seating import fit_gpu_workers, fit_workers
from evomerge.searching.worker import Correct, Done, Equipment, Task, Transcribe, Worker

_ATTEMPTS = 2


@dataclass(eq=False)
class Batch:
    task: Task
    transcripts: list[Transcript] | None = None
    attempts: int = 0

    @property
    def exact_utterances(self) -> int:
        return len(self.task.prepared) if isinstance(self.task, Transcribe) and not self.task.shortcut else 0


class Job:
    """Work with one model, in stages. The next stage is asked for once every batch of the last has its transcripts."""

    def __init__(self, stages: Iterator[Sequence[Batch]]) -> None:
        self.error: InputError | RunError | None = None
        self.batches: Sequence[Batch] = ()
        self.waiting: deque[Batch] = deque()
        self._stages = stages
        self.advance()

    @property
    def unfinished(self) -> list[Batch]:
        """Empty only when the job has ended."""
        return [] if self.error else [batch for batch in self.batches if batch.transcripts is None]

    def advance(self) -> None:
        if not (self.error or self.unfinished):
            self.batches = next(filter(None, self._stages), ())
            self.waiting = deque(self.batches)


@dataclass
class _Seat:
    actor: Any
    job: Job | None = None
    """The one whose weights it holds."""

    task: tuple[Any, Job, Batch] | None = None
    warm: bool = False
    """Its first batch also pays for imports and for making the model, and so says little about the pace."""


class WorkerPool:
    """Starts Ray when the first batch is due, so that a finished run opens without it."""

    def __init__(self, equipment: Equipment, workers: int | None) -> None:
        self._equipment, self._wanted = equipment, workers
        self._stack = ExitStack()
        self._seats: list[_Seat] = []
        self._jobs: list[Job] = []
        self._timed_seconds, self._timed_utterances = 0.0, 0
        self.exact_utterances_done = 0
        self.lanes = 0
        """How many things the workers can do at once. Zero until they have started."""

    @property
    def has_worked(self) -> bool:
        return bool(self._seats)

    @property
    def backlog(self) -> int:
        """Utterances that are due at full fidelity."""
        return sum(batch.exact_utterances for job in self._jobs for batch in job.unfinished)

    @property
    def seconds_per_utterance(self) -> float | None:
        """At full fidelity, with all workers busy, building included."""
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
                if all(job.unfinished for job in self._jobs):
                    self._dispatch(jobs)
                    self._collect()
                for job in [job for job in self._jobs if not job.unfinished]:
                    self._jobs.remove(job)
                    yield job
        finally:
            self._jobs.clear()
            for seat in self._seats:
                if seat.task and isinstance(seat.task[2].task, Correct):  # It would hold all the cores for long.
                    self._replace(seat)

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
                seat.task = seat.actor.perform.remote(batch.task), seat.job, batch

    def _collect(self) -> None:
        busy = {seat.task[0]: (seat, *seat.task[1:]) for seat in self._seats if seat.task}
        ready, _ = self._ray.wait(list(busy), timeout=0.25)
        for future in ready:
            seat, job, batch = busy[future]
            seat.task = None
            try:
                done: Done = self._ray.get(future)
            except self._ray.exceptions.RayError as failure:
                self._recover(seat, job, batch, failure)
                continue
            batch.transcripts = done.transcripts
            self.exact_utterances_done += batch.exact_utterances
            if seat.warm and batch.exact_utterances:
                self._timed_seconds += done.seconds
                self._timed_utterances += batch.exact_utterances
            seat.warm = True
            if job in self._jobs:
                job.advance()

    def _recover(self, seat: _Seat, job: Job, batch: Batch, failure: Exception) -> None:
        raised = isinstance(failure, self._ray.exceptions.RayTaskError)
        cause = failure.cause if raised else failure  # type: ignore[attr-defined]
        if not raised:
            self._replace(seat)
        batch.attempts += 1
        if batch.attempts < _ATTEMPTS and not job.error:
            job.waiting.appendleft(batch)
        else:
            described = RunError(f"{type(cause).__name__}: {cause}")
            job.error = cause if isinstance(cause, InputError | RunError) else described
            job.waiting.clear()

    def _replace(self, seat: _Seat) -> None:
        self._ray.kill(seat.actor)
        seat.actor, seat.task, seat.warm = self._new_actor(), None, False

    def _start(self) -> list[_Seat]:
        self._ray = self._stack.enter_context(private_ray())
        resources, wanted = self._ray.cluster_resources(), self._wanted
        tensors = next(iter(self._equipment.checkpoints.values())).tensors.values()
        cores, model_bytes = int(resources["CPU"]), 4 * sum(math.prod(info.shape) for info in tensors)
        if self._equipment.statistics:  # A worker that calibrates also holds Gram matrices larger than the model.
            model_bytes += model_bytes // 2
        self._gpu_share = 0.0
        if self._equipment.device == "cuda":
            if not (gpus := int(resources.get("GPU", 0))):
                raise RunError("Ray finds no GPU. Give it some, or set `device: cpu`.")
            memory = torch.cuda.get_device_properties(0).total_memory
            wanted, self._gpu_share = fit_gpu_workers(cores, gpus, memory, model_bytes, wanted)
        workers, self._threads = fit_workers(cores, resources["memory"], model_bytes, wanted)
        self.lanes = workers * (1 if self._gpu_share else self._threads)
        self._seats = [_Seat(self._new_actor()) for _ in range(workers)]
        return self._seats

    def _new_actor(self) -> Any:
        # Threads are shared out here, so Ray is asked for no CPUs: more workers than cores must not wait for ever.
        actor = self._ray.remote(Worker).options(num_cpus=0, num_gpus=self._gpu_share)
        return actor.remote(self._equipment, self._threads, self.lanes)
