"""The decision to ship: from given intervals, and at the end of real searches."""

import json

import pytest

import evomerge
from evomerge import InputError, Summary
from evomerge.reporting.decision import decision_table, opening
from evomerge.searching.outputs.decision import decide
from sleepy import PLAIN, sleepy


def decided(mean, guard=None, limit=0.01, words=10_000, guard_on="test"):
    """`mean` and `guard` are the intervals of the winner's differences from production, in points."""

    def change(ends):
        return ends and {"mean": sum(ends) / 200, "interval": [end / 100 for end in ends]}

    def model(name):
        def split(which):
            domains = {"calls": 0.2} | ({"en": 0.1} if guard and which in ("dev", guard_on) else {})
            contrast = {"mean": change(mean), "domains": {d: change(guard if d == "en" else mean) for d in domains}}
            return {"mean": 0.2, "domains": domains, "broken_guards": [], "utterances": name, "contrast": contrast}

        return {"trial": 0, "dev": split("dev"), "test": split("test")}

    size = {"utterances": 100, "length": words, "resampled": "utterances", "units": 100}
    summary = Summary(
        **{"complete": True, "trials": 1, "seconds": 1, "parents": [], "best_parents": {}, "finalists": []},
        metrics={"calls": "wer", "en": "wer"},
        against="production",
        best=model("winner"),
        baselines={"production": model("production")},
        failures=[],
        sizes={split: dict.fromkeys(model("")[split]["domains"], size) for split in ("dev", "test")},
    )
    return summary.model_copy(update={"decision": decide(summary, ["calls"], {"en": limit} if guard else {})})


@pytest.mark.parametrize(
    ("given", "first_line"),
    [
        (((-3, -1),), "Ship: the winner is better than production on test."),
        (((-3, -1), (-0.5, 0.9)), "Ship: the winner is better than production on test, and holds every guard."),
        (((1, 3),), "Do not ship: the winner is 2.0 points worse than production on test."),
        (((-0.2, 0.2),), "Do not ship: the winner gains next to nothing over production on test."),
        (
            ((-3, 1), (1.5, 2.5)),
            "Do not ship: in en the winner is 2.0 points worse than production, and 1 is allowed.",
        ),
        (
            ((-3.9, 1.9),),
            "Too little data to tell: the winner may or may not be better than production. "
            "It would take about 900 test utterances in all (9 times as many).",
        ),
        (
            ((-3, -1), (-0.4, 3.4)),
            "Too little data to tell: the guard of en may or may not hold. "
            "It would take about 1,500 test utterances in en (15 times as many).",
        ),
    ],
)
def test_the_first_line_follows_the_intervals(given, first_line):
    assert opening(decided(*given))[0] == first_line


def test_one_word_is_no_breach_and_a_small_set_without_a_difference_is_no_proof():
    assert decided((-9, -5), (0.5, 0.5), limit=0, words=200).decision.answer == "too little data"
    assert decided((-9, -5), (0, 0), words=200).decision.answer == "too little data"
    assert decided((-9, -5), (0, 0), words=400).decision.answer == "ship"


def test_a_guard_without_a_test_set_is_judged_on_dev():
    rows = decision_table(decided((-3, -1), (2, 4), guard_on="dev")).rows
    assert rows[0] == ["mean", "20.0", "20.0", "-2.0 [-3.0, -1.0]", "better"]
    assert rows[-1] == ["en (dev)", "10.0", "10.0", "+3.0 [+2.0, +4.0]", "guard of 1: broken"]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    with sleepy(tmp_path_factory.mktemp("decision")) as save:
        yield save


def test_the_decision_opens_the_results_is_stored_and_is_the_exit_status(study, tmp_path, cli):
    def search(**changes):
        file = study("plain", space=PLAIN, **changes)
        status, out, _ = cli("search", file, "--out", tmp_path, "--trials", 2, "--gate")
        assert cli("report", tmp_path, "--gate")[0] == status
        answer = json.loads((tmp_path / "summary.json").read_text())["decision"]["answer"]
        assert f"**{answer}**" in (tmp_path / "best" / "README.md").read_text()
        return status, *out.splitlines()[:2]

    merge = "The winner merges m0, m1, m2 and m3 by linear."
    assert search() == (0, "Ship: the winner is better than the base on test.", merge)
    assert search(against="soup") == (3, "Do not ship: the winner is the same model as soup.", merge)
    assert cli("report", tmp_path)[0] == 0


def test_a_domain_without_a_test_set_leaves_too_little_data(study, tmp_path, cli):
    domains = study.domains | {"d0": {key: value for key, value in study.domains["d0"].items() if key != "test"}}
    status, out, _ = cli("search", study("untested", domains=domains), "--out", tmp_path, "--trials", 1, "--gate")
    assert status == 4 and out.splitlines()[0].endswith("Add a test set for d0.")


def test_a_guard_compares_with_the_model_in_production_during_the_search_too(study, tmp_path):
    domains = study.domains | {"d0": study.domains["d0"] | {"max_regression": 0.01}}
    common = {"domains": domains, "space": PLAIN, "baselines": ["soup"]}
    usual = evomerge.search(study("usual", **common), tmp_path / "usual", trials=1)
    file = study("strict", **common, against={"production": "0.safetensors"})
    strict = evomerge.search(file, tmp_path / "strict", trials=6)
    production = strict.baselines["production"].dev.domains["d0"]
    assert strict.best.dev.domains["d0"] <= production + 0.01 < usual.best.dev.domains["d0"]
    assert strict.baselines["soup"].test.broken_guards == ["d0"] != usual.baselines["soup"].test.broken_guards
    with pytest.raises(InputError, match="other settings or files: against"):
        evomerge.search(file, tmp_path / "usual", trials=6)
    with pytest.raises(InputError, match="against: unknown baseline 'suop'"):
        evomerge.check(study("mistyped", against="suop"))
