"""A broken merge is refused by every way in, and a sound one is not."""

import json
import shutil

import pytest
import torch
from ctc_models import make, save, shaken
from safetensors.torch import save_file

import evomerge
from evomerge import InputError, Recipe
from evomerge.checkpoints.loader import ModelLoader
from evomerge.merging.ancestry import check_descent, kinship
from tiny import record, save_fine_tune, save_whisper, weights


def soup(*models, **keys):
    return {"merge_method": "linear", "parameters": {"weight": 1}, "models": list(map(str, models)), **keys}


def piece(*sources):
    return {"sources": [{"model": str(model), "layer_range": [start, end]} for model, start, end in sources]}


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture(scope="module")
def unrelated(tmp_path_factory):
    return save_whisper(tmp_path_factory.mktemp("unrelated") / "unrelated", seed=9)


@pytest.fixture(scope="module")
def graft(family, unrelated):
    """The encoder of `b`, under a decoder that was begun anew."""
    folder = shutil.copytree(family / "b", unrelated.with_name("graft"))
    decoder = {name: tensor for name, tensor in weights(unrelated).items() if name.startswith("model.decoder")}
    save_file(weights(folder) | decoder, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def broken(family, unrelated, graft):
    """Recipes, each with the words of its refusal."""
    base, a, b = (str(family / name) for name in ("base", "a", "b"))
    gentle = [save_fine_tune(family / "base", unrelated.with_name(name), seed, 0.01) for seed, name in enumerate("xy")]
    passed = {"merge_method": "passthrough"}

    def filtered(text):
        return {"parameters": {"weight": [{"filter": text, "value": 2}, {"value": 1}]}}

    return {
        "sum": (soup(*gentle, parameters={"weight": 1, "normalize": False}), "validation failed"),
        "soup": (soup(a, unrelated), "unrelated does not descend from"),
        "wrong base": (soup(a, b, merge_method="ties", base_model=str(unrelated)), "does not descend from .*unrelated"),
        "graft": (soup(a, graft), "graft does not descend from .* in decoder"),
        "part of a graft": ({"modules": {"decoder.mlp": soup(a, graft)}}, "in decoder"),
        "blended slice": (
            {**soup(), "models": None, "modules": {"encoder": {"slices": [piece((a, 0, 2), (unrelated, 0, 2))]}}},
            "does not descend",
        ),
        "stacked slices": (
            {**passed, "modules": {"encoder": {"slices": [piece((a, 0, 1)), piece((unrelated, 1, 2))]}}},
            "does not descend",
        ),
        "reference": ({"reference": str(unrelated), "modules": {"encoder": soup(a, b)}}, "does not descend"),
        "filter": (soup(a, b, **filtered("mlp")), "'mlp' matches no tensor. Their names look like model"),
        "one model's filter": (soup(a) | {"models": [a, {"model": b, **filtered("FC1")}]}, "'FC1' matches no"),
        "another module's filter": ({"modules": {"encoder": soup(a, b, **filtered("embed_tokens"))}}, "matches no"),
        "empty selection": (
            {"merge_method": "sce", "base_model": base, "models": [a], "parameters": {"select_topk": 0.5}},
            "would drop all of",
        ),
    }


def test_a_broken_merge_is_refused_and_replaces_nothing(broken, family, tmp_path):
    good = evomerge.merge(soup(family / "a", family / "b"), tmp_path / "good")
    before = contents(tmp_path)
    for recipe, message in broken.values():
        for out in (good, tmp_path / "new.safetensors"):
            with pytest.raises(InputError, match=f"(?s){message}.*--force"):
                evomerge.merge(recipe, out, overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("case", ["sum", "soup", "filter"])
def test_merge_and_check_end_with_status_2_and_a_forced_merge_is_recorded_as_failed(case, broken, tmp_path, cli):
    Recipe.parse(broken[case][0]).save(file := tmp_path / "recipe.yaml")
    assert cli("merge", file, tmp_path / "out")[0] == cli("check", file)[0] == 2
    assert cli("merge", file, tmp_path / "out", "--force")[0] == 0
    report = record(tmp_path / "out")["validation"]
    assert not report["passed"]
    assert "/" not in json.dumps(report)


def test_a_blend_with_an_unrelated_model_is_refused_even_in_a_dry_run(family, unrelated, tmp_path, cli):
    for flags in ([], ["--dry-run"]):
        status, _, err = cli("blend", family / "a", unrelated, tmp_path / "out", *flags)
        assert (status, "does not descend" in err, list(tmp_path.iterdir())) == (2, True, [])
    assert cli("blend", family / "a", unrelated, tmp_path / "out", "--force")[0] == 0


def test_what_is_unrelated_only_where_it_is_not_blended_is_merged(family, unrelated, graft, tmp_path):
    a = family / "a"
    weight = [{"filter": "embed_tokens", "value": 2}, {"value": 1}]
    for number, recipe in enumerate(
        [
            {"reference": str(graft), "modules": {"encoder": soup(a, graft)}},
            {"modules": {"default": soup(a, graft), "decoder": soup(graft)}},
            soup(a, family / "b", reference=str(unrelated)),
            {
                **soup(),
                "models": None,
                "parameters": {"weight": weight},
                "modules": {m: {"models": [str(a)]} for m in ("encoder", "decoder")},
            },
        ]
    ):
        assert record(evomerge.merge(recipe, tmp_path / str(number)))["validation"]["passed"]


def test_a_pruned_model_is_related_to_the_one_that_its_layers_came_from(tmp_path):
    teacher = save_whisper(tmp_path / "teacher", encoder_layers=4)
    recipe = {"merge_method": "passthrough", "modules": {"encoder": {"slices": [piece((teacher, 2, 4))]}}}
    load = ModelLoader()
    pruned = load(str(save_fine_tune(evomerge.merge(recipe, tmp_path / "pruned"), tmp_path / "tuned", 1, 0.03)))
    for pair in ((load(str(teacher)), pruned), (pruned, load(str(teacher)))):
        assert min(kinship(*pair).values()) > 0.9


def test_fine_tunes_with_heads_of_their_own_descend_from_a_base_without_one(tmp_path):
    tuned, other = shaken(make("hubert"), 1), shaken(make("hubert"), 2)
    torch.nn.init.normal_(other.lm_head.weight)
    make("hubert").hubert.save_pretrained(tmp_path / "base")
    load = ModelLoader()
    base = load(str(tmp_path / "base"))
    a, b, c = (load(str(save(m, tmp_path / n))) for n, m in {"a": tuned, "b": other, "c": make("hubert", 5)}.items())
    assert kinship(a, b).keys() == kinship(base, a).keys() == {"encoder"}
    with pytest.raises(InputError, match=r"^c does not descend from the base"):
        check_descent("the base", base, {"a": a, "b": b, "c": c})
