import json
import pickle
import shutil
from dataclasses import fields

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import WhisperForConditionalGeneration

import evomerge
from evomerge.checkpoints.deltas.adapter_files import declared_base, is_adapter
from evomerge.checkpoints.deltas.lora import LoraCheckpoint
from evomerge.checkpoints.loader import ModelLoader
from evomerge.checkpoints.sources import open_source
from evomerge.checkpoints.stored import StoredCheckpoint
from evomerge.errors import InputError
from evomerge.merging.compatibility import ModelCompatibilityAnalyzer
from evomerge.tensors.engine import fixed_order
from tiny import WHISPER, edit_json, save_whisper

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:The following rank_pattern keys")

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
EMBEDDING, OUTPUT = "model.decoder.embed_tokens.weight", "proj_out.weight"
QUERY = "model.encoder.layers.0.self_attn.q_proj"
SMALL_VOCABULARY = {
    "vocab_size": 50,
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0),
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_whisper(tmp_path_factory.mktemp("base"), **SMALL_VOCABULARY)


@pytest.fixture(scope="module")
def plain(base, tmp_path_factory):
    return save_adapter(base, tmp_path_factory.mktemp("plain"))


@pytest.fixture
def adapter(plain, tmp_path):
    """A plain adapter that the test may change."""
    return shutil.copytree(plain, tmp_path / "adapter")


def load_model(folder):
    return WhisperForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)


def train(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn(parameter.shape)


def save_adapter(base, folder, inner=False, save_embedding_layers="auto", **options):
    torch.manual_seed(1)
    model = load_model(base)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 7, "target_modules": ["q_proj", "fc1"], **options})
    adapted = peft.get_peft_model(model.model if inner else model, config)
    train(adapted)
    if save_embedding_layers is True:
        model.get_input_embeddings().weight.data += 0.5
    adapted.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return folder


def edit_weights(adapter, change):
    tensors = {key: tensor.clone() for key, tensor in load_file(adapter / WEIGHTS).items()}
    save_file(change(tensors), adapter / WEIGHTS)


def open_adapter(base, adapter, in_place=False):
    return LoraCheckpoint(StoredCheckpoint(open_source(str(base))), open_source(str(adapter)), in_place)


def assert_equals_peft(base, adapter, inner=False):
    model = load_model(base)
    with fixed_order():
        peft.PeftModel.from_pretrained(model.model if inner else model, adapter).merge_and_unload()
    expected, ours = model.state_dict(), open_adapter(base, adapter, in_place=True)
    assert ours.tensors.keys() | ours.ties.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(ours.read(name).float(), expected[name])] == []
    assert (OUTPUT in ours.ties) == torch.equal(expected[OUTPUT], expected[EMBEDDING])
    assert ours.fingerprint != StoredCheckpoint(open_source(str(base))).fingerprint


