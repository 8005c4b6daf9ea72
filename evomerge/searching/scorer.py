"""Candidates' results on the study's utterances: read from the run folder, or else decoded and stored there."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import cache, lru_cache
from typing import Any

from evomerge.errors import InputError, RunError
from evomerge.evaluation.counts import Edits, Scored, pool
from evomerge.evaluation.evaluator import in_batches
from evomerge.searching.objective import Rates, draw_sample
from evomerge.searching.pool import Batch, Job, WorkerPool
from evomerge.searching.problem import Candidate, Problem
from evomerge.store.run_folder import RunFolder
from evomerge.store.summary import Split

_Results = dict[tuple[str, int], Scored]


@dataclass(frozen=True)
class Selection:
    """Utterances of one split, by domain and index."""

    split: Split
    indices: Mapping[str, list[int]]

    @property
    def keys(self) -> list[tuple[str, int]]:
        return [(domain, index) for domain, indices in self.indices.items() for index in indices]


class Scorer:
    def __init__(self, problem: Problem, folder: RunFolder, workers: WorkerPool) -> None:
        self._problem, self._folder, self._workers = problem, folder, workers
        self.dev, self.test = (
            Selection(split, {name: list(range(len(data))) for name, data in problem.data[split].items()})
            for split in problem.data
        )
        lengths = {name: data.lengths for name, data in problem.data["dev"].items()}
        self.sample = Selection("dev", draw_sample(lengths, problem.options.sample, problem.options.seed))
        self._prepared = cache(lambda split, domain, index: problem.data[split][domain].prepare(index))
        self._results = lru_cache(maxsize=32)(self._read)

    def missing(self, candidate: Candidate, selection: Selection) -> list[tuple[str, int]]:
        results = self._results(candidate.fingerprint, selection.split)
        return [key for key in selection.keys if key not in results]

    def rates(self, candidate: Candidate, selection: Selection) -> Rates:
        """Of a candidate that has nothing missing."""
        results, domains = self._results(candidate.fingerprint, selection.split), self._problem.study.domains
        return {
            name: pool((results[name, index] for index in indices), domains[name].metric).rate
            for name, indices in selection.indices.items()
        }

    def score(
        self,
        candidates: Iterable[Candidate],
        selection: Selection,
        neighbour: Candidate | None,
        tick: Callable[[], None],
    ) -> Iterator[tuple[Candidate, InputError | RunError | None]]:
        """Decode what is missing, with the neighbour's transcripts as drafts. Yields in the order of finishing."""
        split = selection.split
        drafts = self._results(neighbour.fingerprint, split) if neighbour else {}
        begun: dict[Job, tuple[Candidate, list[tuple[str, int]]]] = {}

        def jobs() -> Iterator[Job]:
            for candidate in candidates:
                keys = self.missing(candidate, selection)
                batches = [
                    Batch(
                        [self._prepared(split, *key) for key in batch],
                        [drafts[key].tokens if key in drafts else () for key in batch],
                    )
                    for batch in in_batches(keys)
                ]
                job = Job(candidate.recipe, batches)
                begun[job] = candidate, keys
                yield job

        for job in self._workers.run(jobs(), tick):
            candidate, keys = begun.pop(job)
            if keys and not job.error:
                results = self._results(candidate.fingerprint, split)
                transcripts = (transcript for batch in job.batches for transcript in batch.transcripts or ())
                for (domain, index), transcript in zip(keys, transcripts, strict=True):
                    results[domain, index] = self._problem.data[split][domain].score(index, transcript)
                self._folder.write_results(candidate.fingerprint, split, self._rows(split, results))
            yield candidate, job.error

    def _rows(self, split: Split, results: _Results) -> Iterator[dict[str, Any]]:
        for (domain, index), scored in sorted(results.items()):
            utterance = self._problem.data[split][domain].utterances[index]
            about = {"id": utterance.id, "speaker": utterance.speaker, "reference": utterance.text}
            yield {"domain": domain, "index": index, **about, **asdict(scored)}

    def _read(self, fingerprint: str, split: Split) -> _Results:
        return {
            (row["domain"], row["index"]): Scored(
                row["hypothesis"], tuple(row["tokens"]), Edits(**row["words"]), Edits(**row["characters"])
            )
            for row in self._folder.read_results(fingerprint, split)
        }
