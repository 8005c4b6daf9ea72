"""How guards steer a search, and when it ends."""

import pytest
import yaml

import evomerge
from evomerge.reporting.verdict import verdict
from evomerge.searching.trials import TrialLog
from sleepy import sleepy


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    with sleepy(tmp_path_factory.mktemp("schedule")) as study:
        yield study


def guarded(study, limit):
    """Two experts, and a guard on the domain of a third that is not merged."""
    domains = {name: study.domains[name] for name in ("d0", "d1")}
    domains["d2"] = study.domains["d2"] | {"weight": 0, "max_regression": limit}
    models = {f"d{number}": f"{number}.safetensors" for number in range(2)}
    space = {"methods": ["task_arithmetic"], "fix": {"weight": 1.5}}
    return study(f"guard-{limit}", models=models, domains=domains, space=space)


def test_a_search_that_starts_beyond_a_guard_retreats_until_it_holds(study, tmp_path):
    summary = evomerge.search(guarded(study, 0.01), tmp_path, trials=8)
    trials = TrialLog(tmp_path / "study.db").trials
    [first] = [finalist for finalist in summary.finalists if finalist.trial == 0]
    assert first.dev.broken_guards == ["d2"]
    assert "nearer to the base" in [trial.candidate.label for trial in trials]
    assert summary.best.dev.mean < summary.baselines["base"].dev.mean
    assert not summary.best.dev.broken_guards
    assert any("its first trial" in line and "which breaks a guard" in line for line in verdict(summary))


@pytest.mark.slow
def test_it_ends_by_itself_unless_trials_are_asked_for_and_then_goes_on_as_an_unbroken_run(study, tmp_path):
    file = study("plain", space={"kind": "per_module", "methods": ["task_arithmetic"], "fix": {"weight": 0.25}})
    stopped = evomerge.search(file, tmp_path / "run", minutes=60)
    assert stopped.notes[-1].startswith("The search ended by itself")
    assert evomerge.search(file, tmp_path / "run", minutes=90).trials == stopped.trials
    for run in ("run", "unbroken"):
        assert evomerge.search(file, tmp_path / run, trials=stopped.trials + 3).trials == stopped.trials + 3
    assert TrialLog(tmp_path / "run" / "study.db").trials == TrialLog(tmp_path / "unbroken" / "study.db").trials


@pytest.mark.parametrize(("strict", "winner", "in_doubt"), [(True, 1, []), (False, 0, ["d2"])])
def test_a_far_better_merge_whose_guard_is_in_doubt_beats_one_that_holds_it_unless_guards_are_strict(
    study, tmp_path, monkeypatch, strict, winner, in_doubt
):
    monkeypatch.setattr("evomerge.searching.incumbent._LEAST_PENALTY", 0.0)
    content = yaml.safe_load(guarded(study, 0.002).read_text())
    content["space"] = {"methods": ["ties", "task_arithmetic"], "fix": {"weight": 0.1}}  # TIES normalises its weights.
    content["search"] = {"strict_guards": strict}
    summary = evomerge.search(study(f"two-starts-{strict}", **content), tmp_path / "run", trials=2)
    dev = summary.best.dev
    assert (summary.best.trial, dev.broken_guards, dev.guards_in_doubt) == (winner, in_doubt, in_doubt)
    assert verdict(summary)[1].startswith("The guard of d2 is in doubt") == bool(in_doubt)
    assert evomerge.export(tmp_path / "run", tmp_path / "out") == [tmp_path / "out" / f"trial-{winner}"]


def test_if_no_merge_holds_the_guards_the_results_name_one_that_can_be_exported(study, tmp_path):
    content = yaml.safe_load(guarded(study, 0.0).read_text())
    content["domains"]["d0"] |= {"weight": 0, "max_regression": 0}
    content |= {"base_model": "0.safetensors", "models": {"d1": "1.safetensors"}}
    content["space"] = {"methods": ["task_arithmetic"], "fix": {"weight": 1}, "bounds": {"lambda": [0.6, 1]}}
    summary = evomerge.search(study("hopeless", **content), tmp_path, trials=6)
    [advice] = [line for line in verdict(summary) if "evomerge export --trial" in line]
    number = int(advice.split()[1])
    assert summary.best.trial is None
    assert number in [finalist.trial for finalist in summary.finalists if finalist.trial]
