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
from evomerge.searching.race import Outcome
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


@pytest.mark.parametrize(("left", "reserve"), [(70, SIZE + COST), (50, 0)])
def test_time_is_kept_for_a_refit_only_if_it_would_do(left, reserve, stage):
    assert stage.opened(left)[1].reserve == reserve


def test_a_resumed_run_prices_the_refit_for_its_workers_before_they_start(stage, monkeypatch):
    monkeypatch.setattr(stage.workspace.pool, "lanes", 8)
    assert stage.opened(500)[1].reserve == SIZE + 8 * COST
    monkeypatch.setattr(stage.workspace.pool, "lanes", 0)
    assert stage.opened(500)[1].reserve == SIZE + 8 * COST


def test_a_new_run_knows_the_pace_and_the_workers_from_the_cache(loaded, tmp_path, monkeypatch):
    monkeypatch.setenv("EVOMERGE_HOME", str(tmp_path / "home"))

    first = workspace_in(tmp_path, loaded)
    first.scorer, first.pool.lanes = SimpleNamespace(seconds_per_utterance=0.5), 8
    Budget(first, 0).book()
    later = Budget(workspace_in(tmp_path, loaded), 0)
    assert (later.estimate(10), later.lanes) == (5, 8)


@pytest.mark.parametrize(("lead", "ending"), [(2.5, OutOfTime), (3.5, pytest.fail.Exception)])
def test_only_a_clear_lead_may_take_the_refits_time(lead, ending, stage, loaded):
    selector, budget = stage.opened(80)
    candidate = loaded.candidate(loaded.starts[1])
    with pytest.raises(ending):  # The one that may goes on to the workers.
        selector.promote_best([Trial(9, {}, candidate, Outcome(32, 0.4, lead, True))], 1, None, True)
    assert budget.reserve == (SIZE + COST if ending is OutOfTime else 0)


@pytest.mark.parametrize(
    ("number", "fewer", "decoded", "confirmed"),
    [(99, 1, 40, False), (99, 9, 40, True), (1, 1, 40, True), (99, -1, 16, False), (1, -1, 16, False)],
)
def test_on_a_large_dev_set_a_lead_must_hold_by_the_proxy_first(number, fewer, decoded, confirmed, stage, loaded):
    """The trial has one error fewer in so many utterances. One that falls behind needs no more than it has decoded."""
    selector, _ = stage.opened(500)
    stage.workspace.samples = Samples({"main": [WORDS] * SIZE}, 1, 0)
    sample = {len(one.keys): one.indices["main"] for one in stage.workspace.samples.for_finalists}
    candidate, proxy = loaded.candidate(loaded.starts[1]), SimpleNamespace(name="quick")
    for one in (selector.incumbent.candidate, candidate):
        stage.give(one, 5, sample[decoded], proxy)
    stage.give(candidate, 4 if fewer > 0 else 6, sample[16][: abs(fewer)], proxy)
    stage.give(candidate, 4)
    selector.promote_best([Trial(number, {}, candidate, Outcome(8, 0.4, 1.5, True))], 1, proxy, True)
    assert (number in [finalist.trial for finalist in selector.leaderboard.ranking]) is confirmed


def test_a_refit_that_loses_is_named_and_not_tried_again(stage):
    selector, _ = stage.opened(500)
    stage.give(stage.refit, 7, stage.workspace.samples.pool.indices["main"])
    selector.refit()
    stage.workspace.fitter.refit = None
    again, budget = stage.opened(500)
    again.refit()
    assert selector.notes == again.notes == ["The refit of trial 0 fell behind on a part of dev, and was dropped."]
    assert (again.leaderboard.ranking[0].refitted, budget.reserve) == (False, 0)


def test_a_refit_that_is_ready_is_scored_however_late_it_is(stage):
    selector, budget = stage.opened(70)

    def slowly(*_):
        budget.seconds = 1
        return stage.refit

    stage.workspace.fitter.refit = slowly
    stage.give(stage.refit, 4)
    selector.refit()
    assert selector.leaderboard.ranking[0].refitted


def test_a_refit_that_is_far_too_late_is_given_up_and_offered(stage):
    selector, budget = stage.opened(70)

    def slowly(*_):
        budget.seconds = 1
        stage.workspace.monitor.tick()

    stage.workspace.fitter.refit = slowly
    selector.refit()
    assert selector.notes[0].startswith("There was no time to refit trial 0.")


def test_a_leader_with_one_teacher_is_not_refitted_and_the_run_says_so(stage, loaded, monkeypatch):
    teachers = {name: (Teacher(model=name, audio="clips.jsonl"), None) for name in ("a", "unused")}
    monkeypatch.setattr(loaded.calibration, "teachers", teachers)
    monkeypatch.setattr(loaded.calibration, "refit_cost", lambda *_: 0)
    selector, _ = stage.opened(500)
    selector.refit()
    assert selector.notes == ["Trial 0 is not refitted, since it uses only one model that has audio."]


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
