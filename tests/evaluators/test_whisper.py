import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from transformers import WhisperFeatureExtractor

import evomerge
from evomerge import InputError
from evomerge.checkpoints.loader import ModelLoader
from evomerge.evaluation.evaluator import EvaluatorOptions, open_evaluator
from evomerge.merging.engine import MergeEngine
from evomerge_evaluators.whisper.drafts import guess
from tiny import (
    DEMO,
    WHISPER,
    Listener,
    edit_json,
    save_clips,
    save_fine_tune,
    save_whisper,
    stock_transcripts,
    weights,
    whisper_files,
)


@pytest.fixture(scope="module")
def noises(tmp_path_factory):
    return save_clips(tmp_path_factory.mktemp("noises") / "set.jsonl", ["a", "b"])


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    """Three of the demo's clips."""
    folder = shutil.copytree(DEMO / "pharmacy", tmp_path_factory.mktemp("speech") / "pharmacy")
    (folder / "dev.jsonl").write_text("\n".join((folder / "dev.jsonl").read_text().splitlines()[:3]))
    return folder / "dev.jsonl"


@pytest.mark.parametrize(("language", "limit"), [("en", 40), (None, 12)])
def test_whisper_tiny_gives_the_transcripts_of_generate(language, limit, speech):
    assert Listener(WHISPER, speech, language, limit).texts() == stock_transcripts(WHISPER, speech, language, limit)


def test_beams_give_the_transcripts_of_generate_from_kept_encodings_and_screening_stays_greedy(speech):
    listener = Listener(WHISPER, speech, None, 24, beam_size=3)
    evaluator, passes = listener.evaluator, []
    *sketches, greedy = evaluator.proxies(listener.prepared)
    assert sketches
    assert (greedy.name, greedy.is_trusted) == ("greedy", True)
    screened = [transcript.text for transcript in evaluator.screen(listener.prepared, [()] * 3, greedy)]
    evaluator._resident.model().get_encoder().layer_norm.register_forward_hook(lambda *_: passes.append(1))
    assert screened != listener.texts() == stock_transcripts(WHISPER, speech, None, 24, num_beams=3)
    assert not passes


@pytest.mark.slow
@pytest.mark.parametrize(
    "generation",
    [{}, {"length_penalty": 0.0}, {"length_penalty": 2.0, "early_stopping": "never"}, {"early_stopping": True}],
)
def test_beams_end_by_the_rules_of_generate(generation, family, tmp_path):
    """Few tokens are left, and the end is nearly as likely as a common one."""
    model = shutil.copytree(family / "a", tmp_path / "a")
    suppressed = [token for token in range(300, 51865) if token != 50257] + list(range(290))
    edit_json(model / "generation_config.json", suppress_tokens=suppressed, **generation)
    clips = save_clips(tmp_path / "set.jsonl", "abcd")
    common = Listener(model, clips, "fr", 14).hear()[0].tokens[-1]
    table = (tensors := weights(model))["model.decoder.embed_tokens.weight"]
    table[50257] = 0.98 * table[common] + 0.1 * table[0]
    save_file(tensors, model / "model.safetensors", metadata={"format": "pt"})
    transcripts = Listener(model, clips, "fr", 14, beam_size=3).hear()
    assert [one.text for one in transcripts] == stock_transcripts(model, clips, "fr", 14, num_beams=3)
    assert generation.get("length_penalty") != 0 or min(len(one.tokens) for one in transcripts) < 14


def test_a_batch_with_timestamps_gives_each_clip_what_it_gets_alone(speech, tmp_path):
    model = shutil.copytree(ModelLoader()(WHISPER).files[0].parent, tmp_path / "timed")
    edit_json(model / "generation_config.json", return_timestamps=True)
    assert Listener(model, speech, None, 40).texts() == stock_transcripts(model, speech, None, 40)


