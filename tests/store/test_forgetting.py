"""`evomerge cache`, after a real search."""

import json
import shutil

import pytest

import evomerge
from evomerge import InputError
from evomerge.files import cache_folder
from sleepy import PLAIN, sleepy
from tiny import edit_json, save_clips

SECRETS = {"calls": "quetiapine", "radio": "wilco"}


@pytest.fixture(scope="module")
def searched(family, tmp_path_factory):
    folder = tmp_path_factory.mktemp("forgetting")
    for number, (name, word) in enumerate(SECRETS.items()):
        for seed, split in enumerate(("dev", "test")):
            save_clips(folder / name / f"{split}.jsonl", [word] * 2, 2 * number + seed)
    study = {
        "base_model": str(family / "base"),
        "models": {"calls": str(family / "a"), "radio": str(family / "b")},
        "domains": {name: {"dev": f"{name}/dev.jsonl", "test": f"{name}/test.jsonl"} for name in SECRETS},
        "evaluator": {"max_new_tokens": 3},
        "baselines": ["base"],
        "search": {"trials": 1, "refit": False},
    }
    (folder / "study.yaml").write_text(json.dumps(study))
    return folder, evomerge.search(folder / "study.yaml", folder / "run")


def quoting(run, word):
    return [file.name for file in run.rglob("*") if file.is_file() and word.encode() in file.read_bytes()]


def test_a_run_that_does_not_record_its_sets_and_a_mistyped_path_are_refused(searched, tmp_path):
    run, before = shutil.copytree(searched[0] / "run", tmp_path / "run"), evomerge.list_cache()
    with pytest.raises(InputError, match="there is no 'cals'"):
        evomerge.clear_cache("cals", runs=run)
    edit_json(run / "run.json", sets={})
    with pytest.raises(InputError, match="does not record where its sets lie"):
        evomerge.clear_cache(searched[0] / "calls", runs=run)
    assert evomerge.list_cache() == before != []


def test_one_set_is_forgotten_the_search_resumes_and_then_all_is_forgotten(searched, cli):
    folder, summary = searched
    run, calls = folder / "run", folder / "calls"
    (cache_folder() / "of-an-earlier-release.entry").write_text(SECRETS["calls"])
    status, listed, _ = cli("cache")
    assert status == 0 and str(calls / "test.jsonl") in listed and "transcripts" in listed
    assert quoting(run, SECRETS["calls"])

    calls.rename(folder / "deleted")
    assert cli("cache", "clear", calls, "--run", run)[0] == 0
    assert not quoting(run, SECRETS["calls"]) and not quoting(cache_folder(), SECRETS["calls"])
    assert quoting(run, SECRETS["radio"])
    kept = {data for entry in evomerge.list_cache() for data in entry.data}
    assert kept == {str(folder / "radio" / f"{split}.jsonl") for split in ("dev", "test")}
    assert json.loads((run / "summary.json").read_text())["best"] == summary.best.model_dump()

    (folder / "deleted").rename(calls)
    assert evomerge.search(folder / "study.yaml", run).best.test == summary.best.test
    evomerge.clear_cache(runs=run)
    assert evomerge.list_cache() == [] and not any(quoting(run, word) for word in SECRETS.values())


def test_a_run_whose_time_is_spent_keeps_its_winner_after_forgetting(tmp_path):
    with sleepy(tmp_path) as study:
        domains = study.domains | {"d0": study.domains["d0"] | {"weight": 100}}
        file = study("study", domains=domains, space=PLAIN, search={"sample": 4})
        winner = evomerge.search(file, tmp_path / "run", trials=6).best
        evomerge.clear_cache(runs=tmp_path / "run")
        assert evomerge.search(file, tmp_path / "run", trials=6, minutes=1e-4).best == winner
    assert winner.trial > 0
