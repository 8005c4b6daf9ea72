import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import WhisperForConditionalGeneration

import evomerge
from evomerge.building.blending import blend_recipe, category_of
from tiny import record, same_files, save_whisper, weights

NAMES = {
    "attention": """
        model.encoder.layers.0.self_attn.k_proj.weight  model.decoder.layers.3.encoder_attn.out_proj.bias
        decoder.blocks.0.cross_attn.query.weight  decoder.decoders.0.src_attn.linear_out.weight
        encoder.encoders.1.attn.pos_bias_u  wav2vec2.encoder.layers.0.attention.out_proj.weight
        encoder.layers.0.self_attn.linear_pos.weight  transf_decoder._decoder.layers.0.second_sub_layer.key_net.weight
        transf_decoder._decoder.layers.0.first_sub_layer.out_projection.weight  decoder.att_list.0.mlp_enc.weight
        model.layers.0.self_attn.o_proj.weight  bert.encoder.layer.0.attention.output.dense.weight
        blk.0.attn_output.weight  blk.0.attn_qkv.weight""",
    "mlp": """
        model.encoder.layers.0.fc1.weight  model.decoder.layers.0.fc2.bias  encoder.blocks.0.mlp.2.weight
        encoder.encoders.0.feed_forward_macaron.w_1.weight  encoder.encoders.0.cgmlp.channel_proj1.0.weight
        wav2vec2.encoder.layers.0.feed_forward.output_dense.weight  encoder.layers.0.feed_forward1.linear1.weight
        transf_decoder._decoder.layers.0.third_sub_layer.dense_in.weight  model.layers.0.mlp.gate_proj.weight
        model.layers.0.block_sparse_moe.experts.1.w3.weight  bert.encoder.layer.0.output.dense.weight
        blk.0.ffn_down.weight""",
    "other": """
        model.encoder.layers.0.self_attn_layer_norm.weight  model.decoder.layers.0.encoder_attn_layer_norm.bias
        model.encoder.conv1.weight  proj_out.weight  decoder.blocks.0.cross_attn_ln.weight
        encoder.blocks.0.mlp_ln.bias  encoder.encoders.0.norm_ff.weight  ctc.ctc_lo.weight
        encoder.encoders.0.conv_module.pointwise_conv1.weight  w2v_encoder.proj.weight
        wav2vec2.feature_projection.projection.weight  encoder.layers.0.norm_feed_forward1.weight
        joint.joint_net.2.weight  model.layers.0.post_attention_layernorm.weight  lm_head.weight
        blk.0.attn_norm.weight  blk.0.ffn_norm.weight  token_embd.weight""",
}
Q, FC, NORM = (f"model.encoder.layers.1.{part}.weight" for part in ("self_attn.q_proj", "fc1", "self_attn_layer_norm"))


@pytest.mark.parametrize("category", NAMES)
def test_names_of_speech_and_text_models_fall_in_their_category(category):
    assert [name for name in NAMES[category].split() if category_of(name) != category] == []


@given(st.sets(st.lists(st.sampled_from(["attn", "mlp", "norm", "0", "w"]), min_size=1, max_size=5).map(".".join)))
def test_the_recipe_gives_each_tensor_its_share_even_if_one_name_holds_another(names):
    shares = {"attention": 0.1, "mlp": 0.2, "other": 0.7}
    [block] = blend_recipe("a", "b", "slerp", shares, names).blocks().values()
    assert {n: block.settings(n, 0, 0).shared["t"] for n in names} == {n: shares[category_of(n)] for n in names}


@pytest.mark.parametrize(
    ("flags", "shares"),
    [
        ([], (0.3, 0.5, 0.4)),
        (["--attention-t", 0, "--mlp-t", 1, "--other-t", 0.1], (0, 1, 0.1)),
        (["--attention-t", 0, "--preset", "kimi-k275"], (0.3, 0.5, 0.4)),
        (["--attention-t", 0, "--preset", "kimi-k275", "--t", 0.9], (0.9, 0.9, 0.9)),
    ],
)
def test_t_overrides_the_preset_which_overrides_the_categories(flags, shares, family, tmp_path, cli):
    assert cli("blend", family / "a", family / "b", tmp_path / "out", "--method", "linear", *flags)[0] == 0
    a, b, out = map(weights, (family / "a", family / "b", tmp_path / "out"))
    for name, t in zip((Q, FC, NORM), shares, strict=True):
        torch.testing.assert_close(out[name], (1 - t) * a[name] + t * b[name])


