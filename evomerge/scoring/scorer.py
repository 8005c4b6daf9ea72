"""Having the workers decode what the results lack."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import pairwise

from evomerge.errors import Halted, InputError, RunError
from evomerge.evaluation.counts import Scored
from evomerge.evaluation.evaluator import Proxy, SupportsProxies, in_batches
from evomerge.evaluation.pieces import pieces_of
from evomerge.recipes.candidate import Candidate
from evomerge.scoring.results import Key, Results
from evomerge.scoring.subsets import Subset
from evomerge.store.summary import Split
from evomerge.study.loaded import LoadedStudy
from evomerge.workers.cluster.ray_pool import Batch, Job, WorkerPool
from evomerge.workers.worker import KEPT_FEATURES, Transcribe

Failure = InputError | RunError | None
Tick = Callable[[], None]
_Batches = dict[tuple[Key, ...], Batch]


def _evenly(keys: Sequence[Key], size: int) -> list[Sequence[Key]]:
    """In an even number of like batches, since a finalist is decoded alone, and a last odd batch would idle workers."""
    count = min(len(keys), 2 * math.ceil(len(keys) / size / 2))
    return [keys[len(keys) * part // count : len(keys) * (part + 1) // count] for part in range(count)]


class Scorer:
    def __init__(self, problem: LoadedStudy, results: Results, workers: WorkerPool) -> None:
        self._problem, self._results, self._workers = problem, results, workers
        self._prepared = lru_cache(KEPT_FEATURES)(lambda split, name, index: problem.data[split][name].prepare(index))

    def proxies(self, examples: Subset) -> Sequence[Proxy]:
        evaluator = self._problem.evaluator
        if self._problem.options.screening == "exact" or not isinstance(evaluator, SupportsProxies):
            return []
        prepared = [self._prepared(examples.split, *key) for key in examples.keys]
        return evaluator.proxies([piece for clip in prepared for piece in pieces_of(clip)])

    def score(
        self,
        entries: Iterable[tuple[Candidate, Iterable[Subset]]],
        proxy: Proxy | None,
        neighbour: Candidate | None,
        tick: Tick,
        course: Sequence[Subset] = (),
    ) -> Iterator[tuple[Candidate, Failure]]:
        """Yields candidates in the order of finishing. The neighbour's transcripts are the drafts.

        A candidate's next subset is drawn once it has results on the last, and so may depend on them. If
        they follow a `course`, idle workers begin the next before it is drawn. That changes no result.
        """
        begun: dict[Job, Candidate] = {}

        def jobs() -> Iterator[Job]:
            for candidate, subsets in entries:
                foreseen: _Batches = {}
                stages = self._stages(candidate, subsets, proxy, neighbour, course, foreseen)
                job = Job(stages, foreseen.values())
                begun[job] = candidate
                yield job

        for job in self._workers.run(jobs(), tick):
            yield begun.pop(job), job.error

    def complete(
        self,
        candidates: Iterable[Candidate],
        subset: Subset,
        proxy: Proxy | None,
        neighbour: Candidate | None,
        tick: Tick,
    ) -> None:
        """For candidates without which the run cannot go on."""
        distinct = {candidate.fingerprint: candidate for candidate in candidates}.values()
        for candidate, error in self.score(((c, [subset]) for c in distinct), proxy, neighbour, tick):
            if error:
                raise type(error)(f"{candidate.label} could not be scored: {error}")

    def check_health(self, known: Candidate, failure: object, tick: Tick) -> None:
        """Before a candidate is blamed for good: can one that has been scored in full still be decoded?"""
        clip = self._batches(known, "dev", None, {}, self._results.dev.keys[:1])
        [job] = self._workers.run(iter([Job(iter([list(clip.values())]))]), tick)
        if job.error:
            raise Halted(
                f"decoding has begun to fail, also for a model that was scored before, so no trial is blamed. Once "
                f"that is mended, the same command goes on. The error: {failure}"
            )

    def _stages(
        self,
        candidate: Candidate,
        subsets: Iterable[Subset],
        proxy: Proxy | None,
        neighbour: Candidate | None,
        course: Sequence[Subset],
        foreseen: _Batches,
    ) -> Iterator[list[Batch]]:
        results = self._results
        for subset in subsets:
            split = subset.split
            if not proxy:
                results.recall(candidate, subset)
            drafts = {**results.of(neighbour, split), **results.of(neighbour, split, proxy)} if neighbour else {}
            drafts |= results.of(candidate, split)
            cut = partial(self._batches, candidate, split, proxy, drafts)
            # Some at a time, so that the features of a large set are not all in memory.
            for keys in in_batches(results.missing(candidate, subset, proxy), KEPT_FEATURES):
                batches = [foreseen.get(some, batch) for some, batch in cut(keys).items()]
                foreseen.clear()
                following = next((after for one, after in pairwise(course) if one is subset), None)
                if following and self._workers.works_ahead:
                    due = set(subset.keys)
                    later = [key for key in results.missing(candidate, following, proxy) if key not in due]
                    foreseen |= cut(later[:KEPT_FEATURES])
                yield batches
                transcripts = [transcript for batch in batches for transcript in batch.transcripts or ()]
                results.add(candidate, split, proxy, zip(keys, transcripts, strict=True))

    def _batches(
        self,
        candidate: Candidate,
        split: Split,
        proxy: Proxy | None,
        drafts: Mapping[Key, Scored],
        keys: Sequence[Key],
    ) -> _Batches:
        evaluator = self._problem.evaluator
        cut = in_batches if proxy or evaluator.slow_to_start else _evenly
        return {
            tuple(some): Batch(
                Transcribe(
                    candidate.recipe,
                    [self._prepared(split, *key) for key in some],
                    [drafts[key].tokens if key in drafts else () for key in some],
                    proxy,
                )
            )
            for some in cut(keys, evaluator.batch_size)
        }
