from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
import torch

import evomerge
from evomerge.evaluation.pieces import pieces_of, prepare, transcribe
from evomerge.speech.pauses import split_at_pauses
from tiny import Listener, save_clips

CLIPS = sorted((Path(evomerge.__file__).parent / "demo_data/pharmacy/audio").glob("dev-*"))


@pytest.mark.parametrize("rate", [8000, 16000])
def test_cuts_fall_between_sentences_and_lose_nothing(rate):
    """In the pauses lies noise that is louder than the speech, so that loudness alone would not find them."""
    parts, speaking, generator = [], [], np.random.default_rng(0)
    for file in CLIPS[:7]:
        speech = soxr.resample(*soundfile.read(file, dtype="float32"), rate)
        parts += [speech, generator.normal(0, speech.std(), rate).astype("float32")]
        speaking += [True] * len(speech) + [False] * rate
    audio, threads = np.concatenate(parts), torch.get_num_threads()
    pieces = split_at_pauses(audio, rate, 30)
    assert len(pieces) > 2
    assert all(10 * rate <= len(piece) <= 30 * rate for piece in pieces)
    assert np.array_equal(np.concatenate(pieces), audio)
    for cut in np.cumsum([len(piece) for piece in pieces[:-1]]):
        assert not speaking[cut] or audio[cut - rate // 20 : cut + rate // 20].std() < audio.std() / 5
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize(("samples", "count"), [(16000, 1), (16001, 2), (1, 1)])
def test_silence_is_cut_only_past_the_limit(samples, count):
    assert len(split_at_pauses(np.zeros(samples, "float32"), 16000, 1)) == count


def test_a_long_clip_is_the_sum_of_its_pieces_whatever_the_drafts(family, tmp_path):
    listener = Listener(family / "a", save_clips(tmp_path / "set.jsonl", ["a"]), "fr", 3)
    evaluator, [short] = listener.evaluator, listener.prepared
    long = prepare(evaluator, np.random.default_rng(0).normal(0, 0.1, 16000 * 40).astype("float32"), "fr")
    apart = evaluator.transcribe(pieces_of(long), [()] * len(pieces_of(long)))
    assert len(apart) > 1
    heard = transcribe(evaluator, [long, short])
    assert [one.text for one in heard] == [" ".join(one.text.strip() for one in apart), *listener.texts()]
    for drafts in (heard, heard[::-1]):
        assert transcribe(evaluator, [long, short], [one.tokens for one in drafts]) == heard