def test_the_default_is_slerp_and_the_recorded_recipe_rebuilds_it(family, tmp_path):
    evomerge.blend(family / "a", family / "b", out := tmp_path / "out")
    a, b = (weights(family / name)[Q] for name in "ab")
    angle = torch.cosine_similarity(a.flatten(), b.flatten(), dim=0).acos()
    torch.testing.assert_close(weights(out)[Q], ((0.7 * angle).sin() * a + (0.3 * angle).sin() * b) / angle.sin())
    with safe_open(out / "model.safetensors", "pt") as file:
        assert file.metadata().items() >= {"method": "slerp", "mlp_t": "0.5", "model_b": "b"}.items()
    recorded = evomerge.Recipe.parse(record(out)["recipe"]).located([family])
    rebuilt = weights(evomerge.merge(recorded, tmp_path / "again"))
    assert all(torch.equal(rebuilt[name], tensor) for name, tensor in weights(out).items())
    evomerge.blend(family / "a", family / "b", tmp_path / "twice")
    assert same_files(out, tmp_path / "twice")


@pytest.fixture
def files(tmp_path):
    for value, (name, extra) in enumerate({"plain": [], "head": ["head"], "tail": ["tail"]}.items(), 1):
        tensors = {key: torch.full((4,), float(value)) for key in ["mlp.weight", *extra]}
        save_file({**tensors, "steps": torch.tensor(value)}, tmp_path / f"{name}.safetensors")
    return lambda *names: [tmp_path / f"{name}.safetensors" for name in names]


@pytest.mark.parametrize(
    ("order", "policy", "counts"), [(("head", "plain"), "a", (2, 0)), (("plain", "head"), "b", (1, 1))]
)
def test_missing_copies_what_only_that_model_has(order, policy, counts, files, tmp_path, cli):
    command = ["blend", *files(*order), tmp_path / "out", "--missing", policy]
    line = "1 blended, {} copied from A, {} copied from B".format(*counts)
    assert line in cli(*command, "--dry-run")[1]
    assert not (tmp_path / "out").exists()
    assert line in cli(*command)[1]
    written = {name: tensor.sum().item() for name, tensor in weights(tmp_path / "out").items()}
    assert written == {"mlp.weight": 6, "head": 8, "steps": 2 if policy == "a" else 1}


def test_layers_that_only_b_has_are_counted_in_the_config(family, tmp_path):
    deep = save_whisper(tmp_path / "deep", decoder_layers=3)
    evomerge.blend(family / "a", deep, tmp_path / "out", missing="b", strict=False)
    model = WhisperForConditionalGeneration.from_pretrained(tmp_path / "out")
    assert torch.equal(model.model.decoder.layers[2].fc1.weight, weights(deep)["model.decoder.layers.2.fc1.weight"])


@pytest.mark.parametrize(
    ("order", "flags", "message"),
    [
        (("head", "plain"), [], "add --missing a"),
        (("plain", "head"), ["--missing", "a"], "add --missing b"),
        (("head", "tail"), ["--missing", "a"], "no --missing helps"),
        (("plain", "plain"), [], "Name two models"),
        (("plain", "gone"), [], "there is no file or folder"),
        (("plain", "head"), ["--mlp-t", 1.5], "--mlp-t is the share of model B"),
        (("plain", "head"), ["--t", "nan"], "between 0 and 1"),
        (("plain", "head"), ["--method", "slrep"], "Did you mean 'slerp'?"),
        (("plain", "head"), ["--preset", "kimi"], "kimi-k275"),
    ],
)
def test_bad_input_exits_2_even_in_a_dry_run(order, flags, message, files, tmp_path, cli):
    status, _, err = cli("blend", *files(*order), tmp_path / "out", "--dry-run", *flags)
    assert (status, message in err) == (2, True)
