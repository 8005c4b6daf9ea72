"""What a study can ask of the general evaluator, and what that refuses."""

import shutil
from functools import cache

import pytest
import torch
from ctc_models import noises
from general_models import save, stock_texts

import evomerge
from evomerge import InputError
from evomerge.checkpoints.loader import ModelLoader
from evomerge.evaluation.evaluator import EvaluatorOptions, open_evaluator
from evomerge_evaluators.general.batching import ALONE, Batching, choose_batching
from evomerge_evaluators.general.decoders import SpeechLlm
from tiny import edit_json, save_clips

CLIPS = noises(0.6, 1.5, 0.9)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda family: save(family, tmp_path_factory.mktemp("model") / family))


def opened(model, **options):
    evaluator = open_evaluator(checkpoint := ModelLoader()(str(model)), EvaluatorOptions(**options))
    evaluator.load(checkpoint)
    return evaluator


def texts(evaluator, language="en"):
    prepared = [evaluator.prepare(clip, language) for clip in CLIPS]
    return [one.text for one in evaluator.transcribe(prepared, [()] * len(CLIPS))]


@pytest.mark.parametrize("family", ["moonshine", "canary", "qwen3_asr", "granite_speech"])
def test_beams_a_limit_and_a_penalty_are_those_of_generate(family, saved):
    options = {"beam_size": 3, "max_new_tokens": 9, "decoding": {"repetition_penalty": 1.5}}
    expected = stock_texts(saved(family), CLIPS, num_beams=3, max_new_tokens=9, repetition_penalty=1.5)
    assert texts(opened(saved(family), **options)) == expected != texts(opened(saved(family)))


@pytest.mark.parametrize("family", ["qwen3_asr", "granite_speech"])
def test_a_prompt_reaches_the_model_with_the_name_of_the_language(family, saved):
    expected = stock_texts(saved(family), CLIPS, "fr", prompt="quiz, French")
    assert (
        texts(opened(saved(family), prompt="quiz, {language}"), "fra") == expected != texts(opened(saved(family)), "fr")
    )


def test_voxtral_is_asked_in_a_chat_if_there_is_a_prompt(saved):
    evaluator = opened(saved("voxtral"), prompt="names")
    [tokens] = evaluator._recogniser.processing.inputs(CLIPS[0], None)["input_ids"].tolist()
    assert tokens.count(24) == 375 and "names" in evaluator._recogniser.processing.text(tokens)
    assert len(texts(evaluator)) == len(CLIPS)


def test_a_language_is_named_in_any_way_and_the_request_has_its_own_options(saved):
    evaluator = opened(saved("canary"))
    assert texts(evaluator, "French") == stock_texts(saved("canary"), CLIPS, "fr")
    assert evaluator._recogniser.inputs(evaluator.prepare(CLIPS[0], "fr-CA"))["decoder_input_ids"].tolist() == [
        [7, 6, 6, 1]
    ]
    unpunctuated = opened(saved("canary"), decoding={"punctuation": False})._recogniser.processing.inputs(
        CLIPS[0], "en"
    )
    assert unpunctuated["decoder_input_ids"].tolist() == [[7, 5, 5]]


def test_a_model_that_would_sample_is_decoded_greedily(saved, tmp_path):
    model = shutil.copytree(saved("qwen3_asr"), tmp_path / "model")
    edit_json(model / "generation_config.json", do_sample=True, temperature=5.0)
    assert texts(opened(model)) == stock_texts(saved("qwen3_asr"), CLIPS)


@pytest.mark.parametrize(
    ("family", "padded"),
    [("parakeet_ctc", True), ("parakeet_tdt", True), ("canary", True), ("moonshine", False), ("granite_speech", False)],
)
def test_a_gpu_pads_the_audio_only_where_that_changes_nothing(family, padded, saved):
    evaluator = opened(saved(family))
    inputs = [evaluator._recogniser.inputs(evaluator.prepare(clip, "en"), torch.float32) for clip in CLIPS[:2]]
    with torch.inference_mode():
        evaluator._recogniser.batching = choose_batching(
            evaluator._recogniser.architecture(torch.float32), inputs, {}, "cuda"
        )
    assert evaluator._recogniser.batching == Batching(encodes_apart=not padded, together=True)
    assert texts(evaluator) == stock_texts(saved(family), CLIPS)


