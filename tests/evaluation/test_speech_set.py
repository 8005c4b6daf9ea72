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
SPOKEN = sorted(DEMO.rglob("*.opus"))[:3]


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
    manifest = save_json(tmp_path / "speech.jsonl", [{"audio_filepath": str(file), "text": ""} for file in SPOKEN])
    with pytest.raises(InputError, match="its clips sound like speech"):
        SpeechSet(manifest, "fr", evaluator, plain)
    assert SpeechSet(DataSource(path=str(manifest), blank_text="silence"), "fr", evaluator, plain).wordless


@pytest.fixture(scope="module")
def open_dev(family):
    evaluator = open_evaluator(ModelLoader(None)(str(family / "a")), EvaluatorOptions(), choose_device("cpu"))
    return lambda source: SpeechSet(source, "fr", evaluator, plain, may_be_unlabelled=True)


def listing(file, *fields):
    return save_json(file, [{"audio_filepath": str(clip), **own} for clip, own in zip(SPOKEN, fields, strict=False)])


@pytest.mark.parametrize("fields", [{}, {"speaker": "x", "gender": "f"}, {"text": None}, {"text": ""}])
def test_speech_with_no_transcript_awaits_labels(fields, open_dev, tmp_path):
    data = open_dev(listing(tmp_path / "dev.jsonl", fields, fields))
    assert (data.unlabelled, data.wordless) == (True, False)
    data.label(["One", "and two."])
    assert (data.lengths, data.compared(1, "")[0]) == ([3, 7], "and two")


@pytest.mark.parametrize(("name", "line"), [("a.opus", None), ("wav.scp", "a {}")])
def test_a_folder_is_unlabelled_unless_something_in_it_may_be_transcripts(name, line, open_dev, tmp_path):
    (tmp_path / name).write_bytes(line.format(SPOKEN[0]).encode() if line else SPOKEN[0].read_bytes())
    assert open_dev(tmp_path).unlabelled
    (tmp_path / "transcripts.txt").write_text("a yes")
    with pytest.raises(InputError, match=r"text: No such file|not itself a data set|audio, not a manifest"):
        open_dev(tmp_path)
    assert open_dev({"path": tmp_path, "columns": {"text": "none"}}).unlabelled


def test_a_table_of_paths_alone_is_unlabelled(open_dev, tmp_path):
    (tmp_path / "dev.csv").write_text(f"audio\n{SPOKEN[0]}\n")
    assert open_dev(tmp_path / "dev.csv").unlabelled


@pytest.mark.parametrize(
    "fields", [[{"words": "yes"}], [{}, {"text": "yes"}], [{"text": "yes"}, {}], [{}, {"words": "yes"}]]
)
def test_transcripts_that_are_misnamed_or_partly_there_are_not_replaced_by_labels(fields, open_dev, tmp_path):
    with pytest.raises(InputError, match="`text` is missing"):
        open_dev(listing(tmp_path / "dev.jsonl", *fields))


def test_the_transcripts_of_one_file_among_several_are_not_replaced_by_labels(open_dev, tmp_path):
    listing(tmp_path / "1.jsonl", {})
    listing(tmp_path / "2.jsonl", {"text": "yes"})
    with pytest.raises(InputError, match="`text` is missing"):
        open_dev(tmp_path / "*.jsonl")


def test_noise_is_not_labelled(open_dev, tmp_path):
    manifest = nemo(make_clips(["", ""]), tmp_path)
    assert open_dev(manifest).wordless
    manifest.write_text(manifest.read_text().replace('"text": ""', '"text": null'))
    with pytest.raises(InputError, match=r"blank_text: silence.*do not sound like speech"):
        open_dev(manifest)
