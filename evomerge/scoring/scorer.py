"""Having the workers decode what the results lack. This is the one loop in which candidates race."""

import math
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol

from evomerge.errors import Discarded, Failure, Halted
from evomerge.evaluation.evaluator import Expected, Proxy, in_batches
from evomerge.recipes.candidate import Candidate
from evomerge.scoring.monitor import Monitor
from evomerge.scoring.results import Key, Results
from evomerge.scoring.subsets import Subset
from evomerge.study.loaded import LoadedStudy
from evomerge.workers.pool import Job, Pool, Prospect
from evomerge.workers.tasks import KEPT_CLIPS, Expect, Score, Transcribe

_FEW_WORKERS = 4
"""So many are seldom idle, and would only get in each other's way with work that may not be needed."""

_Batch = tuple[Key, ...]


@dataclass(frozen=True)
class Request:
    """Results that are needed next. With no proxy, they are at full fidelity."""

    candidate: Candidate
    subset: Subset
    proxy: Proxy | None = None
    likely_next: Subset | None = None
    """Idle workers may begin on it. That changes no result."""

    is_ahead: bool = False
    """Whether the candidate is doing so well that `likely_next` goes before other work ahead."""


class Plan(Protocol):
    """What a candidate is to be scored on, which may depend on its results so far."""

    def next_request(self, candidate: Candidate) -> Request | None:
        """None once the results have all that is needed."""


@dataclass(frozen=True)
class Whole:
    """The plan to score all of one subset."""

    results: Results
    subset: Subset
    proxy: Proxy | None = None

    def next_request(self, candidate: Candidate) -> Request | None:
        is_due = self.results.missing(candidate, self.subset, self.proxy)
        return Request(candidate, self.subset, self.proxy) if is_due else None


@dataclass(eq=False)
class _Entry:
    """A candidate on its way through a plan."""

    candidate: Candidate
    plan: Plan
    request: Request | None = None
    jobs: dict[_Batch, Job] = field(default_factory=dict)
    """Those of the request, and those begun ahead of the next."""

    has_ended: bool = False
    failure: Failure | None = None

    def raise_failure(self) -> None:
        if self.failure and self.request:
            raise type(self.failure)(f"{self.request.candidate.label} could not be scored: {self.failure}")


def _key(request: Request, batch: _Batch, neighbour: Candidate | None) -> Hashable:
    """What a proxy decodes may depend on its drafts, so work that was begun with another neighbour's is of no use."""
    proxy = request.proxy
    drafter = neighbour.fingerprint if neighbour and proxy and not isinstance(proxy, Expected) else None
    return request.candidate.fingerprint, request.subset.split, proxy and proxy.name, batch, drafter


