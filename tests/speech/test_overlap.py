"""The speech here is the demo's, which is synthetic: one voice, and many words that recur."""

import pickle
from dataclasses import replace
from functools import cache
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
from speech.corpora import write

import evomerge
from evomerge.speech.audio import read_audio, resampled
from evomerge.speech.clips import Clips
from evomerge.speech.formats import read_data
from evomerge.speech.overlap import shared
from tones import HALVES, sung

DEMO = Path(evomerge.__file__).parent / "demo_data"
RATE = 16000


@cache
def demo(domain="radio", split="dev"):
    return Clips(read_data(DEMO / domain / f"{split}.jsonl"))


@cache
def speech(index, split="dev"):
    return read_audio(demo(split=split).utterances[index], RATE)


def listed(folder, names):
    return Clips(read_data(write(folder / "clips.csv", ["audio,text", *(f"{name},word" for name in names)])))


def saved(folder, waveforms, suffix="wav", rate=RATE, **options):
    folder.mkdir(exist_ok=True)
    names = [f"{number}.{suffix}" for number in range(len(waveforms))]
    for name, samples in zip(names, waveforms, strict=True):
        soundfile.write(folder / name, resampled(samples, RATE, rate), rate, **options)
    return listed(folder, names)


def through_aac(samples, path):
    with av.open(path, "w") as file:
        stream = file.add_stream("aac", rate=RATE, layout="mono")
        stream.bit_rate = 32000
        frame = av.AudioFrame.from_ndarray(samples[None], format="fltp", layout="mono")
        frame.sample_rate = RATE
        file.mux([*stream.encode(frame), *stream.encode(None)])
    with av.open(path) as file:
        return np.concatenate([frame.to_ndarray()[0] for frame in file.decode(audio=0)])


@pytest.mark.parametrize(
    "options",
    [
        {"suffix": "mp3", "rate": 44100},
        {"suffix": "ogg", "subtype": "OPUS", "rate": 48000},
        {"suffix": "ogg", "subtype": "VORBIS"},
        {"suffix": "flac", "rate": 22050},
        {"subtype": "ULAW", "rate": 8000},
    ],
    ids=str,
)
def test_a_re_encoded_copy_is_found_in_either_direction(options, tmp_path):
    copies = saved(tmp_path, [speech(0, "test"), speech(2), speech(5)], **options)
    assert shared(copies, [demo("birding"), demo()]) == {1, 2}
    assert shared(demo(), [copies]) == {2, 5}


