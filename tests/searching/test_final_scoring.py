"""What is scored once the winner is fixed, and what a search is told that it will need."""

import shutil
from types import SimpleNamespace

import pytest

import evomerge
from evomerge import InputError
from evomerge.config.documents import format_yaml, read_yaml
from evomerge.reporting.tables import result_tables
from evomerge.reporting.verdict import verdict
from tones import save_tones


@pytest.fixture
def study(tmp_path):
    return save_tones(tmp_path) / "study.yaml"


def test_a_parent_is_scored_on_its_own_domains_until_the_study_names_it(study, tmp_path):
    summary = evomerge.search(study, tmp_path / "run", trials=4)
    low = summary.baselines["low"]
    assert (low.dev.domains, low.test.domains, low.test.mean, low.test.winner_gap) == (
        {"low": 0},
        {"low": 0},
        None,
        None,
    )
    assert (list(low.test.contrast.domains), low.test.contrast.mean) == (["low"], None)
    assert summary.best_parents["test"].domains == {"low": 0, "high": 0}
    assert ["low", "0.0", "-", "-", "", "", ""] in result_tables(summary)["test"].rows
    assert "Keeping every parent for its own domains would give 0.0% on test." in " ".join(verdict(summary))

    study.write_text(study.read_text() + "\nbaselines: [base, low, high]\n")
    assert evomerge.search(study, tmp_path / "run", trials=4).baselines["low"].test.mean == 0.5


def test_a_parent_that_has_a_mean_is_scored_on_the_guards_too(study, tmp_path):
    content = read_yaml(study)
    content["domains"]["high"] |= {"weight": 0, "max_regression": 0.5}
    study.write_text(format_yaml(content))
    low = evomerge.search(study, tmp_path / "run", trials=2).baselines["low"].test
    assert (low.mean, low.domains) == (0, {"low": 0, "high": 1})


def test_where_scoring_is_slow_only_what_a_user_would_have_anyway_is_scored(study, tmp_path, monkeypatch):
    monkeypatch.setattr("evomerge.searching.budget.Budget.estimate", lambda _, utterances: 100.0 * utterances)
    summary = evomerge.search(study, tmp_path / "run", trials=2)
    scored = {name: (bool(one.dev), bool(one.test)) for name, one in summary.baselines.items()}
    assert scored["base"] == scored["low"] == scored["high"] == (True, True)
    assert (scored["soup"][1], scored["ties"][1]) == (True, False)
    assert "final scoring did not score ties on test" in summary.notes[-1]


def test_a_study_that_does_not_fit_is_refused_with_what_to_change(study, tmp_path, monkeypatch):
    assert not evomerge.check(study).faults
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
        assert "GB of disk" in evomerge.check(study).faults[0]
        with pytest.raises(InputError, match="Free some, or use another --out"):
            evomerge.search(study, tmp_path / "run")
        assert not (tmp_path / "run").exists()
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=10**8))
    assert "0.1 GB is free. Free some, or use a larger machine" in evomerge.check(study).faults[0]
    with pytest.raises(InputError, match=r"0\.1 GB is free"):
        evomerge.search(study, tmp_path / "run")