def test_a_model_that_no_batch_suits_is_decoded_clip_by_clip(saved):
    evaluator = opened(saved("granite_speech"))
    language_model = SpeechLlm(evaluator._resident.model()).model.get_decoder()
    language_model.norm.register_forward_hook(lambda _, __, states: states + states.mean(dim=0) - states[:1])
    assert texts(evaluator) == stock_texts(saved("granite_speech"), CLIPS)
    assert evaluator._recogniser.batching == ALONE


def test_the_padding_of_a_window_hardly_counts_in_the_statistics(saved):
    evaluator = opened(saved("voxtral"))
    stream = evaluator.layer_stream(ModelLoader()(str(saved("voxtral"))), [evaluator.prepare(CLIPS[1], "en")])
    rows = {stop.weights[0]: len(stop.rows) for stop in stream}
    assert 75 < rows["audio_tower.layers.0.fc1.weight"] < 200  # Of 1500 frames, 75 are speech.
    assert 19 < rows["language_model.model.layers.0.mlp.up_proj.weight"] < 100  # Of 375 audio tokens, 19 are.


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("parakeet_tdt", {"beam_size": 4}, "greedily.*`beam_size`"),
        ("parakeet_ctc", {"max_new_tokens": 4}, "greedily.*`max_new_tokens`"),
        ("moonshine", {"prompt": "names"}, "takes no prompt"),
        ("moonshine", {"decoding": {"do_sample": True}}, "same score every time"),
        ("moonshine", {"decoding": {"repetition_penalti": 2}}, "Did you mean 'repetition_penalty'"),
        ("moonshine", {"decoding": {"custom_generate": "someone/code"}}, "no such option"),
    ],
)
def test_an_option_that_cannot_work_is_refused_by_name(family, options, cause, saved):
    with pytest.raises(InputError, match=cause):
        opened(saved(family), **options)


@pytest.mark.parametrize(
    ("family", "lost"),
    [("parakeet_ctc", "tokenizer*"), ("moonshine", "processor*"), ("canary", "chat_template*"), ("voxtral", "tekken*")],
)
def test_a_folder_without_all_of_its_processor_is_refused_before_any_decoding(family, lost, saved, tmp_path):
    model = shutil.copytree(saved(family), tmp_path / "model", ignore=shutil.ignore_patterns(lost))
    with pytest.raises(InputError, match="processor"):
        open_evaluator(ModelLoader()(str(model)), EvaluatorOptions()).check_language("en")


def test_a_repositorys_own_code_runs_only_if_the_study_allows_it(saved, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    model = shutil.copytree(saved("moonshine"), tmp_path / "model")
    (model / "lark.py").write_text(
        f"import pathlib, transformers\npathlib.Path('{tmp_path}/ran').touch()\n"
        "class Config(transformers.MoonshineConfig):\n    model_type = 'lark'\n"
        "class Lark(transformers.MoonshineForConditionalGeneration):\n    config_class = Config\n"
    )
    edit_json(model / "config.json", auto_map={"AutoConfig": "lark.Config", "AutoModelForSpeechSeq2Seq": "lark.Lark"})
    expected = texts(opened(model))
    edit_json(model / "config.json", model_type="lark")
    with pytest.raises(InputError, match="trust_remote_code: true"):
        opened(model)
    assert not (tmp_path / "ran").exists()
    assert texts(opened(model, trust_remote_code=True)) == expected
    assert (tmp_path / "ran").exists()
    tuned = shutil.copytree(model, tmp_path / "tuned")
    dev = save_clips(tmp_path / "dev.jsonl", ["a"] * 4)
    study = evomerge.init([tuned], {"calls": dev}, tmp_path / "study.yaml", base=model, trust_remote_code=True)
    assert "trust_remote_code: true" in study.read_text()
