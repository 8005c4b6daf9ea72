"""What `SECURITY.md` promises. Pickles, shard indices and piped commands are tested beside their readers."""

import json
import shutil

import pytest
import yaml
from ctc_models import LETTERS, make, save

import evomerge
from evomerge import InputError, Recipe
from tiny import edit_json, save_clips
from tones import save_tones


def test_a_yaml_tag_runs_nothing(tmp_path):
    (file := tmp_path / "file.yaml").write_text(f"models: !!python/object/apply:os.mkdir ['{tmp_path}/ran']")
    for read in (Recipe.load, evomerge.check, evomerge.search):
        with pytest.raises(InputError, match="not valid YAML"):
            read(file)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", ["whisper", "wav2vec2"])
def test_code_that_a_models_configs_name_is_not_run(kind, family, tmp_path):
    model = tmp_path / "model"
    shutil.copytree(family / "a", model) if kind == "whisper" else save(make(kind), model, LETTERS)
    (model / "own.py").write_text(f"import os\nos.mkdir('{tmp_path}/ran')\nclass Own: ...")
    classes = ["AutoConfig", "AutoModel", "AutoModelForCTC", "AutoFeatureExtractor", "AutoProcessor"]
    names = dict.fromkeys(classes, "own.Own") | {"AutoTokenizer": ["own.Own", "own.Own"]}
    for config in model.glob("*config.json"):
        edit_json(config, auto_map=names)
    edit_json(model / "config.json", _attn_implementation="someone/kernel", attn_implementation="someone/kernel")
    merged = evomerge.merge({"merge_method": "passthrough", "models": [str(model)]}, tmp_path / "merged")
    manifest = save_clips(tmp_path / "set.jsonl", ["a"])
    options = {"language": "en", "max_new_tokens": 2} if kind == "whisper" else {}
    assert evomerge.evaluate(model, [manifest], **options)
    assert not (tmp_path / "ran").exists() and not (merged / "own.py").exists()


def test_names_become_neither_paths_nor_markup(tmp_path, cli):
    (folder := tmp_path / "deep" / "study").mkdir(parents=True)
    study = yaml.safe_load((save_tones(folder) / "study.yaml").read_text())
    names = {"low": "../../[bold]<b>x", "high": "\x1b[2J|=A1`"}
    for section in ("models", "domains"):
        study[section] = {names[name]: entry for name, entry in study[section].items()}
    (folder / "study.yaml").write_text(json.dumps(study))
    before = set(tmp_path.rglob("*"))
    status, out, err = cli("search", folder / "study.yaml", "--out", run := folder / "run", "--trials", 2)
    assert status == 0, err
    assert names["low"] in out and r"\x1b[2J" in out and "\x1b[2J" not in out + err
    written = set(tmp_path.rglob("*")) - before
    assert all(path.is_relative_to(run) and "<b>" not in path.name and "A1`" not in path.name for path in written)
    card = (run / "best" / "README.md").read_text()
    assert f"`{names['low']}`" in card and "\x1b" not in card
