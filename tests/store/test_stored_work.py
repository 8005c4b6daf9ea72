"""`work-0.1.0.tar.xz` is a user's folder as release 0.1.0 (commit 23a3210) left it. Never make it anew.

It has a random Whisper of 16,000 weights, `base`, its fine-tunes `fr` and `it`, clips of noise, and what these made:

    evomerge search study.yaml --out run --trials 10
    evomerge export run export --top 2 --statistics
    evomerge compare study.yaml --out comparison --methods ties,regmean --trials 2
    evomerge merge merged.yaml merged

Beside them are a task vector of `it`, and in `home/` a registry of five names.
"""

import json
import shutil
import tarfile
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml

import evomerge
from evomerge.files import hash_file, hash_values, read_json
from evomerge.searching.trials import TrialLog

MADE_IN = "/tmp/stored"
EXPORTS = ("trial-0-refitted", "trial-0")
TRIALS = 10


@pytest.fixture
def work(tmp_path, monkeypatch):
    """As if it had been made in this folder, and with the releases of the libraries that are installed."""
    with tarfile.open(Path(__file__).with_name("work-0.1.0.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    for file in [*tmp_path.rglob("*.json"), *tmp_path.rglob("*.yaml")]:
        file.write_bytes(file.read_bytes().replace(MADE_IN.encode(), bytes(tmp_path)))
    for file in tmp_path.glob("*/run.json"):
        record = read_json(file)
        record["versions"] |= {name: version(name) for name in ("torch", "transformers")}
        if record["exported"]:
            record["exported"] = hash_values(yaml.safe_load(file.with_name("best.yaml").read_text()))
        file.write_text(json.dumps(record))
    monkeypatch.setenv("EVOMERGE_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def weights_of(model):
    return hash_file(Path(model, "model.safetensors"))


def holds(new, old):
    """Later versions may add keys, and SciPy's releases differ in the last digits of a quantile."""
    if isinstance(old, float):
        return new == pytest.approx(old, abs=1e-9)
    if isinstance(old, dict):
        return all(holds(new[key], value) for key, value in old.items())
    return all(map(holds, new, old)) and len(new) == len(old) if isinstance(old, list) else new == old


def test_the_run_is_reported(work):
    tables = {file.name: file.read_text() for file in work.glob("run/tables/*.csv")}
    shutil.rmtree("run/tables")
    Path("run/report.html").unlink()
    assert "regmean" in evomerge.report("run").read_text()
    assert tables and {name: Path("run/tables", name).read_text() for name in tables} == tables


def test_the_runs_finalists_are_exported_with_the_same_weights(work):
    models = evomerge.export("run", "again", top=2, statistics=True)
    assert [(model.name, weights_of(model)) for model in models] == [(n, weights_of(f"export/{n}")) for n in EXPORTS]
    assert weights_of(evomerge.merge(models[0].with_suffix(".yaml"), "rebuilt")) == weights_of("run/best")


def test_the_runs_recipe_rebuilds_its_winner(work):
    assert weights_of(evomerge.merge("run/best.yaml", "rebuilt")) == weights_of("run/best")


@pytest.mark.parametrize("name", EXPORTS)
def test_an_exports_recipe_rebuilds_it_from_its_statistics_and_corrections_alone(name, work):
    shutil.rmtree("run")
    shutil.rmtree("data")
    assert weights_of(evomerge.merge(f"export/{name}.yaml", "rebuilt")) == weights_of(f"export/{name}")


def test_an_export_is_scored_as_the_run_scored_it(work):
    stored = read_json(work / "run" / "summary.json")["finalists"][1]["dev"]["domains"]["fr"]
    assert evomerge.evaluate("export/trial-0", "data/fr-dev.jsonl", language="fr", max_new_tokens=5).mean == stored


def test_the_run_shows_the_same_results_and_goes_on_with_more_trials(work):
    stored, trials = read_json(work / "run" / "summary.json"), TrialLog(work / "run" / "study.db").trials
    summary = evomerge.search("study.yaml", "run", trials=TRIALS).model_dump()
    assert (len(trials), stored["best"]["refitted"]) == (TRIALS, True)
    assert [key for key in ("best", "baselines", "trials", "finalists") if not holds(summary[key], stored[key])] == []

    longer = evomerge.search("study.yaml", "run", trials=TRIALS + 2, workers=1)
    assert (longer.trials, longer.failures) == (TRIALS + 2, [])
    assert TrialLog(work / "run" / "study.db").trials[:TRIALS] == trials
    assert weights_of("run/best") == weights_of(f"export/{EXPORTS[0]}")
    assert not list(work.glob("run/best.earlier-*"))
    assert evomerge.search("study.yaml", "run", trials=TRIALS + 3).trials == TRIALS + 3
    assert list(read_json(work / "run" / "run.json")["refits"]) == ["0"]


def test_the_comparison_shows_the_same_results_and_its_recipes_build(work):
    stored = read_json(work / "comparison" / "comparison.json")
    for recipe in filter(None, (entrant["recipe"] for entrant in stored["entrants"])):
        evomerge.merge(work / "comparison" / recipe, "rebuilt", overwrite=True)
    comparison = evomerge.compare("study.yaml", "comparison", methods="ties,regmean", trials=2, workers=1)
    assert holds(comparison.model_dump()["entrants"], stored["entrants"])


def test_the_registry_lists_its_models_with_their_lineage(work, cli):
    models = {model.name: model for model in evomerge.list_models()}
    kinds = {"both": "merge", "french": "model", "italian": "task vector", "origin": "model", "winner": "merge"}
    assert {name: (model.kind, model.problem) for name, model in models.items()} == {n: (kinds[n], None) for n in kinds}
    assert {parent.name for parent in models["both"].parents} == {"origin", "french", "italian"}
    assert (models["french"].note, models["french"].sha256) == ("A full fine-tune.", weights_of("fr"))
    status, out, _ = cli("models", "list")
    assert status == 0 and all(name in out for name in kinds)


def test_an_old_merge_is_registered_with_its_lineage(work):
    assert {parent.name for parent in evomerge.add_model("again", "merged").parents} == {"origin", "french", "italian"}


def test_a_recipe_of_registered_names_and_a_task_vector_gives_the_same_weights(work, cli):
    status, _, err = cli("merge", "merged.yaml", "rebuilt")
    assert status == 0, err
    assert weights_of("rebuilt") == weights_of("merged")