REPRODUCED = {
    "plain": {},
    "rslora": {"use_rslora": True},
    "dora": {"use_dora": True},
    "patterns": {
        "rank_pattern": {"layers.1.fc1": 2, "fc1": 6, "proj": 3},
        "alpha_pattern": {f"^{QUERY}": 0.5, r"decoder\..*": 20},
        "use_rslora": True,
    },
    "all linear": {"target_modules": "all-linear"},
    "regular expression": {"target_modules": r".*decoder.*\.[qv]_proj", "exclude_modules": r".*\.0\..*"},
    "excluded": {"exclude_modules": ["encoder_attn.q_proj"]},
    "one layer": {"layers_to_transform": 0},
    "named layers": {"layers_to_transform": [1], "layers_pattern": "decoder.layers"},
    "all biases": {"bias": "all"},
    "adapted biases": {"bias": "lora_only"},
    "lora bias": {"lora_bias": True, "target_modules": ["fc1", "conv1"]},
    "lora bias on trained biases": {"lora_bias": True, "bias": "all"},
    "fan in fan out": {"fan_in_fan_out": True},
    "convolutions": {"target_modules": ["conv1", "conv2"]},
    "convolutions with dora": {"target_modules": ["conv1", "conv2"], "use_dora": True},
    "embedding": {"target_modules": ["embed_tokens"]},
    "embedding with dora": {"target_modules": ["embed_tokens"], "use_dora": True},
    "positions": {"target_modules": ["embed_positions"]},
    "output": {"target_modules": ["proj_out"]},
    "embedding and output": {"target_modules": ["embed_tokens", "proj_out"]},
    "embedding and output with dora": {"target_modules": ["embed_tokens", "proj_out"], "use_dora": True},
    "tied factors": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "nothing to tie": {"modules_to_save": ["proj_out"], "ensure_weight_tying": True},
    "saved modules": {"modules_to_save": ["layer_norm", "conv1", "decoder.layers.1"]},
    "saved modules and biases": {"modules_to_save": ["fc2", "encoder_attn"], "bias": "all"},
    "saved output": {"modules_to_save": ["proj_out"]},
    "saved embedding": {"modules_to_save": ["embed_tokens"]},
    "saved embedding and output": {"modules_to_save": ["embed_tokens", "proj_out"]},
    "saved embedding, tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "saved output, adapted embedding": {"modules_to_save": ["proj_out"], "target_modules": ["embed_tokens"]},
    "saved embedding, adapted output": {"modules_to_save": ["embed_tokens"], "target_modules": ["proj_out"]},
    "embedding layers": {"save_embedding_layers": True},
    "embedding layers, adapted": {"save_embedding_layers": True, "target_modules": ["embed_tokens"]},
    "embedding layers with dora": {"save_embedding_layers": True, "target_modules": ["proj_out"], "use_dora": True},
    "embedding layers, saved output": {"save_embedding_layers": True, "modules_to_save": ["proj_out"]},
    "tokens": {"trainable_token_indices": [7, 3]},
    "tokens by module": {"trainable_token_indices": {"embed_tokens": [7, 3], "proj_out": [7, 3]}},
    "other tokens in the output": {"trainable_token_indices": {"embed_tokens": [7, 3], "proj_out": [3, 9]}},
    "tokens and embedding layers": {"trainable_token_indices": [7, 3], "save_embedding_layers": True},
    **{
        f"{method} start": {"init_lora_weights": method} for method in (False, "gaussian", "orthogonal", "mica", "nora")
    },
    "eva start": {"init_lora_weights": "eva"},
}


@pytest.mark.parametrize("options", REPRODUCED.values(), ids=REPRODUCED)
def test_every_tensor_has_the_bits_of_pefts_merge(base, tmp_path, options):
    assert_equals_peft(base, save_adapter(base, tmp_path, **options))


ON_TIED = {
    name: options
    for name, options in REPRODUCED.items()
    if any(word in str(options) for word in ("embed_tokens", "proj_out", "trainable_token_indices"))
}


@pytest.mark.parametrize("options", ON_TIED.values(), ids=ON_TIED)
def test_an_adapter_of_tied_weights_gives_the_trained_models_logits(base, tmp_path, options):
    adapter = save_adapter(base, tmp_path, **options)
    trained, ours = peft.PeftModel.from_pretrained(load_model(base), adapter), open_adapter(base, adapter)
    model = WhisperForConditionalGeneration.from_pretrained(base, dtype=torch.float32)
    model.proj_out.weight = torch.nn.Parameter(model.proj_out.weight.clone())
    model.load_state_dict({name: ours.read(name) for name in ours.names})
    inputs = {"encoder_outputs": (torch.randn(1, 4, 16),), "decoder_input_ids": torch.arange(12)[None]}
    torch.testing.assert_close(model(**inputs).logits, trained(**inputs).logits, atol=1e-3, rtol=1e-3)
    assert (OUTPUT in ours.ties) == torch.allclose(ours.read(OUTPUT), ours.read(EMBEDDING))


@pytest.mark.parametrize(("format", "stays_tied"), [(1, True), (2, False)])
def test_only_format_1_lets_an_adapter_of_the_output_change_the_embedding(base, tmp_path, format, stays_tied):
    adapter = save_adapter(base, tmp_path / "adapter", target_modules=["proj_out"])
    recipe = {"format": format, "merge_method": "task_arithmetic", "base_model": str(base), "models": [str(adapter)]}
    recipe["parameters"] = {"weight": 1}
    merged, original = load_model(evomerge.merge(recipe, tmp_path / "out")).state_dict(), load_model(base).state_dict()
    assert not torch.equal(merged[OUTPUT], original[OUTPUT])
    assert torch.equal(merged[EMBEDDING], merged[OUTPUT] if stays_tied else original[EMBEDDING])


def test_an_adapter_of_the_inner_model_is_matched_by_its_own_names(base, tmp_path):
    options = {"target_modules": ["q_proj", "embed_tokens"], "alpha_pattern": {"^encoder.*": 2}, "bias": "all"}
    assert_equals_peft(base, save_adapter(base, tmp_path, inner=True, **options), inner=True)


