import hashlib
import json
import shutil
from importlib.metadata import version

import pytest
import torch

import evomerge
from evomerge.checkpoints.loader import ModelLoader
from evomerge.strategies.interpolation import Linear
from tiny import DEMO, WHISPER, record, save_fine_tune, weights


def soup(*models, **parameters):
    return {"merge_method": "linear", "parameters": {"weight": 1, **parameters}, "models": list(map(str, models))}


@pytest.fixture(scope="module")
def light(family, tmp_path_factory):
    """Two fine-tunes that stay within 3% of the base, as real ones do."""
    folder = tmp_path_factory.mktemp("light")
    return [save_fine_tune(family / "base", folder / name, seed, 0.01) for seed, name in enumerate("xy")]


def test_the_record_has_the_recipe_the_parents_hashes_the_versions_and_the_report(family, tmp_path):
    recipe = {**soup(family / "a", family / "b"), "merge_method": "ties", "base_model": str(family / "base")}
    stored = record(evomerge.merge(recipe, tmp_path / "out"))
    assert stored["format"] == 1
    assert stored["parents"] == [
        {
            "name": name,
            "fingerprint": ModelLoader()(str(family / name)).fingerprint,
            "files": {
                "model.safetensors": hashlib.sha256((family / name / "model.safetensors").read_bytes()).hexdigest()
            },
        }
        for name in ("base", "a", "b")
    ]
    assert stored["versions"]["torch"] == version("torch")
    report = stored["validation"]
    assert (report["passed"], report["failures"], report["transcription"]) == (True, [], None)
    assert report["shapes"]["tensors"] == len(weights(tmp_path / "out")) > report["distributions"]["tensors"] > 20

    again = evomerge.merge(evomerge.Recipe.parse(stored["recipe"]).located([family]), tmp_path / "again")
    assert {f.name: f.read_bytes() for f in again.iterdir()} == {
        f.name: f.read_bytes() for f in (tmp_path / "out").iterdir()
    }


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda tensor: tensor[None], "linear gave the shape"),
        (lambda tensor: tensor * torch.nan, "the merged model"),
        (lambda tensor: tensor / 0, "the merged model"),
    ],
)
def test_a_method_that_gives_a_wrong_shape_or_no_number_writes_nothing(fault, message, light, tmp_path, monkeypatch):
    monkeypatch.setattr(Linear, "merge", lambda _, parents, *__: fault(parents.stored[0]))
    with pytest.raises((evomerge.InputError, evomerge.RunError), match=message):
        evomerge.merge(soup(*light), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_plug_in_merges_into_shards_or_one_file_with_the_record_beside_it(light, tmp_path, cli, request):
    (tmp_path / "mine.py").write_text(
        "from evomerge.strategies import interpolation\n"
        "class Mine(interpolation.Linear):\n    name, aliases = 'mine', ()\n"
    )
    (recipe := tmp_path / "recipe.yaml").write_text(json.dumps({**soup(*light), "merge_method": "mine"}))
    request.addfinalizer(lambda: evomerge.unload_method("mine"))
    assert cli("merge", recipe, tmp_path / "out", "--max-shard-gib", 0.001, "--plugin", tmp_path / "mine.py")[0] == 0
    assert len(list((tmp_path / "out").glob("model-*.safetensors"))) > 1
    assert cli("merge", recipe, tmp_path / "one.pt", "--format", "pytorch")[0] == 0
    assert "model.encoder.conv1.weight" in torch.load(tmp_path / "one.pt")
    beside = json.loads((tmp_path / "one.pt.evomerge.json").read_text())
    assert {key for key, value in record(tmp_path / "out").items() if beside[key] != value} == {"written", "seal"}


def test_odd_weights_are_refused_unless_forced(light, tmp_path, cli, caplog):
    evomerge.Recipe.parse(soup(*light, normalize=False)).save(recipe := tmp_path / "sum.yaml")
    status, _, err = cli("merge", recipe, tmp_path / "out")
    assert (status, "2 times the size of its parents" in err) == (2, True)
    assert list(tmp_path.iterdir()) == [recipe]

    assert cli("merge", recipe, tmp_path / "out", "--force")[0] == 0
    assert "FAILED VALIDATION" in caplog.text
    report = record(tmp_path / "out")["validation"]
    worst = report["distributions"]["worst"][0]
    assert not (report["passed"] or report["distributions"]["passed"])
    assert worst["size"] == pytest.approx(2, rel=0.05)


@pytest.mark.parametrize("total", [0.8, 0.9, 1.1, 1.2])
def test_weights_that_miss_a_sum_of_one_by_a_tenth_are_refused(total, light, tmp_path):
    with pytest.raises(evomerge.InputError, match=r"tensors are about [\d.]+ times their parents") as refusal:
        evomerge.merge(soup(*light, weight=total / 2, normalize=False), tmp_path / "out")
    assert float(str(refusal.value).partition("about ")[2].split()[0]) == pytest.approx(total, abs=0.01)
    evomerge.merge(soup(*light, weight=0.5 + (total - 1) / 20, normalize=False), tmp_path / "out")


@pytest.mark.parametrize(
    ("method", "parameters"),
    [("ties", {"density": 0.2, "lambda": 2}), ("dare", {"density": 0.1}), ("task_arithmetic", {"weight": -1})],
)
def test_bold_merges_of_real_adapters_pass(method, parameters, tmp_path):
    recipe = {**soup(*(DEMO / "experts").iterdir(), **parameters), "merge_method": method, "base_model": WHISPER}
    stored = record(evomerge.merge(recipe, tmp_path / "out"))
    assert stored["validation"]["distributions"]["tensors"] > 0
    assert set(stored["parents"][1]["files"]) == {"model.safetensors", "adapter_model.safetensors"}
    shutil.rmtree(tmp_path / "out")


def test_a_copy_that_the_recipe_silences_is_not_odd(family, tmp_path):
    recipe = {"merge_method": "passthrough", "parameters": {"scale": [{"filter": "fc2", "value": 0}]}}
    out = evomerge.merge({**recipe, "models": [str(family / "a")]}, tmp_path / "out")
    assert not weights(out)["model.encoder.layers.0.fc2.weight"].any()
