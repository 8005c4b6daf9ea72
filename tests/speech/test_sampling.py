from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from speech.corpora import WRITERS, make_clips

from evomerge import InputError
from evomerge.speech.formats import read_data
from evomerge.speech.recordings import AudioFile
from evomerge.speech.sampling import split, subsample
from evomerge.speech.source import DataSource
from evomerge.speech.utterance import Utterance


def listed(speakers, files=None):
    pairs = enumerate(zip(speakers, files or range(len(speakers)), strict=True))
    return [Utterance(str(n), "", AudioFile(f"{file}.wav", [Path()]), "", speaker=who) for n, (who, file) in pairs]


def test_a_sample_follows_its_seed_and_grows_with_its_limit():
    utterances = listed([None] * 50)
    small, large, other = ([int(u.id) for u in subsample(utterances, *one)] for one in [(5, 1), (20, 1), (5, 2)])
    assert small == sorted(small) != other
    assert set(small) < set(large)
    assert (len(small), len(large), subsample(utterances, 99, 1)) == (5, 20, utterances)


def test_parts_are_the_same_in_every_format_with_or_without_transcripts(tmp_path):
    clips, chosen = make_clips([str(number) for number in range(12)]), []
    for name in ("kaldi_segments", "librispeech", "parquet", "common_voice"):
        written = {"path": WRITERS[name](clips, tmp_path / name), "limit": 9, "seed": 3}
        source = DataSource.of({**written, "test_share": 0.3, "part": "test"})
        chosen.append([one.text for one in read_data(source)])
        assert [one.id for one in read_data(source, labelled=False)] == [one.id for one in read_data(source)]
    assert chosen == [chosen[0]] * 4
    assert 2 <= len(chosen[0]) <= 3


@given(st.lists(st.sampled_from([None, *"abcdef"]), min_size=2, max_size=60), st.floats(0.01, 0.99), st.integers(0, 9))
def test_a_split_loses_nothing_and_keeps_each_speaker_on_one_side(speakers, share, seed):
    utterances = listed(speakers)
    dev, test = split(utterances, share, seed).values()
    assert dev and test
    assert sorted(dev + test, key=lambda one: int(one.id)) == utterances
    if len(set(speakers)) > 1:
        assert {one.speaker for one in dev} & {one.speaker for one in test} <= {None}
    assert abs(len(test) - share * len(speakers)) <= max(map(speakers.count, speakers))


def test_without_several_speakers_recordings_stay_whole():
    for speaker in (None, "only"):
        dev, test = split(listed([speaker] * 40, list(range(10)) * 4), 0.3, 0).values()
        assert (len(dev), len(test)) == (28, 12)
        assert not {one.audio.name for one in dev} & {one.audio.name for one in test}
    assert len(split(listed([None] * 10, ["talk"] * 10), 0.3, 0)["test"]) == 3
    with pytest.raises(InputError, match="one clip cannot be split"):
        split(listed([None]), 0.5, 0)
