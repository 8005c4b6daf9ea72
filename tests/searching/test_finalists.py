"""What the judge makes of given errors. They are all stored beforehand, so no worker starts."""

import time
from types import SimpleNamespace

import pytest

from evomerge.calibration.settings import Teacher
from evomerge.evaluation.evaluator import Transcript
from evomerge.recipes.candidate import Candidate
from evomerge.recipes.recipe import Recipe
from evomerge.scoring.results import Results
from evomerge.scoring.scorer import Scorer
from evomerge.scoring.subsets import Samples
from evomerge.searching.budget import Budget, OutOfTime
from evomerge.searching.finalists import FinalistSelector
from evomerge.searching.race import Outcome
from evomerge.searching.refitter import Refitter
from evomerge.searching.trials import Trial, TrialLog
from evomerge.store.cache import Cache
from evomerge.store.run_folder import RunFolder, RunRecord
from evomerge.study.loaded import LoadedStudy
from evomerge.workers.cluster.ray_pool import WorkerPool
from tiny import save_clips

SIZE, WORDS, COST = 40, 10, 20


@pytest.fixture(scope="module")
def loaded(family, tmp_path_factory):
    folder = tmp_path_factory.mktemp("judging")
    save_clips(folder / "dev.jsonl", ["yes " * WORDS] * SIZE)
    (folder / "study.yaml").write_text(f"""\
base_model: {family}/base
models: {{a: {family}/a, b: {family}/b}}
domains: {{main: {{dev: dev.jsonl}}}}
search: {{sample: 4, minutes: 10}}
""")
    return LoadedStudy(folder / "study.yaml", {})


@pytest.fixture
def court(loaded, tmp_path, monkeypatch):
    """Trial 0 has five errors in each utterance, and the base nine in those of its first sample."""
    monkeypatch.setenv("EVOMERGE_CACHE_GB", "0")
    monkeypatch.setattr(
        "evomerge.workers.cluster.ray_pool.running_ray", lambda _: pytest.fail("more was scored than is needed")
    )
    folder, cache, workers = RunFolder(tmp_path), Cache(), WorkerPool(None, 1)
    record = RunRecord(inputs={}, models={}, versions={}, seconds_per_utterance=1)
    results, log = Results(loaded, folder, cache), TrialLog(folder.database, loaded.space.dimensions)
    start, refit = loaded.space.starts[0], Candidate("refit", Recipe.model_construct(), "refit")
    refitter = SimpleNamespace(cost=lambda _, lanes: COST * lanes, refitted=lambda *_: refit)

    def hear(candidate, errors, indices=range(SIZE), proxy=None):
        text = Transcript("no " * errors + "yes " * (WORDS - errors), ())
        results.add(candidate, "dev", proxy, ((("main", index), text) for index in indices))

    def opened(seconds_left):
        started = time.monotonic() - (600 - seconds_left - record.seconds)
        budget, scorer = Budget(loaded, folder, record, cache, workers, started), Scorer(loaded, results, workers)
        judge = FinalistSelector(loaded, results, scorer, refitter, log, budget, record, lambda: None)
        hear(loaded.candidate(start), 5)
        hear(loaded.baselines["base"], 9, judge.samples.check.indices["main"])
        judge.open(start)
        return judge, budget

    return SimpleNamespace(hear=hear, opened=opened, refit=refit, refitter=refitter, workers=workers)


def test_a_base_that_lost_its_race_by_a_fluke_still_wins(court, loaded):
    judge, _ = court.opened(500)
    assert [finalist.trial for finalist in judge.standings.ranking] == [0]
    court.hear(loaded.baselines["base"], 0, set(range(SIZE)) - set(judge.samples.check.indices["main"]))
    judge.settle_base()
    assert [finalist.trial for finalist in judge.standings.ranking] == [None, 0]


@pytest.mark.parametrize(("left", "reserve"), [(70, SIZE + COST), (50, 0)])
def test_time_is_kept_for_a_refit_only_if_it_would_do(left, reserve, court):
    assert court.opened(left)[1].reserve == reserve


def test_a_resumed_run_prices_the_refit_for_its_workers_before_they_start(court, monkeypatch):
    monkeypatch.setattr(type(court.workers), "lanes", 8)
    assert court.opened(500)[1].reserve == SIZE + 8 * COST
    monkeypatch.setattr(type(court.workers), "lanes", 0)
    assert court.opened(500)[1].reserve == SIZE + 8 * COST