def test_an_untied_base_keeps_its_output_layer(tmp_path):
    base = save_whisper(tmp_path / "base", tie_word_embeddings=False, **SMALL_VOCABULARY)
    assert_equals_peft(base, save_adapter(base, tmp_path / "adapter", target_modules=["embed_tokens"]))


def test_half_precision_is_stated_but_merged_in_float32(base, adapter, tmp_path):
    load_model(base).half().save_pretrained(tmp_path / "half")
    edit_weights(adapter, lambda tensors: {key: tensor.bfloat16() for key, tensor in tensors.items()})
    assert_equals_peft(tmp_path / "half", adapter)
    ours = open_adapter(tmp_path / "half", adapter)
    assert (ours.info(f"{QUERY}.weight").dtype, ours.read(f"{QUERY}.weight").dtype) == (torch.float16, torch.float32)


@pytest.mark.parametrize("method", ["pissa", "olora"])
def test_a_start_that_changes_the_base_is_refused_until_converted(base, tmp_path, method):
    model = peft.get_peft_model(
        load_model(base), peft.LoraConfig(r=2, target_modules=["fc1"], init_lora_weights=method)
    )
    model.save_pretrained(tmp_path / "start")
    with pytest.raises(InputError, match=r"init_lora_weights.*path_initial_model_for_weight_conversion"):
        open_adapter(base, tmp_path / "start")
    edit_json(tmp_path / "start" / CONFIG, init_lora_weights=True)
    train(model)
    model.save_pretrained(tmp_path / "converted", path_initial_model_for_weight_conversion=tmp_path / "start")
    assert_equals_peft(base, tmp_path / "converted")


def test_an_adapter_from_an_early_release_is_read(base, plain, adapter):
    old = {"peft_type": "LORA", "r": 4, "lora_alpha": 7, "target_modules": ["q_proj", "fc1"], "enable_lora": None}
    (adapter / CONFIG).write_text(json.dumps({**old, "merge_weights": False, "modules_to_save": None}))
    torch.save(load_file(plain / WEIGHTS), adapter / "adapter_model.bin")
    (adapter / WEIGHTS).unlink()
    ours, expected = open_adapter(base, adapter), open_adapter(base, plain)
    assert all(torch.equal(ours.read(name), expected.read(name)) for name in expected.tensors)
    assert declared_base(open_source(str(adapter))) is None


REFUSED = [
    ("peft_type", "IA3"),
    *(("init_lora_weights", m) for m in ("pissa_niter_4", "OLoRA", "corda", "astra", "lora_ga", "loftq", "future")),
    ("alora_invocation_tokens", [1]),
    ("arrow_config", {"top_k": 3}),
    ("kasa_config", {"beta": 0.1}),
    ("layer_replication", [[0, 2], [1, 2]]),
    ("megatron_config", {"num_layers": 2}),
    ("monteclora_config", {"num_samples": 8}),
    ("target_parameters", ["fc1.weight"]),
    ("use_bdlora", {"nblocks": 2}),
    ("use_qalora", True),
    ("velora_config", {"num_groups": 2}),
    ("future_option", 0),
    ("r", 0),
    ("lora_alpha", "large"),
    ("rank_pattern", {"(": 2}),
    ("target_modules", None),
]


@pytest.mark.parametrize(("option", "value"), REFUSED)
def test_an_option_that_is_not_reproduced_is_refused_before_weights_load(base, adapter, option, value):
    (adapter / WEIGHTS).unlink()
    edit_json(adapter / CONFIG, **{option: value})
    with pytest.raises(InputError, match=f"{CONFIG}: `{option}`"):
        open_adapter(base, adapter)


def test_every_option_of_peft_is_tested_or_known_to_leave_the_delta_alone():
    tested = {option for options in REPRODUCED.values() for option in options} | dict(REFUSED).keys()
    assert {field.name for field in fields(peft.LoraConfig)} - tested == {
        *("auto_mapping", "base_model_name_or_path", "peft_version", "revision", "task_type"),
        *("inference_mode", "lora_dropout", "runtime_config", "megatron_core", "qalora_group_size"),
        *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
    }


def test_an_unknown_option_that_is_off_is_accepted(base, plain, adapter):
    edit_json(adapter / CONFIG, use_future=False, future_config=None, future_pattern={})
    assert open_adapter(base, adapter).fingerprint == open_adapter(base, plain).fingerprint


