import json

import numpy as np
import pytest
import soundfile

from evomerge import InputError
from evomerge.speech.audio import read_audio
from evomerge.speech.nemo import read_manifest
from tiny import save_clips


def tone(rate, seconds=1.0):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(round(rate * seconds)) / rate)


def read_line(folder, **row):
    (folder / "set.jsonl").write_text(json.dumps({"text": "a", **row}))
    return read_audio(read_manifest(folder / "set.jsonl")[0], 16000)


@pytest.mark.parametrize(
    ("name", "rate", "channels"), [("a.wav", 8000, 1), ("é b.flac", 44100, 2), ("a.wav", 48000, 6)]
)
def test_any_rate_and_channel_count_gives_the_same_waveform(name, rate, channels, tmp_path):
    gains = np.linspace(0.5, 1.5, channels) if channels > 1 else np.ones(1)
    soundfile.write(tmp_path / name, np.outer(tone(rate), gains), rate)
    assert np.abs(read_line(tmp_path, audio_filepath=name) - tone(16000))[200:-200].max() < 2e-3


def test_offset_and_duration_cut_a_segment_but_a_duration_alone_does_not(tmp_path):
    ramp = np.linspace(0, 0.9, 32000, dtype=np.float32)
    soundfile.write(tmp_path / "a.wav", ramp, 16000, subtype="FLOAT")
    assert np.array_equal(read_line(tmp_path, audio_filepath="a.wav", offset=0.5, duration=1), ramp[8000:24000])
    assert np.array_equal(read_line(tmp_path, audio_filepath="a.wav", offset=0, duration=1), ramp[:16000])
    assert np.array_equal(read_line(tmp_path, audio_filepath="a.wav", duration=1.9), ramp)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"audio_filepath": "gone.wav"}, "no audio file"),
        ({"audio_filepath": "text.wav"}, "not readable audio"),
    ],
)
def test_a_bad_line_is_named(row, cause, tmp_path):
    (tmp_path / "text.wav").write_text("not audio")
    with pytest.raises(InputError, match=rf"set\.jsonl, line 1: .*{cause}"):
        read_line(tmp_path, **row)


def test_a_manifest_saved_by_hand_reads_like_a_clean_one(tmp_path):
    path = save_clips(tmp_path / "set.jsonl", ["été", "two\u2028lines"], lang="fr")
    clean = [(u.id, u.text, u.audio, u.language) for u in read_manifest(path)]
    rows = [{key.upper(): value for key, value in json.loads(line).items()} for line in path.read_text().splitlines()]
    text = "\n \n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    path.write_text(f"\n{text}\n\n", encoding="utf-8-sig", newline="\r\n")
    assert [(u.id, u.text, u.audio, u.language) for u in read_manifest(path)] == clean


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"\n\n", "no utterances"), (b"\n[1]", "line 2: not a JSON object"), ("é".encode("utf-16"), "Save it as UTF-8")],
)
def test_a_file_that_is_no_manifest_is_refused(content, cause, tmp_path):
    (tmp_path / "set.jsonl").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_manifest(tmp_path / "set.jsonl")