class Scorer:
    """Takes candidates through their plans on a pool, and adds the transcripts to the results."""

    def __init__(self, study: LoadedStudy, results: Results, pool: Pool, monitor: Monitor) -> None:
        self._evaluator = study.evaluator
        self._data = study.data
        self._results = results
        self._pool = pool
        self._monitor = monitor
        self.prepared = lru_cache(KEPT_CLIPS)(lambda split, domain, index: study.data[split][domain].prepare(index))
        self._exact_jobs: set[Job] = set()
        self._foreseen: deque[dict[Hashable, Job]] = deque()
        """Those for the round at hand and for the next, until they are asked for."""

        self._timed_seconds = 0.0
        self._timed_utterances = 0
        self.utterances_done = 0
        """At full fidelity, like the next two."""

    @property
    def backlog(self) -> int:
        return sum(len(job.task.clips) for job in self._exact_jobs if job.is_due)

    @property
    def seconds_per_utterance(self) -> float | None:
        """With all workers busy, building included."""
        return (
            self._timed_seconds / self._timed_utterances / max(1, self._pool.size) if self._timed_utterances else None
        )

    def run(
        self, plans: Iterable[tuple[Candidate, Plan]], neighbour: Candidate
    ) -> Iterator[tuple[Candidate, Failure | None]]:
        """Yield each candidate in turn, with its failure if the fault is its own.

        The `neighbour` is a model that has been scored. Its transcripts are the drafts.
        """
        for entry in self._ended(plans, neighbour):
            if entry.request and entry.request.candidate is not entry.candidate:
                entry.raise_failure()  # That of the incumbent, which the plan needed too.
            if entry.failure and not isinstance(entry.failure, Discarded):
                self._check_health(neighbour, entry.failure)
            yield entry.candidate, entry.failure

    def complete(self, candidates: Iterable[Candidate], plan: Plan, neighbour: Candidate | None = None) -> None:
        """For candidates without which the run cannot go on."""
        distinct = {candidate.fingerprint: candidate for candidate in candidates}.values()
        self.complete_each(((candidate, plan) for candidate in distinct), neighbour)

    def complete_each(self, plans: Iterable[tuple[Candidate, Plan]], neighbour: Candidate | None) -> None:
        for entry in self._ended(plans, neighbour):
            entry.raise_failure()

    def foresee(self, requests: Iterable[Request], neighbour: Candidate) -> None:
        """These will come after those that were last foreseen. Idle workers do them first, which changes no result."""
        while len(self._foreseen) > 1:
            self._cancel(self._foreseen.popleft().values())
        jobs = {}
        for request in requests if self._pool.size > _FEW_WORKERS else ():
            for batch in self._batches(
                self._results.missing(request.candidate, request.subset, request.proxy), request
            ):
                if (key := _key(request, batch, neighbour)) not in jobs:
                    jobs[key] = self._job(request, batch, neighbour)
                    jobs[key].prospect = Prospect.NEXT_ROUND
        self._foreseen.append(jobs)

    def cancel_foreseen(self) -> None:
        while self._foreseen:
            self._cancel(self._foreseen.pop().values())

    def _ended(self, plans: Iterable[tuple[Candidate, Plan]], neighbour: Candidate | None) -> Iterator[_Entry]:
        """In the order given. The next candidate is drawn only when a worker is free for it."""
        waiting = iter(plans)
        entries: deque[_Entry] = deque()
        try:
            while True:
                running = sum(not entry.has_ended for entry in entries)
                drawn = next(waiting, None) if running < max(1, self._pool.size) else None
                if not (drawn or running):
                    return
                self._monitor.tick()
                if drawn:
                    entries.append(_Entry(*drawn))
                else:
                    self._pool.wait()
                self._measure()
                for entry in entries:
                    self._advance(entry, neighbour)
                while entries and entries[0].has_ended:
                    yield entries.popleft()
        finally:
            for entry in entries:
                self._end(entry)

    def _advance(self, entry: _Entry, neighbour: Candidate | None) -> None:
        """If its batches are in, store them, and ask its plan what is next."""
        while not entry.has_ended:
            due = {batch: job for batch, job in entry.jobs.items() if job.is_due}
            entry.failure = next((job.failure for job in due.values() if job.failure), None)
            if entry.failure:
                return self._end(entry)
            if not all(job.done for job in due.values()):
                return
            if entry.request and due:
                transcripts = [pair for batch, job in due.items() for pair in zip(batch, job.result, strict=True)]
                self._results.add(entry.request.candidate, entry.request.subset.split, entry.request.proxy, transcripts)
            entry.request = entry.plan.next_request(entry.candidate)
            if not entry.request:
                return self._end(entry)
            ahead = {batch: job for batch, job in entry.jobs.items() if batch not in due}
            entry.jobs = self._submit(entry.request, neighbour, ahead)

    def _submit(self, request: Request, neighbour: Candidate | None, ahead: dict[_Batch, Job]) -> dict[_Batch, Job]:
        """`ahead` are the jobs that were begun in case this request would come."""
        results, candidate = self._results, request.candidate
        if not request.proxy:
            results.recall(candidate, request.subset)
        keys = results.missing(candidate, request.subset, request.proxy)
        jobs = {
            batch: ahead.pop(batch) if batch in ahead else self._job(request, batch, neighbour)
            for batch in self._batches(keys, request)
        }
        for job in jobs.values():
            job.is_due = True
        self._cancel(ahead.values())
        if request.likely_next and self._pool.size > _FEW_WORKERS and len(keys) <= KEPT_CLIPS:
            now = set(request.subset.keys)
            later = [key for key in results.missing(candidate, request.likely_next, request.proxy) if key not in now]
            for batch in self._batches(later, request):
                jobs[batch] = self._job(request, batch, neighbour)
                jobs[batch].prospect = Prospect.LIKELY if request.is_ahead else Prospect.POSSIBLE
        return jobs

    def _batches(self, keys: Sequence[Key], request: Request) -> list[_Batch]:
        keys = keys[:KEPT_CLIPS]  # So that the features of a large set are not all in memory.
        if request.proxy or self._evaluator.slow_to_start:
            return [tuple(batch) for batch in in_batches(keys, self._evaluator.batch_size)]
        # An even number of like batches, since a finalist is decoded alone, and a last odd batch would idle workers.
        count = min(len(keys), 2 * math.ceil(len(keys) / self._evaluator.batch_size / 2))
        return [tuple(keys[len(keys) * part // count : len(keys) * (part + 1) // count]) for part in range(count)]

    def _job(self, request: Request, batch: _Batch, neighbour: Candidate | None) -> Job:
        for jobs in self._foreseen:
            if job := jobs.pop(_key(request, batch, neighbour), None):
                return job
        job = self._pool.submit(self._task(request, batch, neighbour), is_due=False)
        if not request.proxy:
            self._exact_jobs.add(job)
        return job

    def _task(self, request: Request, batch: _Batch, neighbour: Candidate | None) -> Score:
        candidate, split, proxy = request.candidate, request.subset.split, request.proxy
        refit = candidate.recipe.refit
        common: dict[str, Any] = {
            "model": candidate.fingerprint,
            "recipe": candidate.recipe,
            "reads": Path(refit.corrections) if refit and refit.corrections else None,
            "clips": [self.prepared(split, *key) for key in batch],
        }
        if isinstance(proxy, Expected):
            references = [self._data[split][domain].compared(index, "")[0] for domain, index in batch]
            return Expect(**common, references=references, proxy=proxy.within)
        sources = [(candidate, None), *([(neighbour, proxy), (neighbour, None)] if neighbour else [])]
        known = [self._results.of(model, split, way) for model, way in sources]
        drafts = [next((scored[key].tokens for scored in known if key in scored), ()) for key in batch]
        return Transcribe(**common, drafts=drafts, proxy=proxy)

    def _measure(self) -> None:
        for job in [job for job in self._exact_jobs if job.done]:
            self._exact_jobs.remove(job)
            self.utterances_done += len(job.task.clips)
            if job.was_warm:
                self._timed_seconds += job.seconds
                self._timed_utterances += len(job.task.clips)

    def _end(self, entry: _Entry) -> None:
        self._cancel(entry.jobs.values())
        entry.jobs = {}
        entry.has_ended = True

    def _cancel(self, jobs: Iterable[Job]) -> None:
        self._pool.cancel(cancelled := set(jobs))
        self._exact_jobs -= cancelled

    def _check_health(self, known: Candidate, failure: Failure) -> None:
        """Before a candidate is blamed for good: can one that has been scored before still be decoded?"""
        dev = self._results.dev
        [job] = self._pool.run([self._task(Request(known, dev), tuple(dev.keys[:1]), None)], self._monitor.tick)
        if job.failure:
            raise Halted(
                f"decoding has begun to fail, also for a model that was scored before, so no trial is blamed. Once "
                f"that is mended, the same command goes on. The error: {failure}"
            )