@pytest.mark.parametrize(
    ("change", "message"),
    [({"d_model": 8}, "has shape"), ({"decoder_layers": 1}, "no counterpart"), ({"decoder_layers": 3}, "it lacks")],
)
def test_a_base_of_another_size_is_refused(plain, tmp_path, change, message):
    ours = open_adapter(save_whisper(tmp_path, **SMALL_VOCABULARY, **change), plain)
    with pytest.raises(InputError, match=f"{message}.*trained on"):
        _ = ours.tensors


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda held: {k: t for k, t in held.items() if f"{QUERY}.lora_B" not in k}, "only one of"),
        (lambda held: {**held, f"base_model.model.{QUERY}.lora_E": torch.ones(4)}, "accounts for .*lora_E"),
        (lambda held: {**held, "base_model.model.classifier.weight": torch.ones(4)}, "classifier.* no counterpart"),
        (lambda held: {**held, f"base_model.model.{EMBEDDING}": torch.ones(51, 16)}, "tokens were added"),
        (lambda held: {key: tensor.to(torch.int8) for key, tensor in held.items()}, "int8"),
        (lambda held: {}, "no tensors"),
        (
            lambda held: held | {f"base_model.model.{name}": torch.randn(50, 16) for name in (EMBEDDING, OUTPUT)},
            "one tensor in the base",
        ),
    ],
)
def test_keys_that_do_not_fit_are_refused(base, adapter, change, message):
    edit_weights(adapter, change)
    with pytest.raises(InputError, match=f"{WEIGHTS}: .*{message}"):
        _ = open_adapter(base, adapter).tensors


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"r": 8}, "has shape"),
        ({"use_dora": True}, "lacks .*use_dora"),
        ({"lora_bias": True}, "lacks .*lora_bias"),
        ({"target_modules": ["q_proj"]}, "accounts for .*fc1"),
        ({"modules_to_save": ["fc2"]}, "lacks .*modules_to_save"),
        ({"trainable_token_indices": [50]}, "50 rows"),
    ],
)
def test_a_config_that_disagrees_with_the_weights_is_refused(base, adapter, change, message):
    edit_json(adapter / CONFIG, **change)
    with pytest.raises(InputError, match=message):
        _ = open_adapter(base, adapter).tensors


def test_a_lora_bias_on_a_layer_without_one_is_refused(base, tmp_path):
    ours = open_adapter(base, save_adapter(base, tmp_path, lora_bias=True, target_modules=["k_proj"]))
    with pytest.raises(InputError, match="k_proj has no bias"):
        _ = ours.tensors


@pytest.mark.parametrize("option", ["target_modules", "modules_to_save"])
def test_trained_tokens_with_another_method_on_the_same_weight_are_refused(base, tmp_path, option):
    ours = open_adapter(base, save_adapter(base, tmp_path, trainable_token_indices=[1], **{option: ["proj_out"]}))
    with pytest.raises(InputError, match="trainable_token_indices"):
        _ = ours.tensors


def test_missing_files_are_named(base, adapter):
    (adapter / WEIGHTS).rename(adapter / "moved")
    ours = open_adapter(base, adapter)
    with pytest.raises(InputError, match=f"no {WEIGHTS}"):
        _ = ours.tensors
    (adapter / "moved").rename(adapter / WEIGHTS)
    (adapter / CONFIG).unlink()
    with pytest.raises(InputError, match=f"{CONFIG} is missing"):
        open_adapter(base, adapter / WEIGHTS)


def test_the_weight_file_stands_for_its_folder(base, plain):
    source = open_source(str(plain / WEIGHTS))
    assert is_adapter(source) and is_adapter(open_source(str(plain))) and not is_adapter(open_source(str(base)))
    assert declared_base(source) == str(base)
    assert open_adapter(base, plain / WEIGHTS).fingerprint == open_adapter(base, plain).fingerprint


def test_the_declared_base_keeps_its_revision(adapter):
    edit_json(adapter / CONFIG, base_model_name_or_path="openai/whisper-tiny", revision="v2")
    assert declared_base(open_source(str(adapter))) == "openai/whisper-tiny@v2"


