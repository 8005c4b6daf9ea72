"""Which trials become finalists, with given errors. They are all stored beforehand, so no worker starts."""

import time
from types import SimpleNamespace

import pytest

from evomerge.calibration.settings import Teacher
from evomerge.evaluation.evaluator import Transcript
from evomerge.recipes.candidate import Candidate
from evomerge.recipes.recipe import Recipe
from evomerge.scoring.subsets import Samples
from evomerge.scoring.workspace import Workspace
from evomerge.searching.budget import Budget, OutOfTime
from evomerge.searching.finalists import FinalistSelector
from evomerge.searching.refitting import Refitter, RefitUnavailable
from evomerge.searching.samplers.sampler import POPULATION
from evomerge.searching.trials import Trial, TrialLog
from evomerge.store.run_folder import RunFolder
from evomerge.store.run_record import RunRecord, RunWriter
from evomerge.study.loaded import LoadedStudy
from evomerge.workers.local_pool import LocalPool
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
def stage(loaded, tmp_path, monkeypatch):
    """Trial 0 has five errors in each utterance, and the base nine in those of its first sample."""
    monkeypatch.setenv("EVOMERGE_CACHE_GB", "0")
    monkeypatch.setattr(LocalPool, "wait", lambda _: pytest.fail("more was scored than is needed"))
    monkeypatch.setattr(loaded.calibration, "refit_cost", lambda _, lanes: COST * lanes)
    workspace = workspace_in(tmp_path, loaded, seconds_per_utterance=1)
    log = TrialLog(workspace.folder.database, loaded.space.dimensions)
    start, refit = loaded.space.starts[0], Candidate("refit", Recipe.model_construct(), "refit")
    workspace.fitter = SimpleNamespace(refit=lambda *_: refit)

    def give(candidate, errors, indices=range(SIZE), proxy=None):
        text = Transcript("no " * errors + "yes " * (WORDS - errors), ())
        workspace.results.add(candidate, "dev", proxy, ((("main", index), text) for index in indices))

    def opened(seconds_left):
        budget = Budget(workspace, time.monotonic() - (600 - seconds_left - workspace.writer.record.seconds))
        selector = FinalistSelector(workspace, log, budget)
        give(loaded.candidate(start), 5)
        give(loaded.baselines["base"], 9, workspace.samples.check.indices["main"])
        selector.open(start)
        return selector, budget

    return SimpleNamespace(give=give, opened=opened, refit=refit, workspace=workspace)


def workspace_in(folder, loaded, **known):
    writer = RunWriter(folder / "run.json", RunRecord(inputs={}, models={}, versions={}, **known))
    return Workspace(loaded, RunFolder(folder), writer, LocalPool(None))


def test_a_base_that_lost_its_race_by_a_fluke_still_wins(stage, loaded):
    selector, _ = stage.opened(500)
    assert [finalist.trial for finalist in selector.leaderboard.ranking] == [0]
    stage.give(loaded.baselines["base"], 0, set(range(SIZE)) - set(stage.workspace.samples.check.indices["main"]))
    selector.settle_base()
    assert [finalist.trial for finalist in selector.leaderboard.ranking] == [None, 0]


def refitter(stage, seconds_left):
    """With trial 0, which is what it is to refit."""
    selector, budget = stage.opened(seconds_left)
    return Refitter(stage.workspace, budget), budget, Trial(0, {}, selector.leader.candidate, None)


@pytest.mark.parametrize(("left", "reserve"), [(70, SIZE + COST), (50, 0)])
def test_time_is_kept_for_a_refit_only_if_it_would_do(left, reserve, stage):
    fitting, budget, trial = refitter(stage, left)
    budget.keep_time_for(fitting.work(trial.candidate.recipe))
    assert budget.reserve == reserve


def test_a_resumed_run_prices_the_refit_for_its_workers_before_they_start(stage, monkeypatch):
    for lanes in (8, 0):
        monkeypatch.setattr(stage.workspace.pool, "lanes", lanes)
        fitting, _, trial = refitter(stage, 500)
        assert fitting.work(trial.candidate.recipe) == SIZE + 8 * COST


def test_a_new_run_knows_the_pace_and_the_workers_from_the_cache(loaded, tmp_path, monkeypatch):
    monkeypatch.setenv("EVOMERGE_HOME", str(tmp_path / "home"))

    first = workspace_in(tmp_path, loaded)
    first.scorer, first.pool.lanes = SimpleNamespace(seconds_per_utterance=0.5), 8
    Budget(first, 0).book()
    later = Budget(workspace_in(tmp_path, loaded), 0)
    assert (later.estimate(10), later.lanes) == (5, 8)


