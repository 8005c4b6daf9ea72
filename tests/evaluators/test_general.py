"""The general evaluator's contract, on each family. `test_general_searches.py` has the searches."""

import pytest
import torch
from contract import EvaluatorContract, Subject
from ctc_models import noises
from general_models import FAMILIES, save, stock_texts

from evomerge.calibration.layers import linear_layers
from evomerge.checkpoints.layout import layout_of
from evomerge.evaluation.evaluator import open_evaluator

_MODULES = {
    "parakeet_ctc": {"encoder", "ctc"},
    **{family: {"encoder", "decoder", "joint"} for family in ("parakeet_tdt", "parakeet_rnnt")},
    **{family: {"encoder", "decoder"} for family in ("moonshine", "canary")},
    **{family: {"encoder", "projector", "decoder"} for family in ("qwen3_asr", "granite_speech", "voxtral")},
}


class TestContract(EvaluatorContract):
    @pytest.fixture(scope="class", params=FAMILIES)
    @classmethod
    def subject(cls, request, tmp_path_factory):
        folder, family = tmp_path_factory.mktemp("pair"), request.param
        a, b = save(family, folder / "a"), save(family, folder / "b", seed=1)
        bad = "Cherokee" if family in ("canary", "qwen3_asr") else None
        return Subject(a, b, language="en", bad_language=bad, clips=noises(0.6, 1.5, 0.9))

    def test_it_gives_the_transcripts_of_transformers_and_decodes_them_in_batches(self, bench, subject):
        assert [one.text for one in bench.truth] == stock_texts(subject.a, bench.audio)
        assert bench.evaluator._recogniser.batching.together and bench.evaluator._recogniser.batching.encodes_apart

    def test_every_learnt_tensor_lies_in_a_module(self, bench):
        places = layout_of(bench.a.names, bench.a.family).places
        assert {place.modules[-1] for place in places.values()} == _MODULES[bench.a.config["model_type"]]

    def test_streaming_gives_the_gram_of_every_linear_layer_and_pointwise_convolution(self, bench, monkeypatch):
        monkeypatch.setattr("evomerge.calibration.tracing._OUTLIER", 1e9)
        evaluator = bench.evaluator
        evaluator.load(bench.b)
        grams = {name: gram for names, gram in evaluator.layer_inputs(bench.clips).items() for name in names}
        stream = evaluator.layer_stream(bench.b, bench.clips)
        evaluator.load(bench.a)
        streamed = {stop.weights[0]: stop.rows.T @ stop.rows for stop in stream}
        assert (
            streamed.keys()
            == grams.keys()
            == linear_layers(evaluator._resident.model(), evaluator._is_calibrated).keys()
        )
        for name, gram in grams.items():
            assert (streamed[name] - gram).norm() < 1e-3 * gram.norm(), name

    def test_a_model_is_its_own_perfect_teacher_and_another_is_not(self, bench):
        bench.evaluator.load(bench.a)
        own, other = (list(bench.evaluator.trace(model, bench.clips, {}, 0.6)) for model in (bench.a, bench.b))
        assert len(own) == len(other) > 10
        assert not any(getattr(stop, "errors", None) for stop in own)
        assert all(stop.errors for stop in other if hasattr(stop, "errors"))

    def test_expected_errors_are_fewest_along_its_own_transcripts_and_do_not_depend_on_the_batch(self, bench, subject):
        evaluator, own = bench.evaluator, [one.text for one in bench.truth]
        evaluator.load(bench.a)
        expected = evaluator.expected_errors(bench.clips, own, None)
        wrong = evaluator.expected_errors(bench.clips, [f"qq zj {text[::-1]} xw" for text in own], None)
        assert all(0 <= low < high for low, high in zip(expected, wrong, strict=True))
        fresh = open_evaluator(bench.a, subject.options)
        fresh.load(bench.a)
        torch.testing.assert_close(fresh.expected_errors(bench.clips[1:2], own[1:2], None), expected[1:2])