def test_a_copy_is_found_whatever_its_gain_channels_delay_and_pauses(tmp_path):
    blocks = speech(4)[: len(speech(4)) // 1600 * 1600].reshape(-1, 1600)
    copies = [
        speech(0) / -20,
        np.stack([speech(1), speech(1) / 3], axis=1),
        np.pad(speech(2), (12345, 777)),
        through_aac(speech(3), tmp_path / "copy.m4a"),
        np.insert(blocks, [len(blocks) // 3] * 3 + [2 * len(blocks) // 3] * 2, 0, axis=0).ravel(),
    ]
    assert shared(saved(tmp_path, copies), [demo()]) == {0, 1, 2, 3, 4}


def test_a_segment_in_a_file_of_its_own_is_found_in_either_direction(tmp_path):
    cuts = saved(tmp_path / "cuts", [speech(1)[9001:25001], speech(0, "test")[9001:25001]], "mp3")
    assert shared(cuts, [demo()]) == {0}
    assert shared(demo(), [cuts]) == {1}


def test_clips_are_found_in_a_long_recording_and_it_by_them(tmp_path):
    talk = saved(tmp_path, [np.concatenate([*(speech(n % 8, "test") for n in range(16)), speech(6), speech(3)])])
    assert talk.inspect(0).seconds > 40
    assert shared(demo(), [talk]) == {3, 6}
    assert shared(talk, [demo()]) == {0}


def test_cuts_of_one_recording_are_shared_if_they_overlap_by_more_than_a_margin(tmp_path):
    talk = np.concatenate([speech(index) for index in range(8)])

    def cuts(name, *times):
        return saved(tmp_path / name, [talk[round(start * RATE) : round(end * RATE)] for start, end in times])

    assert shared(cuts("test", (0, 5.3), (7, 12), (9.7, 15)), [cuts("dev", (5, 10))]) == {1}


def test_other_sentences_of_the_same_voice_are_not_shared():
    sets = [demo(domain, split) for domain in ("radio", "birding", "pharmacy") for split in ("dev", "test")]
    assert not any(shared(one, [other for other in sets if other is not one]) for one in sets)


def test_the_same_words_at_another_pace_and_pitch_are_not_shared(tmp_path):
    takes = [resampled(speech(index), RATE, rate) for index, rate in enumerate([15500, 16500])]
    assert shared(saved(tmp_path, takes), [demo()]) == set()


def test_a_common_jingle_does_not_make_clips_shared(tmp_path):
    jingle = speech(7)[: 2 * RATE]
    ours, theirs = (saved(tmp_path / str(n), [np.concatenate([jingle, speech(n)])]) for n in range(2))
    assert shared(ours, [theirs]) == set()


def test_silence_noise_and_tones_are_shared_only_with_their_copies(tmp_path):
    def sounds(seed):
        generator = np.random.default_rng(seed)
        noises = [generator.normal(0, level, 8000) for level in (0.1, 1e-4) for _ in range(10)]
        tones = [sung((words * 9)[: length + seed]) for words in HALVES.values() for length in (1, 6, 14)]
        return [*noises, *tones, np.zeros(RATE + seed), np.full(1 + seed, 0.5)]

    ours = sounds(0)
    theirs = saved(tmp_path / "dev", [*sounds(1), ours[22]])
    assert shared(saved(tmp_path / "test", ours), [theirs]) == {22}


def test_a_set_is_decoded_once_however_often_it_is_compared(tmp_path):
    copies = saved(tmp_path, [speech(0, "test"), speech(1)])
    copies.skim()
    for file in tmp_path.glob("*.wav"):
        file.unlink()
    taken = Clips([])
    taken.take(copies, 1)
    assert [shared(part, [demo()]) for part in (copies, copies.only([1, 0]), taken)] == [{1}, {0}, {0}]
    assert not copies.faults


def test_a_long_wait_is_announced_once(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("evomerge.speech.overlap._MANY_CLIPS", 1)
    ours, theirs = (saved(tmp_path / str(n), [speech(n)]) for n in range(2))
    assert shared(ours, [theirs]) == shared(theirs, [ours]) == set()
    assert caplog.messages == ["Decoding 2 clips, to find any that are in two sets."]


def test_a_pickle_leaves_the_fingerprints_behind(tmp_path):
    copies = saved(tmp_path, [speech(1)])
    copies.skim()
    restored = pickle.loads(pickle.dumps(copies))
    assert not restored.fingerprints
    assert shared(restored, [demo()]) == {0}


def test_a_bad_clip_is_noted_and_the_others_are_compared(tmp_path):
    copies = saved(tmp_path, [speech(0), speech(1)])
    write(tmp_path / "0.wav", b"not audio")
    assert shared(copies, []) == set()
    assert not copies.faults
    assert shared(copies, [demo()]) == {1}
    assert list(copies.faults) == [0]


def test_stretches_of_one_recording_are_shared_but_neighbours_are_not(tmp_path):
    soundfile.write(tmp_path / "talk.wav", sung(["do", "ré", "mi"] * 150), RATE)  # Only its times can tell.

    def spans(*times):
        [whole] = listed(tmp_path, ["talk.wav"]).utterances
        return Clips([replace(whole, offset=start, duration=end and end - start) for start, end in times])

    ours = spans((10, 12), (29.9, 35), (35, 40.1), (40.01, 45.01), (0, None), (50, None), (31, 46), (32, None))
    assert shared(ours, [spans((0, 30), (2, 3), (40, 45))]) == {0, 3, 4, 6, 7}
    assert shared(ours, [spans((55, None))]) == {4, 5, 7}
