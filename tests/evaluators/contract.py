"""What the search relies on in every evaluator. A family's tests subclass `EvaluatorContract`, and give it a `subject`.

It imports no toolkit, so it runs in any family's environment.
"""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import torch

from evomerge import InputError
from evomerge.calibration.protocols import SupportsStatistics
from evomerge.checkpoints.checkpoint import TensorInfo
from evomerge.checkpoints.loader import ModelLoader
from evomerge.checkpoints.views import View
from evomerge.evaluation.evaluator import EvaluatorOptions, SupportsProxies, open_evaluator


@dataclass(frozen=True)
class Subject:
    a: str | Path
    """A model, which is also the reference."""

    b: str | Path
    """One of the same architecture that transcribes some clip otherwise."""

    options: EvaluatorOptions = field(default_factory=EvaluatorOptions)
    language: str | None = None
    bad_language: str | None = None
    """One that the model must refuse. None if it takes any."""

    clips: Sequence[np.ndarray] = ()
    """Three or more waveforms of unequal lengths, at the model's rate. By default, noises."""

    holds_weights: bool = True
    """False if the weights go to another program, so that `load` neither checks them nor skips any."""


def _hears(name):
    return "encoder" in name or "audio_tower" in name


class _Watched(View):
    def __init__(self, origin):
        super().__init__(origin)
        self.reads = []

    def read(self, name):
        self.reads.append(name)
        return super().read(name)


class _Misshapen(View):
    """Its last matrix has a column too many."""

    def __init__(self, origin):
        super().__init__(origin)
        self.odd = max(name for name, info in origin.tensors.items() if len(info.shape) == 2 and _hears(name))

    @property
    def tensors(self):
        tensors = dict(super().tensors)
        (rows, columns), dtype = tensors[self.odd].shape, tensors[self.odd].dtype
        return tensors | {self.odd: TensorInfo((rows, columns + 1), dtype)}


class _Failing(View):
    """As a merge that overflows does, it fails when half of its tensors have been read."""

    def __init__(self, origin):
        super().__init__(origin)
        self._left = len(origin.tensors) // 2

    def read(self, name):
        self._left -= 1
        if self._left < 0:
            raise InputError("broken")
        return super().read(name)


class Bench:
    """An evaluator as a worker gets it, with clips that the driver's copy has prepared."""

    def __init__(self, subject):
        load = ModelLoader()
        self.a, self.b = load(str(subject.a)), load(str(subject.b))
        self.original = open_evaluator(self.a, subject.options)
        self.evaluator = pickle.loads(pickle.dumps(self.original))
        generator, rate = np.random.default_rng(0), self.original.sample_rate
        noises = [generator.normal(0, 0.1, int(seconds * rate)).astype(np.float32) for seconds in (0.4, 1.5, 0.7)]
        self.audio = list(subject.clips) or noises
        self.clips = pickle.loads(pickle.dumps([self.original.prepare(one, subject.language) for one in self.audio]))
        self.truth = self.hear(self.a)

    def hear(self, model, clips=None, drafts=None):
        clips = clips or self.clips
        self.evaluator.load(model)
        return self.evaluator.transcribe(clips, drafts or [()] * len(clips))


