"""Whatever is wrong with a file, a command gives a result or an InputError."""

import gzip
import json
import shutil
import struct
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch
import yaml
from checkpoints.formats.test_gguf_files import save_gguf
from huggingface_hub import constants
from hypothesis import given
from safetensors.torch import save_file
from speech.corpora import WRITERS, make_clips, nemo

import evomerge
from damage import CHANCES, damage_bytes, damage_json, damaged
from evomerge import InputError
from evomerge.checkpoints.hub import outage
from evomerge.speech.clips import Clips
from evomerge.speech.formats import read_data
from evomerge.study.loaded import LoadedStudy

LAYERS = [f"model.{side}.layers.{layer}.fc1" for side in ("encoder", "decoder") for layer in range(2)]
CONFIG = {
    **{"model_type": "made-up", "architectures": ["MadeUp"], "dtype": "float32", "tie_word_embeddings": True},
    **{"encoder_layers": 2, "decoder_layers": 2, "hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 2},
    **{"vocab_size": 4, "pad_token_id": 0, "layer_types": ["full", "full"]},
}
ADAPTER = {
    **{"peft_type": "LORA", "base_model_name_or_path": "base", "revision": None, "r": 2, "lora_alpha": 4},
    **{"target_modules": ["fc1"], "rank_pattern": {"fc1": 2}, "alpha_pattern": {"fc1": 2}, "use_rslora": True},
    **{"layers_to_transform": [0, 1], "layers_pattern": "layers", "modules_to_save": ["head"], "exclude_modules": "x"},
    **{"init_lora_weights": True, "trainable_token_indices": None},
}
STUDY = """\
format: 1
base_model: base
reference: base
out_dtype: float32
device: cpu
models: {a: a, b: {path: b, calibration: {audio: [dev.json], clips: 2}}, c: adapter}
baselines: [soup, a, {other: a+adapter}]
plugins: []
domains:
  fr: {dev: dev.json, language: fr, weight: 2, max_regression: 0.01, metric: wer, normalizer: plain}
  it:
    data: {path: other/dev.json, format: nemo, columns: {text: text}, audio_folder: other, limit: 4, seed: 1}
    test_share: 0.5
  en: {dev: {path: dev.json, part: dev, test_share: 0.5}}
evaluator:
  command: [echo, '{model}', '{utterances}', '{output}']
  timeout: 60
  sample_rate: 16000
  longest_clip: 30
groups: {target: [fr, it], retained: {domains: [en], max_regression: 0.02}}
space:
  kind: per_module
  modules: [encoder, decoder]
  methods: [linear, ties]
  fix: {encoder/method: ties, decoder/weight/a: 1}
  bounds: {density: [0.2, 0.6], decoder/method: [linear, ties]}
search:
  {trials: 5, seed: 1, workers: 1, sample: 4, screening: exact, refit: false, sampler: random,
   objectives: [target, retained], start_from: []}
"""
RECIPE = """\
format: 1
merge_method: dare_ties
base_model: base
dtype: float32
seed: 3
match_layers: proportional
pad_widths: true
parameters: {density: 0.5, lambda: [1, 0.5], normalize: true}
modules:
  encoder:
    models:
      - {model: a, parameters: {weight: [{filter: fc1, value: [0.5, 1]}, {value: 1}]}}
      - {model: b, lora: adapter, parameters: {weight: 0.3}}
  decoder:
    merge_method: linear
    parameters: {weight: 1}
    slices:
      - sources: [{model: a, layer_range: [0, 2]}, {model: {model: {path: b}}, layer_range: [0, 1]}]
      - sources: [{model: b, layer_range: [1, 2]}]
"""


def weights(seed):
    generator = torch.Generator().manual_seed(seed)
    return {f"{layer}.weight": 1 + torch.randn(4, 4, generator=generator) / 10 for layer in LAYERS}


@pytest.fixture(scope="module", autouse=True)
def workplace(tmp_path_factory):
    """The working directory, with models and data. A name that damage makes a hub id is not sent anywhere."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("workplace"))
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        outage.cache_clear()
        for seed, name in enumerate(["base", "a", "b", "sharded"]):
            (folder / name).mkdir()
            (folder / name / "config.json").write_text(json.dumps(CONFIG))
            save_file(weights(seed), folder / name / "model.safetensors", {"format": "pt"})
        shard = Path("sharded/model.safetensors").rename("sharded/part.safetensors")
        index = {"metadata": {"total_size": 256}, "weight_map": dict.fromkeys(weights(0), shard.name)}
        Path("sharded/model.safetensors.index.json").write_text(json.dumps(index))
        Path("adapter").mkdir()
        Path("adapter/adapter_config.json").write_text(json.dumps(ADAPTER))
        shapes = {"A": (2, 4), "B": (4, 2)}
        factors = {f"base_model.model.{n}.lora_{k}.weight": torch.ones(shapes[k]) / 9 for n in LAYERS for k in shapes}
        save_file(factors, "adapter/adapter_model.safetensors")
        torch.save({"state_dict": weights(1), "epoch": 3}, "zipped.pt")
        torch.save(weights(1), "legacy.pt", _use_new_zipfile_serialization=False)
        save_gguf(folder / "model.gguf", 0)
        nemo(make_clips(), folder)
        nemo(make_clips(seed=1), folder / "other")
        Path("study.yaml").write_text(STUDY)
        Path("recipe.yaml").write_text(RECIPE)
        yield folder
    outage.cache_clear()


@contextmanager
def at_risk(file):
    """The block may damage the file, and may end in a refusal."""
    whole = file.read_bytes()
    try:
        with suppress(InputError):
            yield file
    finally:
        file.write_bytes(whole)
        shutil.rmtree("out", ignore_errors=True)


def damage_yaml(file, chance):
    if chance.random() < 0.3:
        damage_bytes(file, chance)
    else:
        file.write_text(yaml.safe_dump(damaged(yaml.safe_load(file.read_text()), chance)))


def merges(recipe):
    return (evomerge.merge(recipe, "out", format="safetensors") / "evomerge.json").is_file()


def alone(model):
    return {"merge_method": "linear", "parameters": {"weight": 1}, "models": [model]}


def test_the_files_are_sound_to_begin_with():
    assert LoadedStudy(Path("study.yaml"), {}).baselines
    for recipe in ("recipe.yaml", *map(alone, ["a", "sharded", "adapter", "zipped.pt", "legacy.pt", "model.gguf"])):
        assert merges(recipe)
        shutil.rmtree("out")


@given(CHANCES)
def test_a_study(chance):
    with at_risk(Path("study.yaml")) as file:
        damage_yaml(file, chance)
        assert LoadedStudy(file, {}).inputs()


@pytest.mark.parametrize("name", ["recipe.yaml", "base/config.json", "adapter/adapter_config.json"])
@given(CHANCES)
def test_a_recipe_or_a_config_of_its_models(name, chance):
    with at_risk(Path(name)) as file:
        (damage_yaml if file.suffix == ".yaml" else damage_json)(file, chance)
        assert merges("recipe.yaml")


@pytest.mark.parametrize("name", ["sharded/model.safetensors.index.json", "adapter/adapter_config.json"])
@given(CHANCES)
def test_a_shard_index_or_an_adapter_that_finds_its_own_base(name, chance):
    with at_risk(Path(name)) as file:
        damage_json(file, chance)
        assert merges(alone(file.parent.name))


@given(CHANCES)
def test_the_entries_of_a_safetensors_header(chance):
    with at_risk(Path("a/model.safetensors")) as file:
        content = file.read_bytes()
        end = 8 + int.from_bytes(content[:8], "little")
        header = json.dumps(damaged(json.loads(content[8:end]), chance)).encode()
        file.write_bytes(struct.pack("<Q", len(header)) + header + content[end:])
        assert merges("recipe.yaml")


@pytest.mark.parametrize(
    ("name", "header"), [("a/model.safetensors", 450), ("zipped.pt", None), ("legacy.pt", 900), ("model.gguf", 650)]
)
@given(CHANCES)
def test_the_bytes_of_a_weight_file(name, header, chance):
    with at_risk(Path(name)) as file:
        damage_bytes(file, chance, header)
        assert merges(alone(name))


@pytest.fixture(scope="module", params=[name for name in WRITERS if name != "kaldi_commands"])
def corpus(request, tmp_path_factory):
    """What a user names, and the files that list its clips."""
    source = WRITERS[request.param](make_clips(), root := tmp_path_factory.mktemp("corpus"))
    return source, [file for file in sorted(root.rglob("*")) if file.is_file() and file.suffix not in (".wav", ".flac")]


def damage_manifest(file, chance):
    if is_zipped := file.name.endswith(".jsonl.gz") and chance.random() < 0.9:
        file.write_bytes(gzip.decompress(file.read_bytes()))
    if (is_zipped or file.suffix in (".json", ".jsonl")) and chance.random() < 0.6:
        rows = damaged([json.loads(line) for line in file.read_text().splitlines()], chance)
        file.write_text("\n".join(map(json.dumps, rows)))
    else:
        damage_bytes(file, chance)
    if is_zipped:
        file.write_bytes(gzip.compress(file.read_bytes()))


@given(CHANCES)
def test_a_manifest(corpus, chance):
    source, files = corpus
    with at_risk(chance.choice(files)) as file:
        damage_manifest(file, chance)
        clips = Clips(read_data(source))
        clips.skim()
        clips.refuse_faults()
        assert len(clips.sounds) == len(clips)
