import hashlib
import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from platformdirs import user_data_path
from safetensors.torch import save_file

import evomerge
from evomerge import InputError
from evomerge.api.models import remove_model
from evomerge.checkpoints.loader import ModelLoader
from evomerge.checkpoints.names import names_path
from evomerge.checkpoints.sources import locate
from evomerge.study.loaded import LoadedStudy
from tiny import DEMO, WHISPER, edit_json, save_clips, weights, whisper_files


@pytest.fixture(autouse=True)
def empty_registry(tmp_path, monkeypatch):
    monkeypatch.setenv("EVOMERGE_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)


def soup(*models, **recipe):
    return {"merge_method": "linear", "models": list(models), "parameters": {"weight": 1}, **recipe}


def bare(name, value=1.0):
    save_file({"w": torch.full((3,), float(value))}, f"{name}.safetensors")
    return Path(f"{name}.safetensors").resolve()


def lineage(parents):
    return [(parent.name or parent.reference, parent.relation, *lineage(parent.parents)) for parent in parents]


def test_names_work_in_a_recipe_which_is_saved_without_them(family, tmp_path):
    for name in "ab":
        evomerge.add_model(f"expert-{name}", family / name)
    (tmp_path / "named.yaml").write_text(json.dumps(soup("expert-a", "expert-b")))
    named = evomerge.merge("named.yaml", "named")
    evomerge.Recipe.load("named.yaml").save("located.yaml")
    shutil.rmtree("home")
    torch.testing.assert_close(weights(evomerge.merge("located.yaml", "located")), weights(named), rtol=0, atol=0)
    a, b = weights(family / "a"), weights(family / "b")
    torch.testing.assert_close(weights(named), {name: (a[name] + b[name]) / 2 for name in a})


def test_a_study_takes_names_and_records_what_they_stand_for(family, study, tmp_path):
    evomerge.add_model("start", family / "base")
    evomerge.add_model("first", family / "a")
    evomerge.add_model("second", evomerge.save_task_vector(family / "b", "b.safetensors", base="start"))
    text = study.read_text().replace(f"{family}/base", "start").replace(f"{family}/a", "first")
    (tmp_path / "study.yaml").write_text(text.replace(f"{family}/b", "second"))
    loaded = LoadedStudy(tmp_path / "study.yaml", {}, "cpu")
    assert loaded.references == {"base": f"{family}/base", "a": f"{family}/a", "b": f"{tmp_path}/b.safetensors"}
    expected = weights(family / "b")
    torch.testing.assert_close({name: loaded.checkpoints["b"].read(name) for name in expected}, expected)


def test_evaluate_takes_names_on_both_sides_of_a_plus(family, tmp_path):
    evomerge.add_model("start", family / "base")
    evomerge.add_model("change", evomerge.save_task_vector(family / "a", "a.safetensors", base="start"))
    evomerge.add_model("both", "start+change")
    data, options = save_clips(tmp_path / "data.jsonl", ["one two"]), {"language": "en", "max_new_tokens": 3}
    assert evomerge.evaluate("both", data, **options) == evomerge.evaluate(family / "a", data, **options)
    assert lineage(evomerge.find_model("both").parents) == [("start", "base")]


def test_a_model_at_that_path_comes_before_a_name_but_a_folder_of_data_does_not(family, tmp_path):
    evomerge.add_model("fr", family / "a")
    save_clips(tmp_path / "fr" / "dev.jsonl", ["un"])
    assert locate("fr", [tmp_path]) == str(family / "a")
    shutil.copytree(family / "b", tmp_path / "fr", dirs_exist_ok=True)
    assert locate("fr", [tmp_path]) == str(tmp_path / "fr")


def test_a_hub_model_is_pinned_to_its_commit_and_is_its_adapters_parent():
    radio = evomerge.add_model("radio", DEMO / "experts" / "radio")
    assert lineage(radio.parents) == [(WHISPER, "base")]
    assert evomerge.add_model("tiny", WHISPER).reference == f"{WHISPER}@{whisper_files().name}"
    assert lineage(evomerge.find_model("radio").parents) == [("tiny", "base")]
    assert ModelLoader("tiny")("radio").fingerprint == ModelLoader()(radio.reference).fingerprint


def test_a_typo_gets_the_nearest_name(cli):
    evomerge.add_model("French", bare("fr"))
    evomerge.add_model("italian", bare("it", 2))
    with pytest.raises(InputError, match=r"models\.1: .*Did you mean 'italian'"):
        Path("recipe.yaml").write_text(json.dumps(soup("French", "itallian")))
        evomerge.merge("recipe.yaml", "out")
    for command in ("show", "remove"):
        assert cli("models", command, "french") == (
            2,
            "",
            "error: no model is registered as 'french'. Did you mean 'French'?\n",
        )


def flip_a_bit_and_keep_the_date(folder):
    file = folder / "model.safetensors"
    before, content = file.stat(), bytearray(file.read_bytes())
    content[-4] ^= 1
    file.write_bytes(content)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("change", "loaded"),
    [
        (flip_a_bit_and_keep_the_date, "model.safetensors has changed"),
        (
            lambda folder: edit_json(folder / "generation_config.json", max_length=9),
            "generation_config.json has changed",
        ),
        (lambda folder: (folder / "model.safetensors").unlink(), "model.safetensors is gone"),
        (lambda folder: shutil.copy(DEMO / "experts/radio/adapter_config.json", folder), "adapter_config.json is new"),
    ],
)
def test_a_model_whose_files_differ_is_reported_and_refused(family, tmp_path, cli, change, loaded):
    folder = shutil.copytree(family / "a", tmp_path / "copy")
    evomerge.add_model("expert", folder)
    change(folder)
    with pytest.raises(InputError, match=f"'expert' is no longer the same: .*{loaded}"):
        evomerge.merge(soup("expert"), "out")
    assert loaded in cli("models", "list")[1]
    assert loaded in cli("models", "show", "expert")[1]