def test_a_neighbours_draft_saves_passes_and_changes_nothing(speech):
    listener = Listener(WHISPER, speech, "en", 64)
    passes = []
    listener.evaluator._resident.model().proj_out.register_forward_hook(lambda *_: passes.append(1))

    def hear(drafts):
        passes.clear()
        return listener.hear([draft.tokens for draft in drafts]), len(passes)

    base, _ = hear([])
    listener.evaluator.load(ModelLoader()(str(DEMO / "experts" / "pharmacy")))
    expert, unaided = hear([])
    assert expert != base
    assert hear(expert) == (expert, 1)
    drafted, aided = hear(base)
    assert drafted == expert
    assert aided < unaided


@pytest.fixture(scope="module")
def small(family, noises):
    listener = Listener(family / "a", noises, "fr", 10)
    return listener, listener.hear()


@given(data=st.data())
def test_no_draft_changes_a_transcript(small, data):
    listener, truth = small
    drafts = []
    for transcript in truth:
        start, stop = sorted(data.draw(st.integers(0, 10)) for _ in range(2))
        wrong = data.draw(st.lists(st.sampled_from([*transcript.tokens, 220, 50257, 1]), max_size=12))
        drafts.append([*transcript.tokens[:start], *wrong, *transcript.tokens[stop:]])
    assert listener.hear(drafts) == truth


@pytest.mark.parametrize(
    ("done", "expected"),
    [
        ([], [1, 2, 3, 4, 5]),
        ([1, 9], [3, 4, 5]),
        ([1, 3], [4, 5]),
        ([1, 9, 9, 2], [3, 4, 5]),
        ([7, 8, 7, 8, 7], [8, 7] * 6),
    ],
)
def test_guesses_realign_after_a_substitution_deletion_insertion_or_loop(done, expected):
    assert guess(done, [1, 2, 3, 4, 5]) == expected


@pytest.mark.parametrize(
    "generation",
    [
        {"no_repeat_ngram_size": 2},
        {"repetition_penalty": 3.0},
        {"suppress_tokens": list(range(40000))},
        {"suppress_tokens": list(range(50300))},  # This leaves little but timestamps.
        {"begin_suppress_tokens": list(range(50000))},
        {"num_beams": 3},
        {"return_timestamps": True},
        {"num_beams": 3, "repetition_penalty": 3.0},
        {"num_beams": 2, "suppress_tokens": list(range(50300))},
    ],
    ids=lambda generation: "+".join(generation),
)
def test_the_generation_config_is_obeyed(generation, family, noises, tmp_path):
    model = shutil.copytree(family / "a", tmp_path / "a")
    edit_json(model / "generation_config.json", **generation)
    texts = Listener(model, noises, "fr", 10).texts()
    assert texts == stock_transcripts(model, noises, "fr", 10)
    assert texts != stock_transcripts(family / "a", noises, "fr", 10)


@pytest.mark.parametrize(
    ("file", "change", "matters"),
    [
        ("config.json", {"encoder_attention_heads": 4}, True),
        ("preprocessor_config.json", {"hop_length": 80}, True),
        ("generation_config.json", {"suppress_tokens": [1]}, True),
        ("config.json", {"transformers_version": "4.0.0"}, False),
    ],
)
def test_stored_scores_are_known_by_all_that_changes_a_transcript(file, change, matters, small, family, tmp_path):
    model = shutil.copytree(family / "a", tmp_path / "a")
    edit_json(model / file, **change)
    evaluator = open_evaluator(ModelLoader()(str(model)), EvaluatorOptions())
    assert (evaluator.fingerprint != small[0].evaluator.fingerprint) == matters


def test_an_untied_head_is_used(family, noises, tmp_path):
    model = shutil.copytree(family / "a", tmp_path / "a")
    head = weights(family / "b")["model.decoder.embed_tokens.weight"].flip(0)
    save_file({**weights(model), "proj_out.weight": head}, model / "model.safetensors", metadata={"format": "pt"})
    edit_json(model / "config.json", tie_word_embeddings=False)
    assert Listener(model, noises, "fr", 10).texts() == stock_transcripts(model, noises, "fr", 10)


