"""Refits of small real models, judged by stock Transformers."""

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import WhisperForConditionalGeneration, WhisperProcessor

import evomerge
from evomerge import InputError, Recipe
from evomerge.building.from_files import FileMerge
from evomerge.calibration.distillation import divergence
from evomerge.checkpoints.loader import ModelLoader
from evomerge_evaluators.whisper import WhisperEvaluator
from tiny import Listener, edit_json, record, same_files, save_clips, save_fine_tune, save_whisper, weights

LANGUAGES = {"a": "fr", "b": "it"}


@pytest.fixture(scope="module")
def school(tmp_path_factory):
    """A base with room for 20 tokens and its gentle fine-tunes, each with clips of its own."""
    folder = tmp_path_factory.mktemp("school")
    save_whisper(folder / "base", max_target_positions=24)
    edit_json(folder / "base" / "generation_config.json", max_length=24)
    for seed, name in enumerate(LANGUAGES):
        save_fine_tune(folder / "base", folder / name, seed, scale=0.02)
        save_clips(folder / f"{name}.jsonl", [""] * 4, seed)
    return folder


def recipe(school, teachers="ab", **refit):
    listed = [{"model": f"{school}/{t}", "audio": f"{school}/{t}.jsonl", "language": LANGUAGES[t]} for t in teachers]
    models = [{"model": f"{school}/{name}", "parameters": {"weight": 1}} for name in LANGUAGES]
    merge = {"merge_method": "linear", "base_model": f"{school}/base", "models": models}
    return {**merge, "refit": {"teachers": listed, **refit} if teachers else None}


@torch.inference_mode()
def distance(school, model, teacher, as_predictions=False):
    """Between their logits on the teacher's first clip, along the teacher's transcript."""
    audio, rate = soundfile.read(school / f"{teacher}-0.wav", dtype="float32")
    features = WhisperProcessor.from_pretrained(model)(audio, sampling_rate=rate, return_tensors="pt").input_features
    ours, theirs = (WhisperForConditionalGeneration.from_pretrained(one) for one in (model, school / teacher))
    tokens = theirs.generate(features, language=LANGUAGES[teacher], max_new_tokens=8, return_dict_in_generate=True)
    logits = [one(features, decoder_input_ids=tokens.sequences).logits for one in (ours, theirs)]
    if as_predictions:
        return float(torch.kl_div(*(one.log_softmax(dim=2) for one in logits), log_target=True).sum())
    return float(torch.dist(*logits))


def test_it_brings_the_merge_nearer_to_its_teachers(school, tmp_path):
    soup, of_a, of_both = (evomerge.merge(recipe(school, t), tmp_path / f"by-{t}") for t in ("", "a", "ab"))
    assert distance(school, of_a, "a") < distance(school, soup, "a") / 2
    assert sum(distance(school, of_both, t) for t in "ab") < sum(distance(school, soup, t) for t in "ab")


def test_distillation_brings_its_predictions_nearer_still_and_changes_only_the_decoder(school, tmp_path):
    solved, distilled = (evomerge.merge(recipe(school, steps=steps), tmp_path / str(steps)) for steps in (0, 12))
    assert sum(distance(school, distilled, t, True) for t in "ab") < sum(
        distance(school, solved, t, True) for t in "ab"
    )
    changed = [name for name, tensor in weights(solved).items() if not torch.equal(tensor, weights(distilled)[name])]
    assert "model.decoder.layer_norm.weight" in changed
    assert all(name.startswith("model.decoder.layer") for name in changed)


def test_a_neighbour_gets_a_share_of_the_corrections_of_the_merge_that_it_is_refitted_at(school, tmp_path):
    content, origin = recipe(school), recipe(school, "")
    other = origin | {"models": [origin["models"][0], origin["models"][1] | {"parameters": {"weight": 2}}]}
    moved = other | {"refit": content["refit"] | {"share": {"decoder": 0.5}}, "refitted_at": origin}
    recipes = (content, origin, moved, other)
    refitted, plain, ours, theirs = (weights(evomerge.merge(one, tmp_path / str(n))) for n, one in enumerate(recipes))
    for name in plain:
        wanted = (refitted[name] - plain[name]) * (0.5 if ".decoder." in name else 1)
        assert torch.allclose(ours[name] - theirs[name], wanted, atol=1e-6)
    assert str(school) not in str(record(tmp_path / "2")["recipe"]["refitted_at"])
    with pytest.raises(InputError, match="no `refit` to compute there"):
        Recipe.parse(other | {"refitted_at": origin})
    with pytest.raises(InputError, match="unknown module 'decodr'"):
        Recipe.parse(recipe(school, share={"decodr": 1}))


