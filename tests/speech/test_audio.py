import unicodedata

import numpy as np
import pytest
import soundfile
from speech.corpora import save_json

from evomerge import InputError
from evomerge.speech.audio import read_audio
from evomerge.speech.formats import read_data


def tone(rate, seconds=1.0):
    time = np.arange(round(rate * seconds)) / rate
    return 0.5 * np.sin(2 * np.pi * (300 + 100 * time) * time)


def read_line(folder, **row):
    return read_audio(read_data(save_json(folder / "set.jsonl", [{"text": "a", **row}]))[0], 16000)


@pytest.mark.parametrize(
    ("name", "rate", "channels", "subtype", "error"),
    [
        ("a.wav", 8000, 1, None, 2e-3),
        ("a.WAV", 48000, 6, "PCM_24", 2e-3),
        ("é b.flac", 44100, 2, None, 2e-3),
        ("a.mp3", 32000, 1, None, 0.04),
        ("a.mp3", 48000, 2, None, 0.04),
        ("a.ogg", 22050, 2, "VORBIS", 0.06),
        ("a.opus", 48000, 2, "OPUS", 0.04),
    ],
)
def test_any_codec_rate_and_channel_count_gives_the_same_waveform(name, rate, channels, subtype, error, tmp_path):
    gains = np.linspace(0.5, 1.5, channels) if channels > 1 else np.ones(1)
    container = "OGG" if subtype == "OPUS" else None
    soundfile.write(tmp_path / name, np.outer(tone(rate, 2), gains), rate, subtype, format=container)
    expected = tone(16000, 2)
    assert np.abs(read_line(tmp_path, audio_filepath=name) - expected)[400:-400].max() < error
    segment = read_line(tmp_path, audio_filepath=name, offset=1.25, duration=0.5)
    assert np.abs(segment - expected[20000:28000])[200:-200].max() < error


def test_offset_and_duration_cut_a_segment_but_a_duration_alone_does_not(tmp_path):
    ramp = np.linspace(0, 0.9, 32000, dtype=np.float32)
    soundfile.write(tmp_path / "a.wav", ramp, 16000, subtype="FLOAT")
    assert np.array_equal(read_line(tmp_path, audio_filepath="a.wav", offset=0.5, duration=1), ramp[8000:24000])
    assert np.array_equal(read_line(tmp_path, audio_filepath="a.wav", offset=0, duration=1), ramp[:16000])
    assert np.array_equal(read_line(tmp_path, audio_filepath="a.wav", offset=1, duration=1.1), ramp[16000:])
    assert np.array_equal(read_line(tmp_path, audio_filepath="a.wav", duration=1.9, start=7), ramp)


def test_a_name_is_found_however_its_accents_and_slashes_are_written(tmp_path):
    (tmp_path / "sub").mkdir()
    soundfile.write(tmp_path / "sub" / unicodedata.normalize("NFD", "été.wav"), tone(16000), 16000)
    assert len(read_line(tmp_path, audio_filepath="sub\\été.wav")) == 16000


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"audio_filepath": "gone.wav"}, "no audio file"),
        ({"audio_filepath": "text.wav"}, "not readable audio"),
        ({"audio_filepath": "."}, "not a plain file"),
        ({"audio_filepath": "nan.wav"}, "no usable samples"),
        ({"audio_filepath": "a.wav", "offset": 40}, "no audio from second 40"),
        ({"audio_filepath": "a.wav", "offset": 0, "duration": 900}, "ends at second 1, and the clip at 900"),
        ({"audio_filepath": "a.wav", "offset": -1}, "`offset` is '-1'"),
        ({"audio_filepath": "a.wav", "text": None}, "`text` has no value"),
        ({"audio_filepath": "a.wav", "text": ["a"]}, "`text` is wrong"),
        ({"clip": "a.wav"}, "`audio` is missing. It has: text, clip"),
    ],
)
def test_a_bad_line_is_named(row, cause, tmp_path):
    (tmp_path / "text.wav").write_text("not audio")
    soundfile.write(tmp_path / "a.wav", tone(8000), 8000)
    soundfile.write(tmp_path / "nan.wav", np.full(800, np.nan), 8000, "FLOAT")
    with pytest.raises(InputError, match=rf"set\.jsonl, line 1: .*{cause}"):
        read_line(tmp_path, **row)
