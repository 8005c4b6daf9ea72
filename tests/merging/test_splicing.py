import itertools
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from small_models import load_whole, outputs, save_model
from transformers import WhisperForConditionalGeneration

import evomerge
from evomerge import InputError
from evomerge.merging.alignment.layer_matching import best_path, proportional
from tiny import edit_json, merge_anyway, merge_tensors, save_clips, save_whisper, stock_transcripts, weights


def linear(**recipe):
    return {"merge_method": "linear", "parameters": {"weight": 1}, **recipe}


def piece(*sources, **entry):
    return {"sources": [{"model": str(model), "layer_range": [start, end]} for model, start, end in sources], **entry}


def layer(tensors, prefix):
    found = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    assert found
    return found


def same(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


@pytest.fixture(scope="module")
def whispers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whispers")
    shallow, deep = (
        save_whisper(folder / "shallow", 1),
        save_whisper(folder / "deep", 2, encoder_layers=4, decoder_layers=3),
    )
    edit_json(shallow / "config.json", num_hidden_layers=2)  # As in OpenAI's releases.
    edit_json(shallow / "generation_config.json", alignment_heads=[[1, 0]], suppress_tokens=[7])
    edit_json(deep / "generation_config.json", alignment_heads=[[0, 0], [2, 0]])
    return shallow, deep


def test_two_whispers_of_different_depths_splice_into_one_that_transformers_runs(whispers, tmp_path):
    shallow, deep = whispers
    modules = {
        "encoder": {"slices": [piece((shallow, 0, 2)), piece((deep, 1, 4))]},
        "decoder": {"slices": [piece((shallow, 1, 2)), piece((deep, 1, 3)), piece((shallow, 1, 2))]},
    }
    out = merge_anyway({"merge_method": "passthrough", "modules": modules}, tmp_path / "out")
    model = load_whole(out)
    assert (len(model.model.encoder.layers), len(model.model.decoder.layers)) == (5, 4)
    assert model.generation_config.alignment_heads == [[0, 0], [2, 0], [3, 0]]
    assert model.generation_config.suppress_tokens == [7]
    assert all(stock_transcripts(out, save_clips(tmp_path / "clips.jsonl", ["", ""]), "fr", 4))

    merged, a, b = weights(out), weights(shallow), weights(deep)
    for new, source, old in [
        ("encoder.layers.1.", a, "encoder.layers.1."),
        ("encoder.layers.2.", b, "encoder.layers.1."),
        ("decoder.layers.2.", b, "decoder.layers.2."),
        ("decoder.layers.3.", a, "decoder.layers.1."),
        ("encoder.conv1.", a, "encoder.conv1."),
        ("encoder.layer_norm.", b, "encoder.layer_norm."),
    ]:
        assert same(layer(merged, f"model.{new}"), layer(source, f"model.{old}")), new


def test_a_repeated_layer_whose_outputs_are_scaled_to_zero_changes_nothing(whispers, tmp_path):
    shallow, _ = whispers
    mute = {"scale": [{"filter": "out_proj", "value": 0}, {"filter": "fc2", "value": 0}]}
    slices = [piece((shallow, 0, 1)), piece((shallow, 0, 1), parameters=mute), piece((shallow, 1, 2))]
    out = evomerge.merge({"merge_method": "passthrough", "modules": {"decoder": {"slices": slices}}}, tmp_path / "out")
    assert torch.equal(outputs(out), outputs(shallow))


def test_alignment_heads_go_when_their_layers_do(whispers, tmp_path):
    out = evomerge.merge(linear(modules={"decoder": {"slices": [piece((whispers[0], 0, 1))]}}), tmp_path / "out")
    assert "alignment_heads" not in json.loads((out / "generation_config.json").read_text())


def test_depth_matters_only_in_the_stack_that_a_model_is_merged_in(whispers, tmp_path):
    shallow, _ = whispers
    other = save_whisper(tmp_path / "other", 3, decoder_layers=4)
    recipe = linear(reference=str(shallow), modules={"encoder": {"models": [str(other)]}})
    merged = weights(merge_anyway(recipe, tmp_path / "out"))
    assert same(layer(merged, "model.encoder."), layer(weights(other), "model.encoder."))
    assert same(layer(merged, "model.decoder."), layer(weights(shallow), "model.decoder."))

    (other / "model.safetensors").unlink()
    with pytest.raises(InputError, match=r"has decoder_layers 4, but .* `slices` or `match_layers"):
        merge_anyway({**recipe, "modules": {"decoder.mlp": {"models": [str(other)]}}}, tmp_path / "refused")


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bert", "wav2vec2", "qwen3"])
def test_any_ordinary_model_can_be_sliced(kind, tmp_path):
    a, b = save_model(tmp_path / "a", kind, 1), save_model(tmp_path / "b", kind, 2)
    for model in (a, b):
        (model / "vocab.json").write_text('{"a": 1}')
    whole = merge_anyway(linear(slices=[piece((a, 0, 1)), piece((a, 1, 3))]), tmp_path / "whole")
    assert same(weights(whole), weights(a))
    out = merge_anyway(linear(slices=[piece((a, 0, 3)), piece((a, 1, 3), (b, 0, 2))]), tmp_path / "out")
    assert load_whole(out).config.num_hidden_layers == 5
    assert outputs(out).isfinite().all()


def test_batch_norm_statistics_follow_their_layer(tmp_path):
    def save(name, shift):
        parts = ("conv.norm.weight", "conv.norm.running_mean", "conv.norm.num_batches_tracked")
        tensors = {
            f"encoder.encoders.{n}.{part}": torch.tensor([n + shift], dtype=torch.long if "num" in part else None)
            for n in range(3)
            for part in parts
        }
        save_file({n: t if "num" in n else t.float() for n, t in tensors.items()}, tmp_path / name)
        return tmp_path / name

    a, b = save("a.safetensors", 10), save("b.safetensors", 20)
    recipe = linear(reference=str(a), slices=[piece((b, 0, 1), (a, 2, 3)), piece((b, 1, 2))])
    merged = weights(evomerge.merge(recipe, tmp_path / "out"))
    assert [tensor.item() for _, tensor in sorted(merged.items())] == [12, 12, 16, 21, 21, 21]


def test_a_splice_that_cannot_be_is_refused(whispers, tmp_path):
    shallow, deep = whispers
    narrow = save_whisper(tmp_path / "narrow", d_model=8)
    for recipe, message in [
        (linear(slices=[piece((shallow, 0, 1))]), "slices need one stack .* under `modules`"),
        (linear(modules={"decoder": {"slices": [piece((deep, 1, 4))]}}), "slices.0: .* ends at 4, but it has 3 layers"),
        (linear(modules={"decoder.mlp": {"slices": [piece((deep, 0, 1))]}}), "slices are whole layers"),
        (linear(slices=[piece((shallow, 0, 1), (deep, 0, 2))]), "ranges differ in length"),
        (linear(slices=[piece((shallow, 1, 1))]), r"layer_range: write \[FIRST, END\]"),
        (linear(models=[str(shallow), str(narrow)], pad_widths=True), "d_model 8, .* No alignment exists"),
        (linear(models=[str(shallow), str(deep)], match_layers="similarity"), "no alignment exists .* common ancestor"),
        (
            linear(merge_method="ties", base_model=str(tmp_path), slices=[piece((shallow, 0, 1), (deep, 1, 2))]),
            "list the base",
        ),
    ]:
        with pytest.raises(InputError, match=message):
            evomerge.merge(recipe, tmp_path / "out")
    with pytest.raises(InputError, match=r"has 1 layers in net\.layers, but the output has 2"):
        one = {"net.layers.0.weight": torch.ones(1)}
        merge_tensors(
            tmp_path, "linear", [{**one, "net.layers.1.weight": torch.ones(1)}, one], parameters={"weight": 1}
        )


class TestMatching:
    def test_in_proportion_the_output_is_as_deep_as_the_reference(self, whispers, tmp_path):
        shallow, deep = whispers
        out = merge_anyway(linear(models=[str(deep), str(shallow)], match_layers="proportional"), tmp_path / "out")
        assert load_whole(out).config.encoder_layers == 4
        merged, a, b = weights(out), weights(deep), weights(shallow)
        for stack, matches in {"encoder": [0, 0, 1, 1], "decoder": [0, 1, 1]}.items():
            for ours, theirs in enumerate(matches):
                name = f"model.{stack}.layers.{{}}.fc1.weight".format
                assert torch.allclose(merged[name(ours)], (a[name(ours)] + b[name(theirs)]) / 2, atol=1e-6)

    def test_by_similarity_a_pruned_model_finds_the_layers_that_it_came_from(self, tmp_path):
        teacher = save_model(tmp_path / "teacher", "llama", 1, num_hidden_layers=6)
        pruned = evomerge.merge(linear(slices=[piece((teacher, 1, 3)), piece((teacher, 4, 5))]), tmp_path / "pruned")
        recipe = linear(models=[str(pruned), str(teacher)], match_layers="similarity")
        assert same(weights(evomerge.merge(recipe, tmp_path / "out")), weights(pruned))
        proportionate = evomerge.merge({**recipe, "match_layers": "proportional"}, tmp_path / "other")
        assert not same(weights(proportionate), weights(pruned))

    def test_the_sources_of_a_slice_are_matched_with_its_first(self, tmp_path):
        a, b = save_model(tmp_path / "a", "llama", 1), save_model(tmp_path / "b", "llama", 2)
        matched = linear(slices=[piece((a, 0, 2), (b, 0, 3))], match_layers="proportional")
        written = linear(slices=[piece((a, 0, 1), (b, 0, 1)), piece((a, 1, 2), (b, 2, 3))])
        assert same(weights(merge_anyway(matched, tmp_path / "x")), weights(merge_anyway(written, tmp_path / "y")))

    @given(st.integers(2, 40), st.integers(1, 40))
    def test_each_layer_gets_the_nearest_in_proportion(self, depth, theirs):
        for ours, match in enumerate(proportional(depth, theirs)):
            assert -0.5 - 1e-9 < match - ours * (theirs - 1) / (depth - 1) <= 0.5 + 1e-9

    @given(st.integers(1, 5), st.integers(1, 5), st.integers(0, 999))
    def test_no_ordered_path_is_better_than_the_one_found(self, rows, columns, seed):
        scores = np.random.default_rng(seed).normal(size=(rows, columns))
        paths = itertools.combinations_with_replacement(range(columns), rows)
        assert best_path(scores) == list(max(paths, key=lambda path: scores[range(rows), path].sum()))


class TestPadding:
    @pytest.mark.parametrize(
        ("kind", "wider"),
        [
            ("llama", {"intermediate_size": 40}),
            ("llama", {"num_attention_heads": 8}),
            ("qwen3", {"num_attention_heads": 16, "num_key_value_heads": 4, "intermediate_size": 40}),
            ("phi3", {"num_attention_heads": 8, "num_key_value_heads": 4, "intermediate_size": 40}),
            ("gpt2", {"n_inner": 80}),
            ("bert", {"intermediate_size": 40}),
            ("wav2vec2", {"intermediate_size": 40}),
        ],
    )
    def test_it_keeps_the_function(self, kind, wider, tmp_path):
        narrow, wide = save_model(tmp_path / "narrow", kind, 1), save_model(tmp_path / "wide", kind, 2, **wider)
        recipe = linear(reference=str(wide), models=[str(narrow)])
        with pytest.raises(InputError):
            evomerge.merge(recipe, tmp_path / "out")
        out = evomerge.merge({**recipe, "pad_widths": True}, tmp_path / "out")
        assert all(getattr(load_whole(out).config, key) == value for key, value in wider.items())
        assert torch.allclose(outputs(out), outputs(narrow), atol=1e-5)

    def test_layers_of_different_widths_stand_in_one_whisper(self, whispers, tmp_path):
        shallow, wide = whispers[0], save_whisper(tmp_path / "wide", 3, decoder_ffn_dim=48)
        slices = [piece((shallow, 0, 1)), piece((wide, 0, 1)), piece((shallow, 1, 2))]
        out = merge_anyway(linear(modules={"decoder": {"slices": slices}}, pad_widths=True), tmp_path / "out")
        config = load_whole(out).config
        assert (config.encoder_ffn_dim, config.decoder_ffn_dim) == (32, 48)

        expected, donor = (WhisperForConditionalGeneration.from_pretrained(model) for model in (shallow, wide))
        expected.model.decoder.layers.insert(1, donor.model.decoder.layers[0])
        assert torch.allclose(outputs(out), outputs(expected), atol=1e-5)

    def test_a_units_inputs_are_averaged_over_the_models_that_have_it_and_its_outputs_over_all(self, tmp_path):
        def block(width, value):
            shapes = {"w_1.weight": (width, 2), "w_1.bias": (width,), "w_2.weight": (2, width)}
            return {f"encoder.encoders.0.ff.{name}": torch.full(shape, value) for name, shape in shapes.items()}

        options = {"parameters": {"weight": 1}, "pad_widths": True}
        merged = merge_tensors(tmp_path, "linear", [block(1, 3.0), block(2, 6.0), block(3, 12.0)], **options)
        assert merged["encoder.encoders.0.ff.w_2.weight"].tolist() == [pytest.approx([7, 6, 4])] * 2
        assert merged["encoder.encoders.0.ff.w_1.bias"].tolist() == pytest.approx([7, 9, 12])
        merged = merge_tensors(tmp_path, "task_arithmetic", [block(1, 3.0), block(3, 12.0)], block(2, 1.0), **options)
        assert merged["encoder.encoders.0.ff.w_1.bias"].tolist() == [14, 12, 12]

    @pytest.mark.parametrize("t", [0, 1])
    def test_the_end_points_of_a_blend_are_its_models(self, t, whispers, tmp_path):
        models = [whispers[0], save_whisper(tmp_path / "wide", 3, decoder_ffn_dim=48)]
        recipe = {"merge_method": "slerp", "models": list(map(str, models)), "parameters": {"t": t}}
        out = merge_anyway({**recipe, "pad_widths": True}, tmp_path / "out")
        assert torch.allclose(outputs(out), outputs(models[t]), atol=1e-4)

    def test_heads_of_another_size_have_no_alignment(self, tmp_path):
        models = [save_model(tmp_path / str(n), "bert", num_attention_heads=n) for n in (2, 4)]
        with pytest.raises(InputError, match="no alignment exists between the attention"):
            evomerge.merge(linear(models=list(map(str, models)), pad_widths=True), tmp_path / "out")