@given(st.integers(0, 999))
def test_the_divergence_is_positive_and_vanishes_only_for_the_teacher_itself(seed):
    taught, own = torch.randn(2, 5, 40, generator=torch.Generator().manual_seed(seed)).log_softmax(dim=2)[..., :32]
    assert (divergence(taught, own) > 0).all()
    assert (divergence(taught, taught) == 0).all()


def test_a_merge_that_is_its_teacher_stays_as_it_is(school, tmp_path):
    content = recipe(school, "a", steps=1)
    merged = weights(evomerge.merge(content | {"models": content["models"][:1]}, tmp_path / "out"))
    assert all(torch.equal(merged[name], tensor) for name, tensor in weights(school / "a").items())


def test_what_the_recipe_does_not_merge_is_not_corrected(school, tmp_path):
    content = recipe(school)
    content |= {"modules": {"decoder": {"models": content["models"]}}, "models": None}
    merged, base = weights(evomerge.merge(content, tmp_path / "out")), weights(school / "base")
    plain = weights(evomerge.merge(content | {"refit": None}, tmp_path / "plain"))
    assert all(torch.equal(merged[name], base[name]) for name in base if ".encoder." in name)
    assert sum(not torch.equal(merged[name], plain[name]) for name in base) == 2 * 10


@torch.inference_mode()
def test_a_trace_sees_what_the_models_own_layers_do(school, tmp_path):
    """A clip that fills the window, so that nothing is sketched."""
    manifest = save_clips(tmp_path / "long.jsonl", ["a"])
    soundfile.write(tmp_path / "long-0.wav", np.random.default_rng(0).normal(0, 0.1, 30 * 16000), 16000)
    listener = Listener(school / "a", manifest, "fr", None)
    [clip], seen = listener.prepared, {}
    for stop in listener.evaluator.trace(ModelLoader()(str(school / "b")), [clip], {}, catch_up=1.0):
        seen |= stop.errors
    name, outputs = "model.decoder.layers.1.fc1", []
    tokens = torch.tensor([[50258, 50265, 50359, 50363, *listener.hear()[0].tokens]])
    for model in (WhisperForConditionalGeneration.from_pretrained(school / one) for one in "ab"):
        model.get_submodule(name).register_forward_hook(lambda *hooked: outputs.append(hooked[2][0]))
        model(torch.tensor(clip.features)[None], decoder_input_ids=tokens)
    assert torch.allclose(seen[f"{name}.weight"], outputs[1] - outputs[0], atol=1e-3)


def test_the_bits_do_not_depend_on_the_threads(school, tmp_path, monkeypatch):
    monkeypatch.setenv("EVOMERGE_CACHE_GB", "0")
    threads, seen, trace = torch.get_num_threads(), set(), WhisperEvaluator.trace

    def watched(*arguments):  # So narrow a model's products would not be split among threads anyway.
        for stop in trace(*arguments):
            seen.add(torch.get_num_threads())
            yield stop

    monkeypatch.setattr(WhisperEvaluator, "trace", watched)
    for count in (1, 3):
        torch.set_num_threads(count)
        evomerge.merge(recipe(school, steps=2), tmp_path / str(count))
    torch.set_num_threads(threads)
    assert same_files(tmp_path / "1", tmp_path / "3")
    assert seen == {1}
    stored = record(tmp_path / "1")["recipe"]
    assert (len(stored["refit"]["sha256"]), stored["refit"].get("corrections")) == (64, None)


@pytest.mark.parametrize(
    ("refit", "merge", "message"),
    [
        ({"ridge": 1}, {}, "computed for another recipe"),
        ({}, {"out_dtype": "float16"}, "computed for another recipe"),
        ({"sha256": "0" * 64}, {}, "not those that its `sha256` pins"),
        ({"corrections": "a/model.safetensors", "sha256": None}, {}, "not a refit's corrections"),
        ({"corrections": "a"}, {}, "is a folder"),
    ],
)
def test_corrections_that_are_not_the_recipes_own_are_refused(refit, merge, message, school, tmp_path, monkeypatch):
    monkeypatch.chdir(school)
    with FileMerge(Recipe.parse(recipe(school)), ModelLoader(), "cpu").built() as (_, pinned):
        content = pinned.content() | merge
        with pytest.raises(InputError, match=message):
            evomerge.merge(content | {"refit": content["refit"] | refit}, tmp_path / "out")
    assert not (tmp_path / "out").exists()
