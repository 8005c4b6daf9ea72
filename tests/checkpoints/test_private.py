"""Nothing in a model's folder tells where it was made, by whom, or from what speech."""

import json
import shutil

import numpy as np
import pytest
import torch
import yaml
from gguf import GGUFReader, GGUFWriter
from safetensors.torch import save_file
from transformers import WhisperForConditionalGeneration, WhisperProcessor

import evomerge
from evomerge import InputError
from evomerge.checkpoints.formats.espnet_config import format_config
from evomerge.checkpoints.loader import ModelLoader
from evomerge.checkpoints.private import public_name, remove_private
from tiny import edit_json, record, save_clips

SECRETS = ("acme", "mallory", "speaker-17", "third of may")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "acme").mkdir()
    monkeypatch.chdir(tmp_path / "acme")
    monkeypatch.setenv("USER", "mallory")
    return tmp_path / "acme"


def leaks(*files):
    return [(file.name, secret) for file in files for secret in SECRETS if secret.encode() in file.read_bytes()]


def soup(*models):
    return {"merge_method": "linear", "parameters": {"weight": 1}, "models": list(models)}


@pytest.mark.parametrize(
    ("reference", "name"),
    [
        ("/home/mallory/runs/fr/checkpoint-9", "checkpoint-9"),
        ("/models/Mallory_fr", "user_fr"),
        (r"C:\Users\mallory\fr", "fr"),
        ("openai/whisper-tiny@abc+/home/mallory/lora", "openai/whisper-tiny@abc+lora"),
    ],
)
def test_a_model_goes_by_its_hub_id_or_its_last_name(reference, name):
    assert public_name(reference) == name


def test_a_calibrated_and_heard_merge_tells_nothing_and_still_loads(family, project):
    a = shutil.copytree(family / "a", project / "mallory-fr")
    edit_json(a / "config.json", _name_or_path="acme/whisper", train_manifest="data/acme/train.json")
    edit_json(a / "tokenizer_config.json", name_or_path=str(a), vocab_file=f"{a}/vocab.json", token="hf_" + "acme" * 8)
    edit_json(a / "preprocessor_config.json", cache_dir=r"C:\Users\mallory\cache")
    edit_json(a / "generation_config.json", max_length=8, origin={"runs": [f"{project}/fr"]})
    clips = str(save_clips(project / "speaker-17.jsonl", ["born third of may"] * 2, speaker="speaker-17"))
    twin, _ = (shutil.copytree(a, project / name) for name in ("twin", "base"))
    models = [{"model": str(one), "calibration": {"audio": clips, "language": "en"}} for one in (a, twin)]
    recipe = {"merge_method": "regmean", "base_model": "base", "models": models}
    out = evomerge.merge(recipe, "out", data=clips, language="en")
    assert leaks(*out.iterdir()) == []
    assert (record(out)["device"], record(out)["validation"]["transcription"]["clips"]) == ("cpu", 2)
    assert "built on the device `cpu`" in (out / "README.md").read_text()
    ours, theirs = (WhisperProcessor.from_pretrained(folder).tokenizer for folder in (out, family / "a"))
    assert ours("un été").input_ids == theirs("un été").input_ids
    assert WhisperForConditionalGeneration.from_pretrained(out).generation_config.max_length == 8


def test_a_blend_names_two_namesakes_apart_and_neither_by_its_path(project):
    files = [project / name / "last.safetensors" for name in ("fr", "it")]
    for value, file in enumerate(files):
        file.parent.mkdir()
        save_file({"weight": torch.full((4,), 1 + value / 100)}, file, {"trained_in": str(project)})
    evomerge.blend(*files, "out.safetensors")
    assert leaks(*project.glob("out.*")) == []
    parents = json.loads((project / "out.safetensors.evomerge.json").read_text())["parents"]
    assert len({parent["name"] for parent in parents}) == 2


def test_a_task_vector_finds_its_base_without_holding_its_path(project, tmp_path, monkeypatch):
    for value, name in enumerate(("base", "tuned")):
        save_file({"weight": torch.full((4,), float(value))}, f"{name}.safetensors")
    vector = evomerge.save_task_vector("tuned.safetensors", tmp_path / "v.safetensors", base="base.safetensors")
    assert leaks(vector) == []
    monkeypatch.chdir("/")
    assert ModelLoader()(str(vector)).read("weight").tolist() == [1] * 4
    monkeypatch.setenv("EVOMERGE_HOME", str(tmp_path / "another machine"))
    with pytest.raises(InputError, match=r"base, 'base\.safetensors', cannot be found"):
        ModelLoader()(str(vector))
    shutil.copy(project / "base.safetensors", tmp_path)
    assert ModelLoader()(str(vector)).read("weight").tolist() == [1] * 4


def test_a_gguf_header_loses_its_paths_and_keeps_its_tokens(project):
    writer = GGUFWriter(project / "a.gguf", "llama")
    writer.add_name("/home/mallory/fr")
    writer.add_string("quantize.imatrix.dataset", "acme.txt")
    writer.add_token_list(["/usr/bin/env", "./"])
    writer.add_tensor("weight", np.ones(4, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    out = evomerge.merge(soup("a.gguf"), project / "out.gguf")
    assert leaks(out) == []
    assert GGUFReader(out).fields["tokenizer.ggml.tokens"].contents() == ["/usr/bin/env", "./"]


def test_a_config_loses_paths_in_sentences_keys_and_buckets(project):
    public = {"docs": "https://example.org/a/b", "hint": "and/or 1/2", "label2id": {"./": 0, "/a/b": 1}}
    private = {
        "command": "python train.py --data=/home/mallory/acme/train.tsv --out ~/acme/run",
        "data": "s3://acme/speaker-17/all",
        "cache": "$HOME/acme/cache",
        "shares": {"/data/acme/speaker-17.tsv": 0.5, "fleurs": 0.5},
    }
    (project / "config.json").write_text(json.dumps(public | private))
    remove_private(project)
    assert json.loads((project / "config.json").read_text()) == public | {
        "command": "python train.py --data=train.tsv --out run",
        "data": "all",
        "cache": "cache",
        "shares": {"fleurs": 0.5},
    }


def test_an_espnet_config_loses_what_only_the_trainer_read(project):
    model = {"token_list": ["<blank>", "./", "a/b.c"], "encoder": "conformer", "bpemodel": "bpe.model"}
    training = {
        "output_dir": "exp/acme",
        "wandb_entity": "mallory",
        "init_param": ["acme.pth:encoder"],
        "train_data_path_and_name_and_type": [["dump/speaker-17/wav.scp", "speech", "sound"]],
        "preprocessor_conf": {"rir_scp": "data/acme/rirs.scp", "noise_scp": "data/acme/noises"},
        "frontend_conf": {"download_dir": "exp/acme/hub"},
    }
    (project / "config.yaml").write_bytes(format_config(model | training))
    remove_private(project)
    assert leaks(project / "config.yaml") == []
    config = yaml.safe_load((project / "config.yaml").read_text())
    assert config.keys() == (model | training).keys() and config.items() >= model.items()