def test_a_fresh_copy_of_the_same_files_is_the_same_model(family, tmp_path):
    evomerge.add_model("expert", folder := shutil.copytree(family / "a", tmp_path / "copy"))
    shutil.rmtree(folder)
    shutil.copytree(family / "a", folder, copy_function=shutil.copyfile)
    (folder / "README.md").write_text("A model card.")
    model = evomerge.find_model("expert")
    assert model.problem is None
    assert model.sha256 == hashlib.sha256((folder / "model.safetensors").read_bytes()).hexdigest()


@pytest.mark.parametrize("out", ["merged", "merged.safetensors"])
def test_lineage_follows_content_through_a_merge_in_any_order_of_adding(tmp_path, cli, out):
    base, a, b, c = (bare(name, value) for value, name in enumerate(["base", "a", "b", "c"]))
    vector = evomerge.save_task_vector(b, "vector.safetensors", base=base)
    evomerge.add_model("soup", evomerge.merge(soup(str(a), str(vector), str(c)), out))
    evomerge.add_model("start", base.rename("moved.safetensors"))
    evomerge.add_model("first", a, parents="start")
    evomerge.add_model("second", vector)
    assert cli("models", "show", "soup")[1].startswith(f"""\
soup
├── merged from first
│   └── made from start
├── merged from second
│   └── applies to start
└── merged from {c.name} (not registered)
""")
    shown = json.loads(cli("models", "show", "soup", "--json")[1])
    assert (shown["kind"], shown["parents"][1]["parents"][0]["name"]) == ("merge", "start")
    assert json.loads(cli("models", "list", "--json")[1])[2] == shown


def test_keys_that_a_user_adds_to_the_registry_stay():
    evomerge.add_model("first", bare("first", 0))
    content = json.loads(names_path().read_text()) | {"team": "speech"}
    content["models"]["first"]["licence"] = "MIT"
    names_path().write_text(json.dumps(content))
    evomerge.add_model("second", bare("second", 1))
    content = json.loads(names_path().read_text())
    assert (content["team"], content["models"]["first"]["licence"]) == ("speech", "MIT")


