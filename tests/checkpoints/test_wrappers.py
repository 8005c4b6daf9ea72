"""Models as trainers save them: under wrappers' prefixes, and with one name or another of a tied tensor."""

import json
import pickle
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file, save_model
from transformers import (
    Speech2TextConfig,
    Speech2TextForConditionalGeneration,
    WhisperForConditionalGeneration,
)

from evomerge import InputError
from evomerge.checkpoints.loader import ModelLoader
from evomerge.files import hash_file, hash_values
from tiny import edit_json, merge_anyway, save_whisper, weights

EMBEDDING, HEAD = "model.decoder.embed_tokens.weight", "proj_out.weight"
TOKENS = {
    "vocab_size": 50,
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0),
}
WRAPPERS = {
    "ddp": lambda name: f"module.{name}",
    "compiled under ddp": lambda name: f"module._orig_mod.{name}",
    "ddp of a part": lambda name: name.replace("encoder.", "encoder.module."),
    "fsdp": lambda name: (
        "_fsdp_wrapped_module." + name.replace(".1.", ".1._fsdp_wrapped_module._checkpoint_wrapped_module.")
    ),
    "lightning": lambda name: f"model.{name}",
    "lightning with deepspeed": lambda name: f"_forward_module.asr.net._orig_mod.{name}",
    "peft": lambda name: "base_model.model." + name.replace("q_proj.", "q_proj.base_layer."),
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    return [save_whisper(folder / name, seed, **TOKENS) for seed, name in enumerate("ab")]


@pytest.fixture(scope="module")
def mean(clean):
    a, b = (loaded(folder) for folder in clean)
    return {name: (a[name] + b[name]) / 2 for name in a}


def loaded(folder, kind=WhisperForConditionalGeneration):
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return dict(model.state_dict())


def soup(out, *models, **more):
    recipe = {"merge_method": "linear", "parameters": {"weight": 1}, "models": [*map(str, models)], **more}
    return merge_anyway(recipe, out)


def state(model, wrap=str, without=None):
    tensors = weights(model)
    return {wrap(name): tensor for name, tensor in (tensors | {HEAD: tensors[EMBEDDING]}).items() if name != without}


def resave(model, folder, tensors, container="safetensors"):
    """A copy of the folder with other weights."""
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    copies = {name: tensor.clone() for name, tensor in tensors.items()}
    if container == "safetensors":
        save_file(copies, folder / "model.safetensors")
    elif container == "shards":
        shards = {name: f"model-0000{1 + index % 2}-of-00002.safetensors" for index, name in enumerate(copies)}
        for shard in set(shards.values()):
            save_file({name: copies[name] for name in copies if shards[name] == shard}, folder / shard)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    else:
        torch.save({"state_dict": tensors, "epoch": 3} if container.endswith(".ckpt") else tensors, folder / container)
    return folder


@pytest.mark.parametrize(
    ("wrapper", "container"),
    list(zip(WRAPPERS, ["safetensors", "shards", "pytorch_model.bin", "last.ckpt"] * 2, strict=False)),
)
def test_folders_under_different_wrappers_give_one_that_transformers_loads(clean, mean, tmp_path, wrapper, container):
    a = resave(clean[0], tmp_path / "a", state(clean[0], WRAPPERS[wrapper]), container)
    b = resave(clean[1], tmp_path / "b", state(clean[1], lambda name: f"whisper.{name}", without=HEAD))
    torch.testing.assert_close(loaded(soup(tmp_path / "out", a, b)), mean)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_trainers_file_merges_with_a_folder_and_with_another_trainers_file(clean, mean, tmp_path, wrapper):
    wrap, a, b = WRAPPERS[wrapper], tmp_path / "a.ckpt", tmp_path / "b.pt"
    torch.save({"state_dict": state(clean[0], wrap)}, a)
    torch.save({"module": state(clean[1], lambda name: f"student.module.{name}", without=EMBEDDING)}, b)
    torch.testing.assert_close(loaded(soup(tmp_path / "out", a, b, reference=str(clean[1]))), mean)
    merged = torch.load(soup(tmp_path / "out.pt", a, b))
    torch.testing.assert_close(merged, {wrap(name): tensor for name, tensor in mean.items()})


def test_an_averaged_models_count_is_no_obstacle(clean, mean, tmp_path):
    torch.save(state(clean[1], WRAPPERS["ddp"]) | {"n_averaged": torch.tensor(3)}, tmp_path / "swa.pt")
    torch.testing.assert_close(loaded(soup(tmp_path / "out", clean[0], tmp_path / "swa.pt")), mean)


def test_a_file_with_two_models_is_not_taken_for_one_of_them(clean, tmp_path):
    both = state(clean[0], lambda name: f"student.{name}") | state(clean[1], lambda name: f"teacher.{name}")
    torch.save(both, tmp_path / "both.pt")
    with pytest.raises(InputError, match=r"It calls that tensor student\."):
        soup(tmp_path / "out", clean[0], tmp_path / "both.pt")


def test_the_placeholders_of_a_model_split_over_gpus_are_refused(tmp_path):
    for name in "ab":
        torch.save({"module": {"encoder.fc.weight": torch.empty(0)}}, tmp_path / f"{name}.pt")
    with pytest.raises(InputError, match="zero_to_fp32"):
        soup(tmp_path / "out", tmp_path / "a.pt", tmp_path / "b.pt")


def test_a_fingerprint_is_of_the_files_whichever_models_they_are_used_with(clean, tmp_path):
    file, tensors = tmp_path / "a.ckpt", state(clean[0], WRAPPERS["lightning"], without=EMBEDDING)
    torch.save(tensors, file)
    load = ModelLoader(str(clean[1]))
    model, _ = load(str(file)), load(str(clean[1]))
    assert EMBEDDING in model.tensors
    expected = hash_values({name: f"{hash_file(file)}:{name}" for name in tensors})
    assert model.fingerprint == ModelLoader()(str(file)).fingerprint == expected
    packed = pickle.dumps(model)
    assert str(clean[1]).encode() not in packed
    assert torch.equal(pickle.loads(packed).read(EMBEDDING), weights(clean[0])[EMBEDDING])


@pytest.mark.parametrize("lacking", [(EMBEDDING, HEAD), (HEAD, EMBEDDING), (None, EMBEDDING), (EMBEDDING, EMBEDDING)])
def test_whisper_merges_whichever_name_of_its_tied_tensor_each_parent_lacks(clean, mean, tmp_path, lacking):
    pairs = zip(clean, lacking, strict=True)
    out = soup(tmp_path / "out", *(resave(one, tmp_path / one.name, state(one, without=name)) for one, name in pairs))
    merged = loaded(out)
    torch.testing.assert_close(merged, mean)
    assert merged[HEAD].data_ptr() == merged[EMBEDDING].data_ptr()


def test_the_head_of_an_untied_model_does_not_stand_for_its_missing_embedding(clean, tmp_path):
    folder = resave(clean[1], tmp_path / "b", state(clean[1], without=EMBEDDING))
    edit_json(folder / "config.json", tie_word_embeddings=False)
    with pytest.raises(InputError, match="has the tensor"):
        soup(tmp_path / "out", clean[0], folder)


@pytest.mark.parametrize("order", [("head", "embedding"), ("embedding", "views"), ("copies", "head", "embedding")])
def test_another_family_merges_whichever_name_of_its_tied_tensor_each_parent_holds(tmp_path, order):
    sizes = {f"{side}_{size}": 1 for side in ("encoder", "decoder") for size in ("layers", "attention_heads")}
    config = Speech2TextConfig(**sizes, d_model=8, encoder_ffn_dim=4, decoder_ffn_dim=4, conv_channels=4, vocab_size=10)
    models = {name: Speech2TextForConditionalGeneration(config) for name in order}
    for name, model in models.items():
        model.config.save_pretrained(tmp_path / name)
        lacking = {"head": EMBEDDING, "embedding": "lm_head.weight"}.get(name)
        tensors = {key: tensor for key, tensor in model.state_dict().items() if key != lacking}
        copies = {key: tensor.clone() for key, tensor in tensors.items()}
        torch.save(tensors if name == "views" else copies, tmp_path / name / "pytorch_model.bin")
    merged = loaded(soup(tmp_path / "out", *(tmp_path / name for name in order)), Speech2TextForConditionalGeneration)
    torch.testing.assert_close(merged[EMBEDDING], sum(model.lm_head.weight for model in models.values()) / len(order))
    assert merged["lm_head.weight"].data_ptr() == merged[EMBEDDING].data_ptr()


@pytest.mark.parametrize("witness", ["views.pt", "noted.safetensors"])
def test_a_tie_of_any_names_is_known_from_a_parent_that_records_it(tmp_path, witness):
    model = torch.nn.ModuleDict({name: torch.nn.Linear(2, 2, bias=False) for name in ("input", "output")})
    model.output.weight = model.input.weight
    torch.save(model.state_dict(), tmp_path / "views.pt")
    save_model(model, tmp_path / "noted.safetensors")
    torch.save({"output.weight": 3 * model.input.weight.data}, tmp_path / "one.pt")
    merged = load_file(soup(tmp_path / "out.safetensors", tmp_path / witness, tmp_path / "one.pt"))
    torch.testing.assert_close(merged["input.weight"], 2 * model.input.weight.data)
