"""What a resume accepts, and what becomes of a user's files in a run folder."""

import os
import shutil
import sys
import tarfile
from importlib.metadata import version
from pathlib import Path

import pytest
import torch

import evomerge
from evomerge import InputError, Recipe
from evomerge.checkpoints.loader import ModelLoader
from evomerge.files import hash_file, read_json, write_text
from evomerge.store.run_folder import RunFolder
from tiny import edit_json, record


def resume(folder, inputs):
    with RunFolder(folder).claimed(inputs, {}) as writer:
        return writer.record


@pytest.fixture
def scored(tmp_path):
    resume(tmp_path, {"device": "cpu"})
    RunFolder(tmp_path).write_results("0" * 16, "dev", [{}])
    return tmp_path


def test_an_input_that_an_older_record_could_not_have_is_adopted_once(scored):
    inputs = {"device": "cpu", "code of the space": "1"}
    with pytest.raises(InputError, match="code of the space"):
        resume(scored, inputs)
    edit_json(scored / "run.json", inputs_format=1)
    assert resume(scored, inputs).inputs == inputs
    with pytest.raises(InputError, match="code of the space"):
        resume(scored, inputs | {"code of the space": "2"})


@pytest.mark.parametrize("key", ["reference", "search.refit", "calibration of fr", "domains.my calls.train"])
def test_a_setting_that_was_added_to_the_study_is_not_adopted(scored, key):
    edit_json(scored / "run.json", inputs_format=1)
    with pytest.raises(InputError, match=key):
        resume(scored, {"device": "cpu", key: "new"})


@pytest.mark.parametrize("library", ["torch", "transformers"])
def test_another_release_of_a_decoding_library_is_refused_and_a_patch_is_not(scored, library):
    major, minor = version(library).split(".")[:2]
    edit_json(scored / "run.json", versions={library: f"{major}.{minor}.99"})
    resume(scored, {"device": "cpu"})
    edit_json(scored / "run.json", versions={library: "1.0.0"})
    with pytest.raises(InputError, match=rf"scored with {library} 1\.0\.0"):
        resume(scored, {"device": "cpu"})


@pytest.mark.parametrize("name", ["best.yaml", "decoder.json", "interim.json", "report.html", "tables/mine.csv"])
def test_no_run_begins_where_it_would_write_over_a_file(tmp_path, name):
    write_text(tmp_path / name, "mine")
    with pytest.raises(InputError, match="is not part of a run"):
        resume(tmp_path, {})


def unpack(folder):
    with tarfile.open(Path(__file__).with_name("run-format-1.tar.gz")) as archive:
        archive.extractall(folder, filter="data")
    return folder / "run"


def search(run):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
        return evomerge.search(run.parent / "study.yaml", run, trials=6)


def set_aside(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*.earlier-*"))


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    """A run from before there were ledgers, with a table that was edited then."""
    run = unpack(tmp_path_factory.mktemp("acme"))
    write_text(run / "tables" / "dev.md", "mine")
    search(run)
    return run


@pytest.fixture
def run(resumed, tmp_path):
    return shutil.copytree(resumed, tmp_path / "run")


def test_a_run_without_a_ledger_is_not_taken_for_edited_and_loses_nothing(resumed):
    assert set_aside(resumed) == ["results.earlier-1"]
    assert (resumed / "results.earlier-1" / "tables" / "dev.md").read_text() == "mine"
    assert not any(b"acme" in file.read_bytes() for file in (resumed / "best").iterdir())
    assert "### Test" in (resumed / "best" / "README.md").read_text()


def test_edits_to_a_winner_from_before_there_were_ledgers_stay(tmp_path):
    run = unpack(tmp_path)
    (run / "best" / "README.md").write_text("mine")
    (run / "best.yaml").write_text((run / "best.yaml").read_text() + "# mine")
    search(run)
    assert (run / "best" / "README.md").read_text() == "mine"
    assert (run / "best.earlier-1.yaml").read_text().endswith("# mine")


def test_the_exported_recipes_pin_their_models_and_the_device(resumed, tmp_path):
    [model] = evomerge.export(resumed, tmp_path)
    for file in (resumed / "best.yaml", model.with_suffix(".yaml")):
        pins = Recipe.load(file).pins
        assert (pins.device, len(pins.models)) == ("cpu", 3)
        assert all(ModelLoader()(name).fingerprint == pin for name, pin in pins.models.items())
    assert record(model)["device"] == "cpu"


def test_a_report_keeps_edited_and_added_files(run):
    for name in ("report.html", "tables/test.csv", "tables/pareto.xlsx"):
        (run / name).write_text(name)
    evomerge.report(run)
    kept = ("report.earlier-1.html", "tables/test.earlier-1.csv", "tables/pareto.xlsx")
    assert [(run / name).read_text() for name in kept] == ["report.html", "tables/test.csv", "tables/pareto.xlsx"]
    assert "<html" in (run / "report.html").read_text()


def test_an_export_keeps_an_edited_recipe_and_refuses_an_edited_model(resumed, tmp_path):
    [model] = evomerge.export(resumed, tmp_path)
    evomerge.export(resumed, tmp_path, overwrite=True)
    assert set_aside(tmp_path) == []
    model.with_suffix(".yaml").write_text("mine")
    evomerge.export(resumed, tmp_path, overwrite=True)
    assert (tmp_path / f"{model.name}.earlier-1.yaml").read_text() == "mine"
    (model / "model.safetensors").write_text("mine")
    with pytest.raises(InputError, match=r"such as model\.safetensors"):
        evomerge.export(resumed, tmp_path, overwrite=True)


def test_a_merge_from_before_there_were_ledgers_is_replaced_only_by_the_same_weights(resumed, tmp_path):
    old = unpack(tmp_path) / "best"
    other = shutil.copytree(old, tmp_path / "other")
    evomerge.merge(resumed / "best.yaml", old, overwrite=True)
    low = {"merge_method": "linear", "parameters": {"weight": 1}, "models": [str(tmp_path / "low.safetensors")]}
    evomerge.merge(low, other, overwrite=True)
    assert set_aside(tmp_path) == ["other.earlier-1"]
    assert hash_file(tmp_path / "other.earlier-1" / "model.safetensors") == hash_file(old / "model.safetensors")


def test_a_run_that_used_cuda_is_exported_on_the_cpu_only_on_request(run, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    edit_json(run / "run.json", inputs=read_json(run / "run.json")["inputs"] | {"device": "cuda"})
    with pytest.raises(InputError, match="--device cpu"):
        evomerge.export(run, tmp_path / "out")
    [model] = evomerge.export(run, tmp_path / "out", device="cpu")
    assert Recipe.load(model.with_suffix(".yaml")).pins.device == "cpu"
