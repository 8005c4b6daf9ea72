import copy
import json
import shutil

import pytest
import torch
from ctc_models import shaken
from safetensors.torch import load_file, save_file, save_model
from transformers import LlamaConfig, LlamaForCausalLM, Wav2Vec2Config, Wav2Vec2ForCTC, WhisperForConditionalGeneration

import evomerge
from evomerge import InputError
from evomerge.checkpoints.loader import ModelLoader
from tiny import weights

ONE, TWO = torch.ones(2), torch.full((2,), 2.0)


def soup(out, *models):
    return evomerge.merge({"merge_method": "linear", "parameters": {"weight": 1}, "models": [*map(str, models)]}, out)


def loaded_whole(kind, folder):
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model.state_dict()


def rename(folder, *changes):
    tensors = weights(folder)
    for old, new in changes:
        assert any(old in name for name in tensors)
        tensors = {name.replace(old, new, 1): tensor for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def test_loose_files_are_one_model_and_the_first_index_wins_over_them(tmp_path):
    save_file({"a": ONE}, tmp_path / "encoder.safetensors")
    save_file({"b": TWO}, tmp_path / "model.safetensors")
    (tmp_path / "._model.safetensors").write_bytes(b"\0\5\26\7")  # macOS leaves these on foreign disks.
    assert set(ModelLoader()(str(tmp_path)).tensors) == {"a", "b"}
    for index, weight_map in (("x", {"b": "model.safetensors"}), ("y", {"a": "encoder.safetensors"})):
        (tmp_path / f"{index}.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert set(ModelLoader()(str(tmp_path)).tensors) == {"b"}


@pytest.mark.parametrize(
    ("files", "weight_map", "message"),
    [
        ({"x": ("a", "1"), "y": ("a", "1")}, None, "both hold a"),
        ({"x": ("a", "1"), "y": ("b", "2")}, None, "differ in their metadata 'run'"),
        ({"x": ("a", "1"), "y": ("b", "2")}, {"a": "x.safetensors", "b": "y.safetensors"}, "metadata 'run'"),
        ({"model-00001-of-00002": ("a", "1")}, None, "only 1 of the 2 shards"),
        ({"x": ("a", "1")}, {"a": "x.safetensors", "b": "y.safetensors"}, r"y\.safetensors: .* is missing"),
        ({"x": ("a", "1")}, {"b": "x.safetensors"}, "does not hold b"),
        ({"x": ("a", "1")}, {"a": "../x.safetensors"}, "same folder"),
        ({"x": ("a", "1")}, {"a": "/x.safetensors"}, "same folder"),
        ({"x": ("a", "1")}, {"a": "inner/x.safetensors"}, "same folder"),
        ({"x": ("a", "1")}, {"a": ".."}, "same folder"),
        ({}, None, "no weights here"),
    ],
)
def test_files_that_are_not_one_whole_model_are_refused(tmp_path, files, weight_map, message):
    for stem, (name, run) in files.items():
        save_file({name: ONE}, tmp_path / f"{stem}.safetensors", metadata={"run": run})
    if weight_map:
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(InputError, match=message):
        _ = ModelLoader()(str(tmp_path)).tensors


@pytest.mark.parametrize("order", [("old", "new"), ("new", "old")])
def test_the_two_spellings_of_a_weight_norm_merge_and_the_references_is_kept(tmp_path, order):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = Wav2Vec2Config(**sizes, conv_dim=[4] * 7, num_conv_pos_embeddings=4, num_conv_pos_embedding_groups=2)
    base = Wav2Vec2ForCTC(config)
    models = {name: shaken(copy.deepcopy(base), seed, scale=0.01) for seed, name in enumerate(order)}
    for name, model in models.items():
        model.save_pretrained(tmp_path / name)
        (tmp_path / name / "vocab.json").write_text(json.dumps({f"t{row}": row for row in range(config.vocab_size)}))
    rename(tmp_path / "old", *((f"parametrizations.weight.original{i}", f"weight_{x}") for i, x in enumerate("gv")))
    out = soup(tmp_path / "out", *(tmp_path / name for name in order))
    assert weights(out).keys() == weights(tmp_path / order[0]).keys()
    assert loaded_whole(Wav2Vec2ForCTC, out).keys() == models["old"].state_dict().keys()
    both = (Wav2Vec2ForCTC.from_pretrained(out), *models.values())
    merged, first, second = (model.wav2vec2.encoder.pos_conv_embed.conv.weight for model in both)
    torch.testing.assert_close(merged, (first + second) / 2)


@pytest.mark.parametrize(
    "names",
    [
        ("module.net.LayerNorm.weight", "module.net.LayerNorm.bias"),
        ("_orig_mod.module.net.LayerNorm.weight", "_orig_mod.module.net.LayerNorm.bias"),
        ("net._orig_mod.LayerNorm.weight", "net._orig_mod.LayerNorm.bias"),
        ("net.LayerNorm.gamma", "net.LayerNorm.beta"),
    ],
)
def test_a_bare_file_merges_with_another_spelling_and_keeps_its_own(tmp_path, names):
    torch.save(dict(zip(names, (ONE, TWO), strict=True)), tmp_path / "a.pt")
    torch.save({"net.LayerNorm.weight": 3 * ONE, "net.LayerNorm.bias": 3 * TWO}, tmp_path / "b.pt")
    merged = load_file(soup(tmp_path / "out", tmp_path / "a.pt", tmp_path / "b.pt") / "model.safetensors")
    torch.testing.assert_close(merged, dict(zip(names, (2 * ONE, 2 * TWO), strict=True)))


@pytest.mark.parametrize(
    "names",
    [
        ("block.gamma", "block.beta"),
        ("LayerNorm.gamma", "LayerNorm.bias"),
        ("module.weight", "head.weight"),
        ("_orig_mod.weight", "weight"),
    ],
)
def test_names_that_only_look_like_other_spellings_are_left_alone(tmp_path, names):
    torch.save(dict(zip(names, (ONE, TWO), strict=True)), tmp_path / "a.pt")
    assert tuple(ModelLoader()(str(tmp_path / "a.pt")).tensors) == names


def test_an_added_layer_is_spelled_like_the_others(tmp_path):
    torch.save({"module.layers.0.fc.1.weight": ONE}, tmp_path / "a.pt")
    storage = ModelLoader()(str(tmp_path / "a.pt")).stored_as
    assert storage.spell("layers.12.fc.1.weight") == "module.layers.12.fc.1.weight"


def test_a_folder_saved_from_a_compiled_model_gives_one_that_transformers_loads(family, tmp_path):
    rename(shutil.copytree(family / "a", tmp_path / "a"), ("model.", "_orig_mod.model."))
    merged = loaded_whole(WhisperForConditionalGeneration, soup(tmp_path / "out", tmp_path / "a", family / "b"))
    a, b = weights(family / "a"), weights(family / "b")
    torch.testing.assert_close({name: merged[name] for name in a}, {name: (a[name] + b[name]) / 2 for name in a})


@pytest.mark.parametrize("order", [("embedding", "both", "head"), ("both", "head"), ("head", "embedding")])
def test_a_tied_head_merges_whichever_of_its_names_each_parent_stores(tmp_path, order):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = LlamaConfig(**sizes, vocab_size=10, tie_word_embeddings=True)
    models = {name: LlamaForCausalLM(config) for name in order}
    for name, model in models.items():
        model.save_pretrained(tmp_path / name)
        if name == "both":
            save_file({n: t.clone() for n, t in model.state_dict().items()}, tmp_path / name / "model.safetensors")
        if name == "head":
            save_model(model, tmp_path / name / "model.safetensors")
            assert "model.embed_tokens.weight" not in weights(tmp_path / name)
    merged = loaded_whole(LlamaForCausalLM, soup(tmp_path / "out", *(tmp_path / name for name in order)))
    expected = sum(model.lm_head.weight for model in models.values()) / len(models)
    torch.testing.assert_close(merged["lm_head.weight"], expected)
    assert merged["lm_head.weight"].data_ptr() == merged["model.embed_tokens.weight"].data_ptr()