def test_identity_follows_values_and_not_paths(base, plain, adapter):
    name, stored, ours = f"{QUERY}.weight", StoredCheckpoint(open_source(str(base))), open_adapter(base, plain)
    assert ours.identity(EMBEDDING) == stored.identity(EMBEDDING)
    edit_json(adapter / CONFIG, base_model_name_or_path="elsewhere", lora_dropout=0.5)
    assert open_adapter(base, adapter).fingerprint == ours.fingerprint
    edit_json(adapter / CONFIG, lora_alpha=8)
    rescaled = open_adapter(base, adapter).identity(name)
    edit_weights(adapter, lambda held: {key: 2 * tensor for key, tensor in held.items()})
    assert len({stored.identity(name), ours.identity(name), rescaled, open_adapter(base, adapter).identity(name)}) == 4


def test_it_pickles_without_its_tensors(base, plain):
    ours = open_adapter(base, plain)
    expected = {name: ours.read(name) for name in ours.tensors}
    pickled = pickle.dumps(ours)
    assert b"_rebuild_tensor" not in pickled
    copy = pickle.loads(pickled)
    assert all(torch.equal(copy.read(name), tensor) for name, tensor in expected.items())


def adalora(base, pruning_steps, **options):
    torch.manual_seed(1)
    schedule = {"init_r": 4, "target_r": 1, "tinit": 0, "tfinal": 1, "total_step": 4, "deltaT": 1}
    config = peft.AdaLoraConfig(**schedule, lora_alpha=7, target_modules=["q_proj", "fc1"], **options)
    model = peft.get_peft_model(load_model(base), config)
    train(model)
    for step in range(pruning_steps):
        for parameter in model.parameters():
            parameter.grad = torch.randn(parameter.shape) if parameter.requires_grad else None
        model.base_model.update_and_allocate(step)
    return model


@pytest.mark.parametrize(
    ("steps", "options"),
    [(0, {}), (4, {}), (4, {"modules_to_save": ["fc2"], "bias": "all"}), (0, {"use_rslora": True, "r": 2})],
)
def test_adalora_has_the_bits_of_pefts_merge(base, tmp_path, steps, options):
    adalora(base, steps, **options).save_pretrained(tmp_path)
    ranks = {len(tensor) for key, tensor in load_file(tmp_path / WEIGHTS).items() if key.endswith("lora_E")}
    assert {0, 1} <= ranks if steps else ranks == {4}
    assert_equals_peft(base, tmp_path)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("base_model.", "module.base_model."),
        ("base_model.", "net._orig_mod.base_model."),
        ("base_model.model.", "base_model.model._orig_mod."),
        (".layers.1.", ".layers.1._fsdp_wrapped_module._checkpoint_wrapped_module."),
        ("base_model.model.", ""),
    ],
)
def test_an_adapter_under_a_wrapper_is_the_same_adapter(base, plain, adapter, old, new):
    edit_weights(adapter, lambda held: {key.replace(old, new, 1): tensor for key, tensor in held.items()})
    ours, expected = open_adapter(base, adapter), open_adapter(base, plain)
    assert all(torch.equal(ours.read(name), expected.read(name)) for name in expected.tensors)


@pytest.mark.parametrize("kind", ["lora", "adalora"])
def test_a_trainers_state_of_an_adapted_model_needs_the_adapters_config_beside_it(base, tmp_path, kind):
    config = peft.LoraConfig(r=2, target_modules=["fc1"], use_dora=True, modules_to_save=["encoder_attn", "proj_out"])
    model = adalora(base, 4) if kind == "adalora" else peft.get_peft_model(load_model(base), config, "french")
    train(model)
    file = tmp_path / "last.ckpt"
    torch.save({"state_dict": model.state_dict(prefix="net.")}, file)
    with pytest.raises(InputError, match=r"holds LoRA factors.*adapter_config\.json"):
        ModelCompatibilityAnalyzer().check(ModelLoader()(str(base)), [ModelLoader()(str(file))])
    model.active_peft_config.save_pretrained(tmp_path)
    ours, expected = ModelLoader(str(base))(str(file)), model.merge_and_unload().state_dict()
    torch.testing.assert_close({name: ours.read(name) for name in ours.names}, dict(expected))


def test_an_adapter_of_another_hub_model_is_refused_though_that_is_not_at_hand(adapter):
    edit_json(adapter / CONFIG, base_model_name_or_path="someone/whisper-tiny-french")
    with pytest.raises(InputError, match="another repository"):
        ModelLoader(WHISPER)(str(adapter))
    edit_json(adapter / CONFIG, base_model_name_or_path="models/whisper-tiny")
    assert isinstance(ModelLoader(WHISPER)(str(adapter)), LoraCheckpoint)
