from pathlib import Path

import pytest
from speech.corpora import make_clips, nemo, save_json

import evomerge
from evomerge import InputError
from evomerge.checkpoints.loader import ModelLoader
from evomerge.evaluation.evaluator import EvaluatorOptions, open_evaluator
from evomerge.evaluation.normalizers import plain
from evomerge.evaluation.speech_set import SpeechSet
from evomerge.speech.source import DataSource
from evomerge.tensors.device import choose_device

DEMO = Path(evomerge.__file__).with_name("demo_data")


def test_a_set_less_some_clips_is_the_set_of_the_others(family, tmp_path):
    evaluator = open_evaluator(ModelLoader(None)(str(family / "a")), EvaluatorOptions(), choose_device("cpu"))
    clips = make_clips(["one", "...", "three words here", "!"])
    whole = SpeechSet(nemo(clips, tmp_path / "whole"), "fr", evaluator, plain)
    expected = SpeechSet(nemo(clips[1::2], tmp_path / "rest"), "fr", evaluator, plain)
    rest = whole.without({0, 2})
    assert (rest.digest, rest.lengths, rest.clips.sounds) == (expected.digest, [0, 0], expected.clips.sounds)
    assert (rest.wordless, whole.wordless, len(whole)) == (True, False, 4)
    assert whole.without([]) is whole

    (tmp_path / "whole" / f"{clips[2].id}.wav").write_text("not audio")
    damaged = SpeechSet(tmp_path / "whole/dev.json", "fr", evaluator, plain, thorough=True)
    assert list(damaged.without([0]).clips.faults) == [1]
    assert damaged.without([0, 2]).digest == expected.digest


def test_speech_that_is_still_to_be_transcribed_does_not_pass_for_noise(family, tmp_path):
    evaluator = open_evaluator(ModelLoader(None)(str(family / "a")), EvaluatorOptions(), choose_device("cpu"))
    assert SpeechSet(nemo(make_clips(["", ""]), tmp_path), "fr", evaluator, plain).wordless
    spoken = sorted(DEMO.rglob("*.opus"))[:3]
    manifest = save_json(tmp_path / "speech.jsonl", [{"audio_filepath": str(file), "text": ""} for file in spoken])
    with pytest.raises(InputError, match="its clips sound like speech"):
        SpeechSet(manifest, "fr", evaluator, plain)
    assert SpeechSet(DataSource(path=str(manifest), blank_text="silence"), "fr", evaluator, plain).wordless
