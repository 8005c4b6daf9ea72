"""Teacher forcing and expected errors, judged by stock Transformers."""

import pytest
import soundfile
import torch
from transformers import WhisperForConditionalGeneration

from evomerge_evaluators.pytorch.expected_errors import ErrorCounter
from tiny import Listener, save_clips, stock_processor


@pytest.fixture(scope="module")
def tokenizer(family):
    return stock_processor(family / "a").tokenizer


def counter_of(tokenizer):
    return ErrorCounter(lambda token: tokenizer.decode([token], skip_special_tokens=True))


@torch.inference_mode()
def test_expected_errors_are_those_of_the_stock_models_logits(family, tokenizer, tmp_path):
    listener = Listener(family / "a", save_clips(tmp_path / "clips.jsonl", ["a", "b"]), "fr", 5)
    model, wanted = WhisperForConditionalGeneration.from_pretrained(family / "a"), []
    references = [listener.texts()[0].strip(), ""]
    for index, reference in enumerate(references):
        audio, rate = soundfile.read(tmp_path / f"clips-{index}.wav", dtype="float32")
        features = stock_processor(family / "a")(audio, sampling_rate=rate, return_tensors="pt").input_features
        tokens = tokenizer.encode(f" {reference}", add_special_tokens=False) if reference else []
        logits = model(features, decoder_input_ids=torch.tensor([[50258, 50265, 50359, 50363, *tokens]])).logits[0, 3:]
        logits[:, model.generation_config.suppress_tokens] = -torch.inf
        wanted += counter_of(tokenizer).counts(logits, [[*tokens, 50257]])
    assert listener.evaluator.expected_errors(listener.prepared, references, None) == pytest.approx(wanted, abs=2e-3)


@pytest.mark.parametrize(
    ("wanted", "likely", "errors"),
    [
        (" press", {" Press": 0.5, " press": 0.5}, 0),
        (" press", {",": 0.9, " press": 0.1}, 0),
        (" press", {" press": 0.75, " dress": 0.25}, 0.1),
        (" press", {"<|endoftext|>": 1}, 1),
        ("<|endoftext|>", {".": 0.5, "<|endoftext|>": 0.5}, 0),
        (",", {" dress": 1}, 0),
    ],
)
def test_case_and_punctuation_are_no_errors(wanted, likely, errors, tokenizer):
    logits = torch.full((1, 51865), -99.0)
    for text, probability in likely.items():
        logits[0, tokenizer.encode(text, add_special_tokens=False)] = torch.tensor(float(probability)).log()
    reference = tokenizer.encode(wanted, add_special_tokens=False)
    assert counter_of(tokenizer).counts(logits, [reference]) == pytest.approx([errors], abs=1e-3)
