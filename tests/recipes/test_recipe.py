import contextlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from evomerge import InputError, Recipe
from evomerge.checkpoints.sources import locate
from tiny import WHISPER, merge_tensors, whisper_files

GOOD = """\
merge_method: ties
base_model: base.pt
models:
  - model: a.pt
    parameters: {weight: 1, density: 5e-1}
"""


@pytest.fixture
def recipe_file(tmp_path):
    for name in ("base.pt", "a.pt"):
        (tmp_path / name).touch()
    return tmp_path / "recipe.yaml"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("ties", "dare-ties", "line 1, merge_method: unknown merge method 'dare-ties'. Did you mean 'dare_ties'"),
        ("density", "densty", "line 5, models.0.parameters.densty: not a parameter of ties. Did you mean 'density'"),
        ("base_model", "base_modle", "line 2, base_modle: unknown key. Did you mean 'base_model'"),
        ("5e-1", "50", "line 5, .*density: it must lie between 0 and 1"),
        ("5e-1", ".nan", "expected a number"),
        ("5e-1", "'0,5'", "expected a number"),
        ("weight: 1, ", "", "line 4, models.0: `weight` is missing"),
        ("weight: 1", "weight: 1, lambda: 2", "all models share this parameter"),
        ("weight: 1", "weight: 1, weight: 2", "line 5: not valid YAML .*duplicate key"),
        ("base_model: base.pt\n", "", "ties needs `base_model`"),
        ("a.pt", "b.pt", "line 4, models.0: there is no file or folder 'b.pt'"),
        ("models:", "chat_template: auto\nmodels:", "line 3, chat_template: this key is not supported"),
        ("models:", "models:\n  - a.pt", "listed twice"),
        ("  - model", "\t- model", "line 4: not valid YAML"),
        ("merge_method", "format: 4\nmerge_method", "line 1, format"),
        (GOOD, "", "expected `key: value` entries"),
    ],
)
def test_a_mistake_is_named_with_its_place(old, new, message, recipe_file):
    recipe_file.write_text(GOOD.replace(old, new))
    with pytest.raises(InputError, match=message):
        Recipe.load(recipe_file)


def test_a_file_saved_on_windows_reads_the_same_and_survives_a_round_trip(recipe_file):
    recipe_file.write_text(GOOD)
    clean = Recipe.load(recipe_file)
    recipe_file.write_text(GOOD.replace("a.pt", ".\\a.pt"), encoding="utf-8-sig", newline="\r\n")
    assert Recipe.load(recipe_file) == clean
    clean.save(recipe_file)
    assert Recipe.load(recipe_file) == clean


def test_paths_are_sought_in_the_working_directory_then_beside_the_recipe(recipe_file, tmp_path_factory, monkeypatch):
    recipe_file.write_text(GOOD)
    here = tmp_path_factory.mktemp("here")
    (here / "a.pt").touch()
    monkeypatch.chdir(here)
    recipe = Recipe.load(recipe_file)
    assert (recipe.base_model, recipe.models[0].model) == (str(recipe_file.parent / "base.pt"), str(here / "a.pt"))


def test_every_form_of_a_reference_means_the_same():
    def model(entry):
        return Recipe.parse({"merge_method": "passthrough", "models": [entry]}).models[0].model

    adapter = {"path": "me/fr", "revision": "v2"}
    assert model({"model": {"model": "base", "lora": adapter}}) == model("base+me/fr@v2") == "base+me/fr@v2"
    assert model({"model": "base", "lora": "fr"}) == "base+fr"
    with pytest.raises(InputError, match=r"models\.0\.model\.override_architecture: this key is not supported"):
        model({"model": {"model": "base", "override_architecture": "Other"}})


def test_every_model_of_slices_and_tokens_is_sought_beside_the_recipe(recipe_file):
    recipe_file.write_text("""\
merge_method: ties
parameters: {weight: 1}
tokenizer: {source: a.pt, tokens: {x: {source: base.pt}, y: }}
modules:
  default:
    slices:
      - {base_model: base.pt, residual_weight: 0.5, sources: [{model: a.pt, layer_range: [0, 2]}]}
""")
    recipe, base, a = Recipe.load(recipe_file), *(str(recipe_file.parent / name) for name in ("base.pt", "a.pt"))
    assert recipe.tokenizer.models(None) == [a, base]
    assert [block.sources for block in recipe.blocks().values()] == [(base, a)]
    recipe.save(recipe_file)
    assert Recipe.load(recipe_file) == recipe