def test_the_time_left_counts_down_from_what_is_expected_and_never_passes_the_limit(stage):
    _, budget = stage.opened(500)
    budget.expect(100, 10, 0)
    assert budget.seconds_to_end(0) == pytest.approx(100 + 10 * 2, abs=1)
    budget.time_trials(POPULATION, POPULATION * 5)
    budget.time_trials(1, 60)
    assert budget.seconds_to_end(4) == pytest.approx(100 + 6 * 5, abs=1)
    budget.expect(1000, 0, 0)
    assert budget.seconds_to_end(0) == pytest.approx(budget.seconds_left, abs=1)


def test_no_finalist_is_begun_that_would_not_end_in_time(stage, loaded):
    selector, _ = stage.opened(30)
    with pytest.raises(OutOfTime):
        selector.promote(9, loaded.candidate(loaded.starts[1]), None, 1)


@pytest.mark.parametrize(
    ("lead", "fewer", "decoded", "confirmed"),
    [(1.5, 1, 40, False), (1, 9, 40, True), (0, 1, 40, True), (1, -1, 8, False), (0, -1, 8, False)],
)
def test_a_lead_must_hold_on_all_of_dev_by_the_proxy_first(lead, fewer, decoded, confirmed, stage, loaded):
    """The trial has one error fewer in so many utterances. One that falls behind needs no more than it has decoded."""
    selector, _ = stage.opened(500)
    stage.workspace.samples = Samples({"main": [WORDS] * SIZE}, 1, 0)
    sample = {len(one.keys): one.indices["main"] for one in stage.workspace.samples.for_finalists}
    candidate, proxy = loaded.candidate(loaded.starts[1]), SimpleNamespace(name="quick")
    for one in (selector.leader.candidate, candidate):
        stage.give(one, 5, sample[decoded], proxy)
    stage.give(candidate, 4 if fewer > 0 else 6, sample[16 if fewer > 0 else 8][: abs(fewer)], proxy)
    stage.give(candidate, 4)
    assert selector.promote(9, candidate, proxy, lead) is confirmed
    assert (9 in [finalist.trial for finalist in selector.leaderboard.ranking]) is confirmed


def test_a_refit_that_loses_is_named_and_not_tried_again(stage):
    first, _, trial = refitter(stage, 500)
    stage.give(stage.refit, 7, stage.workspace.samples.pool.indices["main"])
    assert first.refit(trial, None) is None
    stage.workspace.fitter.refit = None
    again, _, _ = refitter(stage, 500)
    assert again.refit(trial, None) is None
    assert first.notes == again.notes == ["The refit of trial 0 fell behind on a part of dev, and was dropped."]


def test_a_refit_that_is_ready_is_scored_however_late_it_is(stage):
    selector, budget = stage.opened(70)

    def slowly(*_):
        budget.seconds = 1
        return stage.refit

    stage.workspace.fitter.refit = slowly
    stage.give(stage.refit, 4)
    refitted = Refitter(stage.workspace, budget).refit(Trial(0, {}, selector.leader.candidate, None), None)
    selector.promote(0, refitted, None, -1, refitted=True)
    assert selector.leaderboard.ranking[0].refitted


def test_a_refit_that_is_far_too_late_is_given_up_and_offered(stage):
    fitting, budget, trial = refitter(stage, 70)

    def slowly(*_):
        budget.seconds = 1
        stage.workspace.monitor.tick()

    stage.workspace.fitter.refit = slowly
    with pytest.raises(RefitUnavailable):
        fitting.refit(trial, None)
    assert fitting.notes[0].startswith("There was no time to refit trial 0.")


def test_a_leader_with_one_teacher_is_not_refitted_and_the_run_says_so(stage, loaded, monkeypatch):
    teachers = {name: (Teacher(model=name, audio="clips.jsonl"), None) for name in ("a", "unused")}
    monkeypatch.setattr(loaded.calibration, "teachers", teachers)
    monkeypatch.setattr(loaded.calibration, "refit_cost", lambda *_: 0)
    fitting, _, trial = refitter(stage, 500)
    assert fitting.refit(trial, None) is None
    assert fitting.notes == ["Trial 0 is not refitted, since it uses only one model that has audio."]


def test_teachers_count_as_they_do_in_the_merge(loaded, monkeypatch):
    audio = {name: (Teacher(model=name, audio="clips.jsonl"), None) for name in ("a", "b", "c", "base")}
    monkeypatch.setattr(loaded.calibration, "teachers", audio)
    weighted = [{"model": "a", "parameters": {"weight": 2}}, {"model": "b", "parameters": {"weight": [0.1, 0.3]}}]
    modules = {
        "encoder": {"merge_method": "ties", "parameters": {"density": 0.5}, "models": weighted},
        "decoder": {"merge_method": "regmean", "models": [{"model": "a", "parameters": {"emphasis": 2}}]},
    }
    teachers = loaded.calibration.teachers_of(Recipe.parse({"base_model": "base", "modules": modules}))
    assert {one.model: one.emphasis for one in teachers} == {"a": 1.5, "b": 0.05, "base": 1}