def test_a_new_run_knows_the_pace_and_the_workers_from_the_cache(loaded, tmp_path, monkeypatch):
    monkeypatch.setenv("EVOMERGE_HOME", str(tmp_path / "home"))

    def budget(workers):
        return Budget(loaded, RunFolder(tmp_path), RunRecord(inputs={}, models={}, versions={}), Cache(), workers, 0)

    budget(SimpleNamespace(seconds_per_utterance=0.5, lanes=8)).book()
    later = budget(WorkerPool(None, 1))
    assert (later.estimate(10), later.lanes) == (5, 8)


@pytest.mark.parametrize(("lead", "ending"), [(2.5, OutOfTime), (3.5, pytest.fail.Exception)])
def test_only_a_clear_lead_may_take_the_refits_time(lead, ending, court, loaded):
    judge, budget = court.opened(80)
    candidate = loaded.candidate(loaded.starts[1])
    with pytest.raises(ending):  # The one that may goes on to the workers.
        judge.promote(Trial(9, {}, candidate, Outcome(32, 0.4, lead, True)), True, lambda: None)
    assert budget.reserve == (SIZE + COST if ending is OutOfTime else 0)


@pytest.mark.parametrize(
    ("number", "fewer", "heard", "confirmed"),
    [(99, 1, 40, False), (99, 9, 40, True), (1, 1, 40, True), (99, -1, 16, False), (1, -1, 16, False)],
)
def test_on_a_large_dev_set_a_lead_must_hold_by_the_shortcut_first(number, fewer, heard, confirmed, court, loaded):
    """The trial has one error fewer in so many utterances. One that falls behind needs no more than it has heard."""
    judge, _ = court.opened(500)
    judge.samples = Samples({"main": [WORDS] * SIZE}, 1, 0)
    sample = {len(one.keys): one.indices["main"] for one in judge.samples.for_finalists()}
    candidate, proxy = loaded.candidate(loaded.starts[1]), SimpleNamespace(name="quick")
    for one in (judge.incumbent.candidate, candidate):
        court.hear(one, 5, sample[heard], proxy)
    court.hear(candidate, 4 if fewer > 0 else 6, sample[16][: abs(fewer)], proxy)
    assert judge.confirms(Trial(number, {}, candidate, Outcome(8, 0.4, 1.5, True)), proxy, lambda: None) is confirmed
    assert (candidate.fingerprint in judge.promoted) is not confirmed


def test_a_refit_that_loses_is_named_and_not_tried_again(court):
    judge, _ = court.opened(500)
    court.hear(court.refit, 7, judge.samples.pool.indices["main"])
    judge.refit()
    court.refitter.refitted = None
    again, budget = court.opened(500)
    again.refit()
    assert judge.notes == again.notes == ["The refit of trial 0 fell behind on a part of dev, and was dropped."]
    assert (again.standings.ranking[0].refitted, budget.reserve) == (False, 0)


def test_a_refit_that_is_ready_is_scored_however_late_it_is(court):
    judge, budget = court.opened(70)

    def slowly(*_):
        budget.seconds = 1
        return court.refit

    court.refitter.refitted = slowly
    court.hear(court.refit, 4)
    judge.refit()
    assert judge.standings.ranking[0].refitted


def test_a_refit_that_is_far_too_late_is_given_up_and_offered(court):
    judge, budget = court.opened(70)

    def slowly(_, tick):
        budget.seconds = 1
        tick()

    court.refitter.refitted = slowly
    judge.refit()
    assert judge.notes[0].startswith("There was no time to refit trial 0.")


def test_teachers_count_as_they_do_in_the_merge(loaded, monkeypatch):
    lessons = {name: (Teacher(model=name, audio="clips.jsonl"), None) for name in ("a", "b", "c", "base")}
    monkeypatch.setattr(loaded.calibrator, "lessons", lessons)
    weighted = [{"model": "a", "parameters": {"weight": 2}}, {"model": "b", "parameters": {"weight": [0.1, 0.3]}}]
    modules = {
        "encoder": {"merge_method": "ties", "parameters": {"density": 0.5}, "models": weighted},
        "decoder": {"merge_method": "regmean", "models": [{"model": "a", "parameters": {"emphasis": 2}}]},
    }
    teachers = Refitter(loaded, *[None] * 4).teachers(Recipe.parse({"base_model": "base", "modules": modules}))
    assert {one.model: one.emphasis for one in teachers} == {"a": 1.5, "b": 0.05, "base": 1}