def test_a_parameter_that_mergekit_would_ignore_is_noted_and_has_no_effect(tmp_path, caplog):
    models, base = [{"w": torch.arange(4.0)}], {"w": torch.zeros(4)}
    parameters = {"weight": 1, "density": 0.5, "int8_mask": True}
    assert merge_tensors(tmp_path, "task_arithmetic", models, base, parameters=parameters)["w"].tolist() == [0, 1, 2, 3]
    assert "task_arithmetic has no `density`" in caplog.text
    assert "int8_mask" not in caplog.text
    for method, name in [("task_arithmetic", "densty"), ("regmean", "density")]:
        with pytest.raises(InputError, match=f"{name}: not a parameter of {method}"):
            merge_tensors(tmp_path, method, models, base, parameters={"weight": 1, name: 0.5})


def test_calibration_is_refused_where_layers_move():
    entry = {"model": "a", "calibration": "a.jsonl"}
    with pytest.raises(InputError, match="cannot go with `match_layers`"):
        Recipe.parse({"merge_method": "regmean", "base_model": "b", "models": [entry], "match_layers": "similarity"})


NAMES = [f"encoder.layers.{layer}.fc1.weight" for layer in range(5)] + ["encoder.layer_norm.weight"]


def applied_weights(folder, own=None, **recipe):
    ones, zeros = ({name: torch.full((1,), value) for name in NAMES} for value in (1.0, 0.0))
    merged = merge_tensors(folder, "task_arithmetic", [ones], zeros, own and {"weight": [own]}, **recipe)
    return [merged[name].item() for name in NAMES]


def test_a_gradient_runs_over_the_layers_and_gives_its_first_value_elsewhere(tmp_path):
    assert applied_weights(tmp_path, [1, 3, 2]) == [1, 2, 3, 2.5, 2, 1]


def test_the_first_matching_filter_wins_and_no_match_falls_to_the_next_level(tmp_path):
    own = [{"filter": "layers.1.", "value": 5}, {"filter": "fc1", "value": 2}]
    assert applied_weights(tmp_path, own, parameters={"weight": 7}) == [2, 5, 2, 2, 2, 7]
    with pytest.raises(InputError, match=r"layer_norm\.weight: no filter of `weight` matches"):
        applied_weights(tmp_path, own)


KEYS = st.sampled_from(
    [
        *("models", "model", "modules", "encoder", "parameters", "weight", "filter", "value", "dtype", 1),
        *("slices", "sources", "layer_range", "lora", "tokenizer", "tokenizer_source", "tokens", "source", "kind"),
    ]
)
ANYTHING = st.recursive(
    st.none() | st.booleans() | st.floats() | st.sampled_from(["", "a", "linear"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
)


@given(key=KEYS, value=ANYTHING, weight=ANYTHING)
def test_any_content_gives_a_recipe_or_an_input_error(key, value, weight):
    good = {"merge_method": "linear", "models": ["a"], "parameters": {"weight": 1}}
    for content in ({**good, key: value}, {**good, "parameters": {"weight": weight}}):
        with contextlib.suppress(InputError):
            recipe = Recipe.parse(content)
            assert Recipe.parse(recipe.content()) == recipe


def test_a_folder_named_like_a_hub_owner_does_not_hide_the_hub(tmp_path):
    whisper_files()
    (tmp_path / "openai").mkdir()
    assert locate(WHISPER, [tmp_path]) == WHISPER
    assert locate("openai/not-yet-here@main", [tmp_path]) == "openai/not-yet-here@main"
    with pytest.raises(InputError, match="write openai/not-yet-here@main"):
        locate("openai/not-yet-here", [tmp_path])


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32, torch.float8_e4m3fn])
def test_quantised_parents_are_refused(dtype, tmp_path):
    model = {"fc.weight": torch.ones(2, 2).to(dtype), "fc.scale": torch.ones(2)}
    with pytest.raises(InputError, match=r"is quantised: fc\.weight"):
        merge_tensors(tmp_path, "linear", [model, model], parameters={"weight": 1})