class EvaluatorContract:
    """`subject` is a fixture of class scope or wider."""

    @pytest.fixture(scope="class")
    @classmethod
    def bench(cls, subject):
        return Bench(subject)

    def test_it_describes_itself_alike_each_time(self, bench, subject):
        again = open_evaluator(ModelLoader()(str(subject.a)), subject.options)
        assert again.fingerprint == bench.evaluator.fingerprint != ""
        assert min(again.sample_rate, again.longest_clip, again.batch_size) > 0

    def test_each_clip_gets_a_text_and_plain_tokens(self, bench):
        assert len(bench.truth) == len(bench.clips)
        assert all(isinstance(one.text, str) and {type(t) for t in one.tokens} <= {int} for one in bench.truth)
        assert any(one.text.strip() for one in bench.truth)

    def test_the_original_and_its_pickled_copy_agree(self, bench, subject):
        clips = [bench.original.prepare(audio, subject.language) for audio in bench.audio]
        bench.original.load(bench.a)
        assert bench.original.transcribe(clips, [()] * len(clips)) == bench.truth

    def test_batch_composition_changes_nothing(self, bench, subject):
        """Each arrangement has an evaluator of its own, since kept encodings would hide a difference."""
        for batches in ([[index] for index in range(len(bench.clips))], [[2, 0], [1, 1]]):
            fresh = open_evaluator(bench.a, subject.options)
            fresh.load(bench.a)
            for batch in batches:
                heard = fresh.transcribe([bench.clips[index] for index in batch], [()] * len(batch))
                assert heard == [bench.truth[index] for index in batch]

    def test_drafts_change_nothing(self, bench):
        own, other = ([one.tokens for one in heard] for heard in (bench.truth, bench.hear(bench.b)))
        for drafts in (own, other, own[::-1]):
            assert bench.hear(bench.a, drafts=drafts) == bench.truth

    def test_a_load_leaves_nothing_of_the_last_model(self, bench, subject):
        fresh = open_evaluator(bench.a, subject.options)
        fresh.load(bench.b)
        other = fresh.transcribe(bench.clips, [()] * len(bench.clips))
        assert [one.text for one in other] != [one.text for one in bench.truth]
        assert [bench.hear(model) for model in (bench.a, bench.b, bench.a)] == [bench.truth, other, bench.truth]

    def test_a_load_that_fails_halfway_is_recovered_from(self, bench):
        bench.evaluator.load(bench.a)
        with pytest.raises(InputError, match="broken"):
            bench.hear(_Failing(bench.b))
        assert bench.hear(bench.a) == bench.truth

    def test_weights_that_it_holds_are_not_read_again(self, bench, subject):
        if not subject.holds_weights:
            pytest.skip("it holds no weights")
        bench.evaluator.load(bench.a)
        bench.evaluator.load(watched := _Watched(bench.a))
        assert watched.reads == []

    def test_weights_of_another_shape_are_refused(self, bench, subject):
        if not subject.holds_weights:
            pytest.skip("it holds no weights")
        with pytest.raises(InputError, match=(model := _Misshapen(bench.b)).odd):
            bench.evaluator.load(model)

    def test_very_short_and_silent_clips_are_transcribed(self, bench, subject):
        rate = bench.evaluator.sample_rate
        odd = [bench.audio[0][:1], bench.audio[0][: rate // 30], np.zeros(rate // 2, np.float32)]
        heard = bench.hear(bench.a, [*(bench.original.prepare(one, subject.language) for one in odd), bench.clips[0]])
        assert [type(one.text) for one in heard] == [str] * 4
        assert heard[-1] == bench.truth[0]

    def test_an_unknown_language_is_refused(self, bench, subject):
        bench.evaluator.check_language(subject.language)
        if subject.bad_language is None:
            pytest.skip("it takes any language")
        with pytest.raises(InputError, match=subject.bad_language):
            bench.evaluator.check_language(subject.bad_language)

    def test_screening_repeats_itself_and_leaves_full_fidelity_alone(self, bench):
        evaluator, drafts = bench.evaluator, [()] * len(bench.clips)
        if not (isinstance(evaluator, SupportsProxies) and (proxies := evaluator.proxies(bench.clips))):
            pytest.skip("it has no proxy here")
        assert len({proxy.name for proxy in proxies}) == len(proxies)
        for proxy in pickle.loads(pickle.dumps(proxies)):
            heard = []
            for model in (bench.a, bench.b, bench.a):
                evaluator.load(model)
                heard.append(evaluator.screen(bench.clips, drafts, proxy))
            assert heard[0] == heard[2] != heard[1]
            assert evaluator.transcribe(bench.clips, drafts) == bench.truth

    def test_grams_describe_real_weights_and_add_up_over_clips(self, bench):
        if not isinstance(evaluator := bench.evaluator, SupportsStatistics):
            pytest.skip("it does not calibrate")
        bench.hear(bench.a)  # Encodings that are kept must not hide clips from it.
        whole, first, rest = map(evaluator.layer_inputs, (bench.clips, bench.clips[:1], bench.clips[1:]))
        names = [name for group in whole for name in group]
        assert len(names) == len(set(names))
        assert any(map(_hears, names))
        for group, gram in whole.items():
            assert {bench.a.info(name).shape[1:2] * 2 for name in group} == {gram.shape}
            assert gram.trace() > 0
            close = {"rtol": 1e-3, "atol": 1e-4 * float(gram.abs().max())}
            torch.testing.assert_close(gram, gram.T, **close)
            torch.testing.assert_close(gram, first[group] + rest[group], **close)
        assert bench.hear(bench.a) == bench.truth