@pytest.mark.parametrize(("language", "token"), [("fr", 50265), ("Italian", 50274), ("fr-CA", 50265), ("nb_no", 50288)])
def test_the_prompt_has_the_language_asked_for(language, token, family, noises):
    listener = Listener(family / "a", noises, language, 1)
    fed = []
    listener.evaluator._resident.model().get_input_embeddings().register_forward_hook(
        lambda _, given, __: fed.append(given[0])
    )
    listener.hear()
    assert fed[0].tolist() == [50258, token, 50359, 50363] * 2


def test_what_calibration_and_a_refit_hear_does_not_depend_on_the_decoding_options(noises, tmp_path):
    model = save_whisper(tmp_path / "short", max_target_positions=16)
    plain, beams = Listener(model, noises, "fr", None), Listener(model, noises, "fr", 2, beam_size=3)
    grams = [listener.evaluator.layer_inputs(listener.prepared) for listener in (plain, beams)]
    torch.testing.assert_close(*grams, rtol=0, atol=0)
    teacher = ModelLoader()(str(model))
    stops = [[stop.inputs for stop in one.evaluator.trace(teacher, one.prepared, {}, 0.5)] for one in (plain, beams)]
    torch.testing.assert_close(*stops, rtol=0, atol=0)
    assert plain.evaluator.fingerprint == beams.evaluator.fingerprint


def test_a_gentle_fine_tune_is_scored_with_exactly_the_weights_that_are_exported(family, noises, tmp_path):
    gentle = save_fine_tune(family / "base", tmp_path / "gentle", 1, scale=1e-4)
    content = {"merge_method": "linear", "parameters": {"weight": 1}, "models": [str(family / "base"), str(gentle)]}
    for dtype in ("float32", "bfloat16"):
        recipe = evomerge.Recipe.parse({**content, "out_dtype": dtype})
        evaluator = Listener(family / "base", noises, "fr", 1).evaluator
        evaluator.load(MergeEngine(ModelLoader()).build(recipe))
        resident = evaluator._resident.model().state_dict()
        exported = weights(evomerge.merge(recipe, tmp_path / dtype))
        assert all(torch.equal(resident[name], tensor.float()) for name, tensor in exported.items())


@pytest.mark.parametrize("seconds", [0.01, 3, 3.007, 29.97, 30])
def test_features_are_stored_short_and_restored(seconds, small):
    evaluator = small[0].evaluator
    audio = np.random.default_rng(0).normal(0, 0.1, int(16000 * seconds)).astype(np.float32)
    clip = evaluator.prepare(audio, "en")
    stock = WhisperFeatureExtractor.from_pretrained(whisper_files())(audio, sampling_rate=16000, return_tensors="pt")
    assert torch.allclose(clip.window(3000), stock.input_features, rtol=0, atol=1e-6)
    assert clip.features.shape[1] <= 100 * seconds + 4


@pytest.mark.parametrize(
    ("missing", "cause"),
    [
        (["generation_config.json"], "generation_config.json"),
        (["preprocessor_config.json"], "preprocessor_config.json"),
        (["tokenizer.json", "merges.txt"], "incomplete or damaged tokenizer"),
    ],
)
def test_a_folder_without_its_decoding_files_is_refused(missing, cause, family, noises, tmp_path):
    model = shutil.copytree(family / "a", tmp_path / "a", ignore=shutil.ignore_patterns(*missing))
    with pytest.raises(InputError, match=cause):
        evomerge.evaluate(model, noises)


@pytest.mark.slow
def test_nothing_from_a_library_reaches_the_terminal(family, noises, tmp_path):
    """In a process of its own, since Transformers says most things only once."""
    timed = shutil.copytree(family / "a", tmp_path / "timed")
    edit_json(timed / "generation_config.json", return_timestamps=True)
    script = f"""
import evomerge
for model, beams in ({str(family / "a")!r}, 2), ({str(timed)!r}, 1):
    evomerge.evaluate(model, {str(noises)!r}, max_new_tokens=3, beam_size=beams)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
