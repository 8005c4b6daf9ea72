"""The model that `best/` holds before any has been scored on all of dev."""

import signal

import pytest
import torch
from safetensors.torch import load_file

import evomerge
from evomerge.evaluation.evaluator import Proxy, Transcript
from experiments.cluster.sleeper import Sleeper
from sleepy import sleepy


class Glance(Proxy):
    name = "glance"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    with sleepy(tmp_path_factory.mktemp("first-look")) as study:
        yield study


def forgetful(study):
    """The base is the guard's perfect expert, and the only parent is the other domain's."""
    domains = {"d0": study.domains["d0"] | {"weight": 0, "max_regression": 0.01}, "d1": study.domains["d1"]}
    models = {"base_model": "0.safetensors", "models": {"d1": "1.safetensors"}}
    return study("forgetful", **models, domains=domains, space={"methods": ["task_arithmetic"], "fix": {"weight": 1}})


def interrupted(file, run, monkeypatch, activity, blind_to=None):
    """A search whose proxy hears no errors in the domain that it is blind to. Returns its last progress."""

    class Glancing(Sleeper):
        def proxies(self, examples):
            return [Glance()]

        def screen(self, prepared, drafts, proxy):
            heard = zip(prepared, self.transcribe(prepared, drafts), strict=True)
            return [Transcript("yes " * 8) if clip[0] == blind_to else text for clip, text in heard]

    def press(progress):
        if progress.activity.startswith(activity) and not seen:
            seen.append(progress)
            signal.raise_signal(signal.SIGINT)

    seen = []
    monkeypatch.setenv("EVOMERGE_HOME", str(run.with_name("home")))
    monkeypatch.setattr("experiments.cluster.sleeper.Sleeper", Glancing)
    with pytest.raises(evomerge.SearchInterrupted):
        evomerge.search(file, run, trials=2, pool="local", on_progress=press)
    return seen[0]


def test_a_first_trial_that_looks_good_is_exported_as_provisional_and_gets_its_scores_later(
    study, tmp_path, monkeypatch
):
    file, run = study("plain"), tmp_path / "run"
    progress = interrupted(file, run, monkeypatch, "scoring trial 0")
    assert (progress.has_model, progress.best) == (True, None)
    assert "provisional" in (run / "best" / "README.md").read_text()
    early = load_file(run / "best" / "model.safetensors")

    assert evomerge.search(file, run, trials=1, pool="local").best.trial == 0
    assert "provisional" not in (run / "best" / "README.md").read_text()
    torch.testing.assert_close(load_file(run / "best" / "model.safetensors"), early, rtol=0, atol=0)


def test_one_that_breaks_a_guard_on_the_sample_is_not_exported(study, tmp_path, monkeypatch):
    assert not interrupted(forgetful(study), tmp_path / "run", monkeypatch, "scoring trial 0").has_model
    assert not (tmp_path / "run" / "best").exists()


def test_the_base_replaces_one_that_turns_out_to_break_a_guard(study, tmp_path, monkeypatch):
    file, run = forgetful(study), tmp_path / "run"
    assert interrupted(file, run, monkeypatch, "scoring trial 0", blind_to=0).has_model
    assert not interrupted(file, run, monkeypatch, "scoring the base", blind_to=0).has_model
    base = load_file(file.parent / "0.safetensors")
    torch.testing.assert_close(load_file(run / "best" / "model.safetensors"), base, rtol=0, atol=0)
