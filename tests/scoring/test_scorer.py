"""The scorer's loop, on a pool whose workers end their jobs in any order."""

from collections import Counter
from contextlib import contextmanager
from random import Random
from types import SimpleNamespace

import pytest

from evomerge import RunError
from evomerge.errors import Discarded, Halted
from evomerge.scoring.scorer import Request, Whole
from evomerge.scoring.workspace import open_workspace
from evomerge.searching.race import Race
from evomerge.study.loaded import LoadedStudy
from evomerge.workers.pool import Pool
from evomerge.workers.resources import Allocation
from evomerge.workers.retries import Fault
from evomerge.workers.worker import Worker
from sleepy import PLAIN, sleepy

MANY = 12
"""So many workers work ahead."""


class ShuffledPool(Pool):
    """Each wait ends one job, drawn from those that its workers would have in hand."""

    def __init__(self, config, size, seed):
        super().__init__()
        self.size = size
        self.failures = {}
        """What the jobs of a model end in."""

        self.ended = []
        self.ended_ahead = []
        self._random = Random(seed)
        self._worker = Worker(config, Allocation(1, 1, 0))

    @property
    def left(self):
        return self._queue

    def wait(self):
        job = self._random.choice(sorted(self._queue, key=lambda job: not job.is_due)[: self.size])
        task = self._begin(job)
        if task.model in self.failures:
            return self._fail(job, Fault.RAISED, self.failures[task.model])
        self._succeed(job, task.timed(self._worker), True)
        self.ended.append(job)
        if not job.is_due:
            self.ended_ahead.append(job)

    def close(self):
        pass


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    with sleepy(tmp_path_factory.mktemp("scorer")) as save:
        yield LoadedStudy(save("study", space=PLAIN), {})


@pytest.fixture(scope="module")
def candidates(study):
    """The first is one expert alone, so that some of the others beat it and some do not."""
    distinct = {one.fingerprint: one for one in map(study.candidate, reversed(study.starts))}
    return list(distinct.values())


@pytest.fixture
def racing(study, candidates, tmp_path, monkeypatch):
    """Opens a workspace in which the first candidate is the incumbent, and gives it with a race against that."""
    monkeypatch.setenv("EVOMERGE_CACHE_GB", "0")

    @contextmanager
    def opened(size, seed):
        choice = SimpleNamespace(open=lambda config, *_: ShuffledPool(config, size, seed))
        with open_workspace(study, tmp_path / f"{size}-{seed}", choice, study.inputs(), []) as work:
            work.scorer.complete([candidates[0]], Whole(work.results, work.results.dev))
            yield work, Race(work.results, candidates[0], work.samples.for_round(0), None, 0.0)

    return opened


def run(work, race, candidates):
    return work.scorer.run([(one, race) for one in candidates[1:]], race.incumbent)


def test_neither_the_results_nor_the_order_of_candidates_depends_on_which_job_ends_first(racing, candidates):
    seen, orders = [], set()
    for size, seed in [(1, 0), (3, 0), (3, 1), (MANY, 0), (MANY, 1)]:
        with racing(size, seed) as (work, race):
            assert list(run(work, race, candidates)) == [(one, None) for one in candidates[1:]]
            seen.append([(race.outcome(one), dict(work.results.of(one, "dev"))) for one in candidates[1:]])
            orders.add(tuple(job.task.model for job in work.pool.ended))
    assert len(orders) == 5
    assert len({outcome.utterances for outcome, _ in seen[0]}) > 1
    assert all(one == seen[0] for one in seen)


def test_foreseen_work_is_done_once_and_what_is_never_asked_for_is_dropped(racing, candidates):
    incumbent, first, second, unasked = candidates[:4]
    with racing(MANY, 0) as (work, race):
        sample = race.samples[0]
        work.scorer.foresee([Request(one, sample) for one in (second, unasked)], incumbent)
        foreseen = [job for job in work.pool.left if job.task.model == second.fingerprint]
        for candidate in (first, second):
            work.scorer.complete([candidate], Whole(work.results, sample), incumbent)
        work.scorer.cancel_foreseen()
        assert {job for job in work.pool.ended if job.task.model == second.fingerprint} == set(foreseen) != set()
        assert (work.pool.left, work.results.missing(unasked, sample)) == ([], sample.keys)


def test_work_begun_ahead_is_used_if_it_falls_due_and_nothing_is_decoded_twice(racing, candidates):
    with racing(MANY, 0) as (work, race):
        list(run(work, race, candidates))
    assert {job.is_due for job in work.pool.ended_ahead} == {True, False}
    decoded = Counter((job.task.model, clip) for job in work.pool.ended for clip in job.task.clips)
    assert max(decoded.values()) == 1


def test_no_job_outlasts_its_race_or_a_caller_that_stops(racing, candidates):
    with racing(MANY, 0) as (work, race):
        ended = run(work, race, candidates)
        next(ended)
        assert work.pool.left
        ended.close()
        assert (work.pool.left, work.scorer.backlog) == ([], 0)
        list(run(work, race, candidates))
        assert (work.pool.left, work.scorer.backlog) == ([], 0)


def test_a_failure_is_the_candidates_own_while_the_incumbent_can_be_decoded(racing, candidates):
    with racing(MANY, 0) as (work, race):
        work.pool.failures[candidates[2].fingerprint] = failure = RunError("no use")
        ended = list(run(work, race, candidates))
    assert ended == [(one, failure if one is candidates[2] else None) for one in candidates[1:]]


def test_a_failure_halts_the_work_if_the_incumbent_fails_too(racing, candidates):
    with racing(MANY, 0) as (work, race):
        work.pool.failures = {one.fingerprint: RunError("no licence") for one in candidates[:2]}
        with pytest.raises(Halted, match=r"no trial is blamed.*no licence"):
            next(run(work, race, candidates))
        assert work.pool.left == []


def test_a_discarded_candidate_says_nothing_of_the_decoder(racing, candidates):
    with racing(MANY, 0) as (work, race):
        discarded = Discarded("odd weights")
        work.pool.failures = {candidates[0].fingerprint: RunError("no licence"), candidates[1].fingerprint: discarded}
        assert next(run(work, race, candidates)) == (candidates[1], discarded)
