import pytest
import torch

from evomerge.checkpoints.loader import ModelLoader
from evomerge.evaluation.counts import pool, score
from evomerge.evaluation.normalizers import plain
from evomerge.merging.engine import MergeEngine
from evomerge.recipes.recipe import Recipe
from evomerge_evaluators.pytorch.encodings import Encodings
from evomerge_evaluators.whisper.drafts import runaway_period
from evomerge_evaluators.whisper.encoding import encode
from evomerge_evaluators.whisper.sketch import Sketcher
from tiny import DEMO, WHISPER, Listener, save_clips


@pytest.fixture
def small(family, tmp_path):
    return Listener(family / "a", save_clips(tmp_path / "set.jsonl", ["a", "b"]), "fr", 6)


@pytest.fixture(scope="module")
def radio():
    listener = Listener(DEMO / "experts" / "radio", DEMO / "radio" / "dev.jsonl", "en", 64, reference=WHISPER)
    del listener.prepared[4:]
    return listener, listener.hear()


def test_every_shortcut_hears_nearly_what_full_decoding_does(radio):
    listener, exact = radio
    proxies = listener.evaluator.proxies(listener.prepared)
    assert [proxy.name for proxy in proxies] in (["sketch-float32"], ["sketch-bfloat16", "sketch-float32", "bfloat16"])
    for proxy in proxies:
        heard = listener.evaluator.screen(listener.prepared, [()] * 4, proxy)
        scores = [score(a.text, b.text, (), plain) for a, b in zip(exact, heard, strict=True)]
        assert pool(scores, "wer").rate < 0.05
    assert listener.hear() == exact


@torch.inference_mode()
def test_a_sketch_of_a_whole_window_is_the_encoders_own_output(small):
    encoder, features = small.evaluator._resident.model().get_encoder(), torch.rand(80, 3000)
    sketch = Sketcher(encoder, features[:, :150]).encode(features)
    assert torch.allclose(sketch.states, encoder(features[None]).last_hidden_state[0], atol=1e-4)


@pytest.mark.parametrize(("module", "encoded_again"), [("decoder", 0), ("encoder.mlp", 2)])
def test_encodings_are_reused_only_under_the_same_encoder(module, encoded_again, small, family):
    def load(models):
        entry = {"merge_method": "linear", "parameters": {"weight": 1}, "models": [str(family / m) for m in models]}
        recipe = Recipe.parse({"base_model": str(family / "a"), "modules": {module: entry}})
        small.evaluator.load(MergeEngine(ModelLoader()).build(recipe))

    load("b")
    first, passes = small.hear(), []
    small.evaluator._resident.model().get_encoder().layer_norm.register_forward_hook(lambda *_: passes.append(1))
    load("c")
    second = small.hear()
    assert len(passes) == encoded_again
    small.evaluator._encodings = Encodings("cpu")
    assert small.hear() == second != first


@torch.inference_mode()
def test_the_encoders_own_batches_give_what_one_clip_at_a_time_does(small, monkeypatch):
    monkeypatch.setattr("evomerge_evaluators.whisper.evaluator._GPU_ENCODER_WIDTH", 3 * small.evaluator._config.d_model)
    encoder = small.evaluator._resident.model().get_encoder()
    for clip, batched in zip(small.prepared, small.evaluator._encode_in_batches(encoder, small.prepared), strict=True):
        assert torch.allclose(encode(encoder, torch.tensor(clip.features)).states, batched.states, atol=1e-4)


@pytest.mark.parametrize(
    ("tokens", "period"),
    [([9] + [1] * 24, 1), ([1] * 23, None), ([1, 2, 3] * 8, 3), ([*range(10)] * 3, None), ([*range(10)] * 4, 10)],
)
def test_a_runaway_is_a_long_repetition(tokens, period):
    assert runaway_period(tokens) == period