def test_a_name_given_to_other_weights_is_no_longer_the_parent():
    evomerge.add_model("start", base := bare("base", 0))
    evomerge.add_model("tuned", bare("a"), parents=["start"])
    evomerge.add_model("start", bare("base", 5), overwrite=True)
    assert lineage(evomerge.find_model("tuned").parents) == [(str(base), "declared")]


def test_models_that_name_each_other_as_parents_can_be_shown():
    a, b = bare("a", 1), bare("b", 2)
    evomerge.add_model("one", a, parents=b)
    assert lineage(evomerge.add_model("two", b, parents=a).parents) == [("one", "declared", (str(b), "declared"))]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("taken b.safetensors", "--overwrite"),
        ("owner/name b.safetensors", "cannot be a model's name"),
        ("a+b b.safetensors", "cannot be a model's name"),
        ("1.10 b.safetensors", "cannot be a model's name"),
        ("new absent.safetensors", "no file or folder"),
        ("new home", "no weights"),
        ("new home/models.json", "models.json"),
        ("new b.safetensors --parent takne", "Did you mean 'taken'"),
        ("new b.safetensors --parent b.safetensors", "the model itself"),
        ("new taken+b.safetensors", "After `+`"),
    ],
)
def test_a_wrong_addition_leaves_the_registry_as_it_was(cli, arguments, message):
    evomerge.add_model("taken", bare("a"))
    bare("b", 2)
    before = names_path().read_bytes()
    status, _, error = cli("models", "add", *arguments.split())
    assert status == 2 and message in error
    assert names_path().read_bytes() == before


def test_removing_a_name_keeps_the_files():
    evomerge.add_model("one", file := bare("a"))
    remove_model("one")
    assert evomerge.list_models() == [] and file.exists()


def test_additions_at_once_are_all_kept_and_a_name_goes_to_one_of_them():
    def add(index):
        try:
            return evomerge.add_model(f"m{index // 2:02}", file).name
        except InputError:
            return None

    file = bare("a")
    with ThreadPoolExecutor(8) as pool:
        added = sorted(filter(None, pool.map(add, range(24))))
    assert added == [model.name for model in evomerge.list_models()] == [f"m{index:02}" for index in range(12)]


def test_users_text_is_shown_whole_and_as_it_is(cli):
    file, note = bare("[bold]:smile:" + "é" * 90), "[/red] :warning:"
    assert note in cli("models", "add", "voilà", file, "--note", note)[1]
    assert re.search(rf"voilà .* {re.escape(str(file))}", cli("models", "list")[1])


@pytest.mark.parametrize(
    ("text", "message"),
    [("{", "not valid JSON"), ('{"format": 2}', "newer evomerge"), ('{"format": 1, "models": {"a": 1}}', "models.a")],
)
def test_a_registry_that_cannot_be_read_is_not_replaced_and_does_not_stop_paths(family, tmp_path, text, message):
    names_path().parent.mkdir()
    names_path().write_text(text)
    with pytest.raises(InputError, match=message):
        evomerge.add_model("new", bare("a"))
    assert names_path().read_text() == text
    assert locate("a", [family]) == str(family / "a")


def test_a_registry_of_format_1_is_read():
    text = (Path(__file__).parent / "models-format-1.json").read_text()
    names_path().parent.mkdir()
    names_path().write_text(text.replace("/models", str(DEMO / "experts")))
    assert locate("radio", []) == str(DEMO / "experts" / "radio")
    model = evomerge.find_model("soup")
    assert (model.kind, model.note) == ("merge", "For the field recordings")
    assert model.problem.endswith("soup.safetensors is gone")
    assert lineage(model.parents) == [("radio", "merged", ("tiny", "base")), ("/other/birding", "merged")]


def test_by_default_it_lies_in_the_data_folder_and_not_the_cache(monkeypatch):
    monkeypatch.delenv("EVOMERGE_HOME")
    assert names_path() == user_data_path("evomerge") / "models.json"
