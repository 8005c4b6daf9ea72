import ast
import json
import re
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING

import evomerge
from evomerge import InputError
from evomerge.checkpoints import families
from evomerge.checkpoints.family import family_of, known_families
from evomerge.checkpoints.loader import ModelLoader
from evomerge.study.modules import Heads, default_modules, module_depths

ROOT = Path(__file__).parents[2]
EXAMPLE = re.search(r"```python\n(.*?)```", (ROOT / "docs/guides/new-family.md").read_text(), re.DOTALL)[1]
STAGES = [f"ear.conv_stages.{layer}.mixer.weight" for layer in range(3)]
NAMES = ["ear.filter_bank", *STAGES, "bridge.weight", "voice.weight"]


def forget_families():
    family_of.cache_clear()
    known_families.cache_clear()
    for module in ("lark", f"{families.__name__}.lark"):
        sys.modules.pop(module, None)


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(text, as_plugin=True):
        folder = tmp_path / "code"
        package = folder / "lark-1.dist-info"
        package.mkdir(parents=True)
        (folder / "lark.py").write_text(text)
        if as_plugin:
            (package / "METADATA").write_text("Name: lark\nVersion: 1\n")
            (package / "entry_points.txt").write_text("[evomerge.families]\nlark = lark:FAMILY\n")
            monkeypatch.syspath_prepend(folder)
        else:
            monkeypatch.setattr(families, "__path__", [*families.__path__, str(folder)])
        forget_families()

    yield install
    forget_families()


def save_lark(folder, value, model_type="lark"):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, "ear_depth": 3}))
    save_file(
        {name: torch.full((2, 2), value + place) for place, name in enumerate(NAMES)}, folder / "model.safetensors"
    )
    return str(folder)


def merged(tmp_path, modules, reference):
    (tmp_path / "recipe.yaml").write_text(json.dumps({"reference": reference, "modules": modules}))
    evomerge.merge(tmp_path / "recipe.yaml", tmp_path / "out")
    return {name: tensor[0, 0].item() for name, tensor in load_file(tmp_path / "out/model.safetensors").items()}


@pytest.mark.parametrize("as_plugin", [False, True], ids=["a file among ours", "an entry point"])
def test_one_new_file_gives_a_family_its_modules_and_layers(tmp_path, install, as_plugin):
    lark = ModelLoader()(save_lark(tmp_path / "a", 0.0))
    other = ModelLoader()(save_lark(tmp_path / "b", 0.0, "another"))
    assert module_depths(lark) == {"default": 1}

    install(EXAMPLE, as_plugin)
    assert default_modules(lark, Heads(), 2) == ["encoder", "decoder", "projector"]
    assert module_depths(lark) == {"encoder": 3, "encoder.attention": 3, "projector": 1, "decoder": 1, "default": 3}
    assert module_depths(other) == {"default": 1}


def test_a_recipe_merges_a_new_familys_modules_but_not_its_statistics(tmp_path, install):
    install(EXAMPLE)
    a, b = save_lark(tmp_path / "a", 0.0), save_lark(tmp_path / "b", 10.0)
    mean = {"merge_method": "linear", "models": [a, b], "parameters": {"weight": 1}}
    values = merged(tmp_path, {"encoder": mean, "projector": mean}, a)
    assert [values[name] for name in NAMES] == [0, 6, 7, 8, 9, 5]


def test_slices_restack_a_new_familys_layers_and_its_config_follows(tmp_path, install):
    install(EXAMPLE)
    a = save_lark(tmp_path / "a", 0.0)
    slices = [{"sources": [{"model": a, "layer_range": [1, 3]}]}]
    values = merged(tmp_path, {"encoder": {"merge_method": "passthrough", "slices": slices}}, a)
    assert [values.get(name) for name in STAGES] == [2, 3, None]
    assert json.loads((tmp_path / "out/config.json").read_text())["ear_depth"] == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (EXAMPLE.replace('("lark",)', '("lark", "whisper")'), "both describe whisper"),
        (EXAMPLE.replace('("lark",)', '("lark")'), r"model_types\s.*tuple"),
        (EXAMPLE.replace('("ear_depth",)', '"ear_depth"'), r"depth_keys.encoder\s.*tuple"),
        (EXAMPLE.replace("filter_bank$", "filter_bank("), "unterminated subpattern"),
        ("FAMILY = {}", "not an instance"),
    ],
    ids=["taken", "string", "string in a table", "pattern", "other object"],
)
def test_a_faulty_description_is_refused(install, text, message):
    install(text)
    with pytest.raises(InputError, match=message):
        family_of("whisper")


def test_the_core_names_no_model_type():
    """A file format may, since OpenAI's holds nothing but Whisper."""
    model_types = set(CONFIG_MAPPING.keys()) - {"clip"}  # It is also a parameter of some merge methods.
    named = {}
    for file in (ROOT / "evomerge").rglob("*.py"):
        strings = {node.value for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.Constant)}
        if found := strings & model_types:
            named[file.relative_to(ROOT / "evomerge").as_posix()] = found
    assert named.pop("checkpoints/families/gpt2.py") == {"gpt2"}
    assert not {file for file in named if not file.startswith(("checkpoints/families/", "checkpoints/formats/"))}
