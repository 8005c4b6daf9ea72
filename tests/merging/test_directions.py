"""regmean solved once, against regmean solved from each model's Gram matrices."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import evomerge
from evomerge import InputError
from evomerge.building.from_files import FileMerge
from evomerge.calibration.statistics import Statistics, linear_shapes
from evomerge.checkpoints.loader import ModelLoader
from evomerge.recipes.recipe import Recipe
from evomerge.searching.trials import TrialLog
from evomerge.study.loaded import LoadedStudy
from experiments.corpus.studies import write_study
from experiments.large.random_models import save_adapter
from tiny import DEMO, WHISPER, Listener, record, save_clips, weights

LAYER = "model.encoder.layers.1.fc2.weight"


@pytest.fixture(scope="module")
def folder(family, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parents")
    torch.manual_seed(0)
    for name in ("thin", "other"):
        save_adapter(ModelLoader()(str(family / "base")), str(family / "base"), 2, folder / name)
    for seed, name in enumerate(("first", "second", "third")):
        save_clips(folder / f"{name}.jsonl", ["a b"] * 2, seed)
    return folder


@pytest.fixture
def recipe(family, folder):
    """A full fine-tune and an adapter with audio, one of each without, and a base that has audio."""

    def make(directions, weight=0.7, **parameters):
        def heard(name):
            return {"audio": str(folder / f"{name}.jsonl"), "language": "fr", "directions": directions}

        models = [
            {"model": str(family / "a"), "calibration": heard("first"), "parameters": {"weight": weight}},
            {"model": str(folder / "thin"), "calibration": heard("second"), "parameters": {"emphasis": 2}},
            {"model": str(family / "b"), "parameters": {"weight": 1.2}},
            {"model": str(folder / "other")},
            {"model": str(family / "base"), "calibration": heard("third")},
        ]
        content = {"merge_method": "regmean", "base_model": str(family / "base"), "models": models}
        return Recipe.parse({**content, "parameters": {"lambda": 0.9, **parameters}})

    return make


def changes(recipe):
    load = ModelLoader(recipe.base_model)
    base = load(recipe.base_model)
    with FileMerge(recipe, load, "cpu").built() as (merge, _):
        return {name: merge.read(name) - base.read(name) for name in base.tensors}


def distance(ours, theirs):
    return float((ours - theirs).norm() / theirs.norm())


def test_from_the_same_statistics_they_give_regmean(recipe, monkeypatch):
    monkeypatch.setenv("EVOMERGE_CACHE_GB", "0")
    monkeypatch.setattr("evomerge.merging.directions.SupportsStreaming", type(None))
    ours, theirs = changes(recipe(True)), changes(recipe(False))
    assert 0 < max(distance(ours[name], theirs[name]) for name in ours) < 0.01


def test_a_stream_has_the_layers_of_calibration_and_nearly_their_inputs():
    listener = Listener(WHISPER, DEMO / "pharmacy" / "dev.jsonl", "en", 32)
    evaluator, clips, model = listener.evaluator, listener.prepared[:2], ModelLoader()(WHISPER)
    grams = {name: gram for names, gram in evaluator.layer_inputs(clips).items() for name in names}
    with torch.inference_mode():
        streamed = {name: rows.T @ rows for names, rows in evaluator.layer_stream(model, clips) for name in names}
    assert streamed.keys() == grams.keys() == linear_shapes(model).keys()
    cosines = [torch.cosine_similarity(grams[n].flatten(), streamed[n].flatten(), 0) for n in grams if "fc2" not in n]
    assert min(cosines) > 0.85


def test_the_bits_do_not_depend_on_the_threads(recipe, monkeypatch):
    monkeypatch.setenv("EVOMERGE_CACHE_GB", "0")
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(changes(recipe(True)))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_stored_directions_serve_other_weights_and_nothing_else(recipe, family):
    load = ModelLoader(str(family / "base"))
    with FileMerge(recipe(True), load, "cpu").built() as (_, pinned):
        stored = Statistics(Path(pinned.models[0].calibration.statistics))
        assert stored.direction(LAYER, 0).shape == (16, 32)
        assert [factor.shape for factor in stored.direction(LAYER, 1)] == [(16, 2), (2, 32)]
        assert stored.direction(LAYER, 4) is None

        content = pinned.content()
        content["models"][0]["parameters"]["weight"] = 0
        torch.testing.assert_close(changes(Recipe.parse(content)), changes(recipe(True, weight=0)), rtol=0, atol=0)
        for change in ({"parameters": {"ridge": 0.1}}, {"models": content["models"][:2]}):
            with pytest.raises(InputError, match="only `weight` and `lambda` can change"):
                changes(Recipe.parse(content | change))


def test_settings_that_vary_by_layer_cannot_be_solved_once(recipe):
    with pytest.raises(InputError, match="Remove the key, or the gradients"):
        changes(recipe(True, ridge=[0.01, 0.1]))


def test_a_large_model_gets_them_unasked_unless_its_recipe_is_older(recipe, monkeypatch):
    monkeypatch.setattr("evomerge.calibration.statistics._MOST_GRAM_BYTES", 0)
    for format, expected in ((2, True), (1, None)):
        given = Recipe.parse({**recipe(None).content(), "format": format})
        with FileMerge(given, ModelLoader(given.base_model), "cpu").built() as (_, pinned):
            assert pinned.models[0].calibration.directions is expected


def test_the_recipe_that_a_merge_records_says_that_it_was_solved_once(recipe, monkeypatch, tmp_path):
    monkeypatch.setattr("evomerge.calibration.statistics._MOST_GRAM_BYTES", 0)
    recorded = record(evomerge.merge(recipe(None), tmp_path / "out", strict=False))["recipe"]["models"][0][
        "calibration"
    ]
    content = recipe(None).content()
    for entry in content["models"]:
        entry.get("calibration", {}).update({key: recorded[key] for key in ("sha256", "directions")})
    assert changes(Recipe.parse(content))[LAYER].any()


@pytest.fixture
def study(family, folder, tmp_path, monkeypatch):
    monkeypatch.setattr("evomerge.calibration.statistics._MOST_GRAM_BYTES", 0)

    def save(**more):
        models = {"first": str(family / "a"), "second": str(folder / "thin"), "third": str(family / "b")}
        domains = {name: {"dev": str(folder / f"{name}.jsonl"), "language": "fr"} for name in models}
        content = {"base_model": str(family / "base"), "models": models, "domains": domains}
        write_study(tmp_path, content | {"evaluator": {"max_new_tokens": 3}, "baselines": ["base"]} | more)
        return tmp_path / "study.yaml"

    return save


def test_a_search_keeps_one_file_leaves_models_out_by_weight_and_its_recipes_rebuild(study, tmp_path, monkeypatch):
    run = tmp_path / "run"
    summary = evomerge.search(study(space={"methods": ["regmean"]}), run, trials=6)
    assert (summary.trials, summary.failures) == (6, [])
    calibrations = json.loads((run / "run.json").read_text())["calibrations"]
    assert len({one["statistics"] for one in calibrations.values()}) == 1
    probe = TrialLog(run / "study.db").trials[1].candidate
    block = probe.recipe.blocks()["encoder"]
    assert (probe.label, len(block.models), block.contributors) == ("without first", 3, ("second", "third"))

    [exported] = evomerge.export(run, tmp_path / "exported", trial=1)
    monkeypatch.setenv("EVOMERGE_CACHE_GB", "0")
    for file in (run / "statistics").iterdir():
        file.unlink()
    rebuilt = evomerge.merge(exported.with_suffix(".yaml"), tmp_path / "rebuilt")
    torch.testing.assert_close(weights(rebuilt), weights(exported), rtol=0, atol=0)


def test_a_study_that_searches_the_emphases_keeps_gram_matrices(study):
    space = {"bounds": {"Encoder/Emphasis": [0.5, 2]}}
    assert LoadedStudy(study(), {}).regression
    assert not LoadedStudy(study(space=space), {}).regression
    assert not LoadedStudy(study(search={"directions": False}), {}).regression
    with pytest.raises(InputError, match="they hold `emphasis` and `ridge`"):
        LoadedStudy(study(space=space, search={"directions": True}), {})


@pytest.mark.parametrize("method", ["linear", "task_arithmetic", "regmean"])
def test_adapters_that_stay_factored_give_the_weights_of_format_1(method, family, folder):
    models = [{"model": str(folder / name), "parameters": {"weight": w}} for name, w in (("thin", 0.4), ("other", 1.1))]
    content = {"merge_method": method, "base_model": str(family / "base"), "models": models}
    ours, theirs = (changes(Recipe.parse({**content, "format": format})) for format in (3, 1))
    assert ours[LAYER].any()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6)


def test_the_inputs_of_layers_that_no_model_has_changed_are_kept_too(family, folder, tmp_path):
    tuned = shutil.copytree(family / "base", tmp_path / "tuned")
    tensors = weights(tuned)
    tensors["model.decoder.layers.0.fc1.weight"] += 0.1
    save_file(tensors, tuned / "model.safetensors", {"format": "pt"})
    heard = {"audio": str(folder / "first.jsonl"), "language": "fr", "directions": True}
    models = [{"model": str(tuned), "calibration": heard}]
    recipe = Recipe.parse({"merge_method": "regmean", "base_model": str(family / "base"), "models": models})
    with FileMerge(recipe, ModelLoader(recipe.base_model), "cpu").built() as (_, pinned):
        stored = Statistics(Path(pinned.models[0].calibration.statistics))
        assert LAYER not in stored and stored.read(LAYER).trace() == pytest.approx(32, rel=0.01)
