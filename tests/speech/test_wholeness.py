"""What phones and recorders write is read whole, and what is not whole is refused. All the sound is synthetic."""

import io
import select
import socket
import subprocess
import sys
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st
from speech.corpora import save_json

from evomerge import InputError
from evomerge.speech.audio import read_audio
from evomerge.speech.formats import read_data

RATE = 16000
SECONDS = 4
INDEX_FIRST = {"movflags": "faststart"}

BY_FFMPEG = {
    "aac.m4a": ("ipod", "aac", {}),
    "index-first.m4a": ("ipod", "aac", INDEX_FIRST),
    "alac.m4a": ("ipod", "alac", INDEX_FIRST),
    "fragments.mp4": ("mp4", "aac", {"movflags": "frag_keyframe+empty_moov", "frag_duration": "500000"}),
    "phone.3gp": ("3gp", "aac", INDEX_FIRST),
    "bare.aac": ("adts", "aac", {}),
    "saved.webm": ("webm", "libopus", {}),
    "live.webm": ("webm", "libopus", {"live": "1"}),
    "dictaphone.wma": ("asf", "wmav2", {}),
    "tagged.mp3": ("mp3", "libmp3lame", {}),
    "no-length.mp3": ("mp3", "libmp3lame", {"write_xing": "0"}),
    "no-length.flac": ("flac", "flac", {}),
}
BY_LIBSNDFILE = {
    "a.wav": ("WAV", None),
    "adpcm.wav": ("WAV", "IMA_ADPCM"),
    "a.rf64": ("RF64", None),
    "a.w64": ("W64", None),
    "a.aiff": ("AIFF", None),
    "a.au": ("AU", None),
    "a.caf": ("CAF", None),
    "a.sph": ("NIST", None),
    "a.flac": ("FLAC", None),
    "a.ogg": ("OGG", "VORBIS"),
    "a.opus": ("OGG", "OPUS"),
    "a.mp3": ("MP3", None),
}
NAMES = [*BY_FFMPEG, *BY_LIBSNDFILE]
WITHOUT_LENGTH = ("bare.aac", "live.webm", "no-length.mp3", "no-length.flac", "fragments.mp4")


def sweep(rate=RATE):
    """Its pitch tells the time: 300 Hz, and 200 more with each second."""
    time = np.arange(rate * SECONDS) / rate
    return np.float32(0.4 * np.sin(2 * np.pi * (300 + 100 * time) * time))


def second_of(samples):
    pitch = np.abs(np.fft.rfft(samples * np.hanning(len(samples)), RATE)).argmax()
    return (pitch - 300) / 200


def encoded(container, codec, options, sound, rate=RATE, tracks=1, **settings):
    with TemporaryDirectory() as folder:
        file = Path(folder, "sound")
        with av.open(str(file), "w", format=container, options=options) as output:
            for stream in [output.add_stream(codec, rate, settings, layout="mono") for _ in range(tracks)]:
                stream.bit_rate = 32000
            for stream in output.streams:
                frame = av.AudioFrame.from_ndarray(sound[None], format="flt", layout="mono")
                frame.sample_rate = rate
                frame.pts = 0
                output.mux([*stream.encode(frame), *stream.encode(None)])
        return file.read_bytes()


@cache
def whole(name):
    if name in BY_LIBSNDFILE:
        container, subtype = BY_LIBSNDFILE[name]
        file = io.BytesIO()
        soundfile.write(file, sweep(), RATE, subtype, format=container)
        return file.getvalue()
    rate = 48000 if name.endswith("webm") else RATE
    content = encoded(*BY_FFMPEG[name], sweep(rate), rate)
    # An encoder that writes to a pipe cannot go back to count the samples.
    return content[:22] + bytes(4) + content[26:] if name == "no-length.flac" else content


def decoded(folder, name, content, **row):
    (folder / name).write_bytes(content)
    manifest = save_json(folder / "set.jsonl", [{"audio_filepath": name, "text": "a", **row}])
    return read_audio(read_data(manifest)[0], RATE)


def with_sizes(riff, data):
    content = whole("a.wav")
    return content[:4] + riff.to_bytes(4, "little") + content[8:40] + data.to_bytes(4, "little") + content[44:]


@pytest.mark.parametrize("name", NAMES)
def test_a_file_is_read_whole_and_a_segment_from_its_place(name, tmp_path):
    samples = decoded(tmp_path, name, whole(name), duration=SECONDS)
    assert len(samples) / RATE == pytest.approx(SECONDS, abs=0.11)
    assert np.std(samples) == pytest.approx(np.std(sweep()), rel=0.1)
    assert second_of(samples[-RATE:]) == pytest.approx(SECONDS - 0.5, abs=0.06)
    segment = decoded(tmp_path, name, whole(name), offset=3, duration=0.5)
    assert len(segment) == RATE // 2
    assert second_of(segment) == pytest.approx(second_of(samples[3 * RATE :][: RATE // 2]), abs=0.011)


@pytest.mark.parametrize("name", NAMES)
def test_a_segment_past_the_end_is_refused(name, tmp_path):
    with pytest.raises(InputError, match=r"ends at second [34].*, and the clip at 6"):
        decoded(tmp_path, name, whole(name), offset=3, duration=3)
    with pytest.raises(InputError, match="line 1"):
        decoded(tmp_path, name, whole(name), offset=30, duration=1)


@pytest.mark.parametrize("name", BY_LIBSNDFILE)
def test_what_libsndfile_reads_whole_has_its_very_samples(name, tmp_path):
    samples = decoded(tmp_path, name, whole(name))
    with soundfile.SoundFile(tmp_path / name) as file:
        assert np.array_equal(samples, file.read(file.frames, dtype="float32"))


def test_amr_is_read_whole_or_refused(tmp_path):
    frame = b"\x3c" + bytes(range(31))  # 20 ms at 12.2 kbit/s.
    assert len(decoded(tmp_path, "call.amr", b"#!AMR\n" + 100 * frame)) == 2 * RATE
    with pytest.raises(InputError, match="not readable audio"):
        decoded(tmp_path, "call.amr", b"#!AMR\n" + 100 * frame + frame[:9])


@pytest.mark.parametrize("name", ["memo.mp3", "memo.wav", "memo"])
def test_a_file_is_known_by_its_content(name, tmp_path):
    assert np.array_equal(decoded(tmp_path, name, whole("aac.m4a")), decoded(tmp_path, "a.m4a", whole("aac.m4a")))


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.sampled_from(NAMES), st.integers(1, 99))
def test_a_file_that_is_cut_anywhere_is_refused_unless_its_sound_is_all_there(name, percent):
    content = whole(name)
    stated = {"duration": SECONDS + 0.001} if name in WITHOUT_LENGTH else {}
    with TemporaryDirectory() as folder:
        try:
            samples = decoded(Path(folder), name, content[: len(content) * percent // 100], **stated)
        except InputError:
            return
    assert len(samples) / RATE > SECONDS - 0.3


@pytest.mark.parametrize("name", ["index-first.m4a", "saved.webm", "live.webm", "a.flac", "a.ogg", "a.opus", "a.mp3"])
def test_a_file_that_is_damaged_in_the_middle_is_refused(name, tmp_path):
    content = bytearray(whole(name))
    eighth = len(content) // 8
    content[5 * eighth : 6 * eighth] = bytes(eighth)
    with pytest.raises(InputError, match="line 1"):
        decoded(tmp_path, name, content)


def test_the_sound_part_of_a_cut_recording_still_gives_its_clips(tmp_path):
    cut = whole("a.wav")[: 44 + 4 * RATE]
    assert len(decoded(tmp_path, "a.wav", cut, offset=0.5, duration=1)) == RATE
    with pytest.raises(InputError, match="is cut short"):
        decoded(tmp_path, "a.wav", cut, offset=1, duration=1.2)


def test_a_cut_is_found_behind_many_tags(tmp_path):
    content = whole("a.wav")
    tagged = content[:36] + 300 * b"note\4\0\0\0text" + content[36:]
    assert len(decoded(tmp_path, "a.wav", tagged)) == SECONDS * RATE
    with pytest.raises(InputError, match="is cut short"):
        decoded(tmp_path, "a.wav", tagged[: len(tagged) // 2])


@pytest.mark.parametrize("name", ["a.mp3", "tagged.mp3", "no-length.mp3", "bare.aac"])
def test_bare_frames_that_were_joined_are_read_whole(name, tmp_path, capfd):
    samples = decoded(tmp_path, name, 2 * whole(name))
    assert capfd.readouterr().err == ""
    assert len(samples) / RATE == pytest.approx(2 * SECONDS, abs=0.25)
    assert second_of(samples[-RATE:]) == pytest.approx(SECONDS - 0.5, abs=0.06)


@pytest.mark.parametrize("name", ["a.wav", "a.aiff", "a.flac", "a.opus", "aac.m4a", "saved.webm", "dictaphone.wma"])
def test_other_files_that_were_joined_are_refused(name, tmp_path):
    with pytest.raises(InputError, match=r"several files joined|breaks off at second 4"):
        decoded(tmp_path, name, 2 * whole(name))


def test_an_mp3_whose_first_frame_misleads_about_its_length_is_read_whole(tmp_path):
    noise = np.float32(np.random.default_rng(0).normal(0, 0.2, RATE // 2))
    options = {"write_xing": "0", "id3v2_version": "0"}
    content = encoded("mp3", "libmp3lame", options, noise, b="128k") + encoded("mp3", "libmp3lame", options, sweep())
    assert soundfile.info(io.BytesIO(content)).duration < 2
    assert len(decoded(tmp_path, "a.mp3", content)) / RATE == pytest.approx(SECONDS + 0.5, abs=0.25)


@pytest.mark.parametrize(
    ("riff", "data"), [(0, 0), (36, 0), (2**32 - 1, 2**32 - 1), (0x7FFFF024, 0x7FFFF000), (10**6, 8 * RATE)]
)
def test_a_wav_file_whose_sizes_were_never_filled_in_is_read_whole(riff, data, tmp_path):
    assert np.array_equal(
        decoded(tmp_path, "a.wav", with_sizes(riff, data)), decoded(tmp_path, "b.wav", whole("a.wav"))
    )


@pytest.mark.parametrize("riff", [36 + 4 * RATE, 36 + 8 * RATE])
def test_a_wav_file_that_goes_on_after_its_stated_end_is_refused(riff, tmp_path):
    with pytest.raises(InputError, match="holds more than its header states"):
        decoded(tmp_path, "a.wav", with_sizes(riff, 4 * RATE))


@pytest.mark.parametrize(
    ("name", "trailer"),
    [
        ("a.wav", b"iXML\xe8\3\0\0" + 1000 * b"x"),
        ("a.wav", b"ID3\3\0\0\0\0\x10\0" + 2048 * b"x"),
        ("a.wav", bytes(4096)),
        ("a.mp3", b"TAG" + 125 * b"x"),
        ("a.opus", b"TAG" + 125 * b"x"),
    ],
    ids=["chunk", "id3", "padding", "mp3", "opus"],
)
def test_tags_and_padding_after_the_sound_do_no_harm(name, trailer, tmp_path):
    assert np.array_equal(decoded(tmp_path, name, whole(name) + trailer), decoded(tmp_path, name, whole(name)))


def test_a_file_that_is_shorter_than_its_list_says_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"lasts 4 seconds and its `duration` is 6\.5"):
        decoded(tmp_path, "a.wav", whole("a.wav"), duration=6.5)
    for rounded_or_in_another_unit in (3, 4.1, 5, 4000, 64000, "0:04"):
        assert len(decoded(tmp_path, "a.wav", whole("a.wav"), duration=rounded_or_in_another_unit)) == SECONDS * RATE


def test_of_two_sound_tracks_neither_is_dropped(tmp_path):
    with pytest.raises(InputError, match="it has 2 sound tracks"):
        decoded(tmp_path, "call.mkv", encoded("matroska", "flac", {}, sweep(), tracks=2))


@pytest.mark.parametrize("name", ["list.m4a", "list.m3u8", "list.ffconcat"])
def test_a_playlist_leads_to_no_other_file_or_address(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.aac").write_bytes(whole("bare.aac"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        for target in ("other.aac", f"http://127.0.0.1:{server.getsockname()[1]}/other.aac"):
            hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\n{target}\n#EXT-X-ENDLIST\n"
            for playlist in (hls, f"ffconcat version 1.0\nfile {target}\n"):
                with pytest.raises(InputError, match="not readable audio"):
                    decoded(tmp_path, name, playlist.encode())
        assert not select.select([server], [], [], 0)[0]


def test_ffmpeg_is_loaded_only_for_a_file_that_needs_it(tmp_path):
    (tmp_path / "a.wav").write_bytes(whole("a.wav"))
    script = (
        "import sys, pathlib; from evomerge.speech.decoding import Span, decode; "
        "decode(pathlib.Path('a.wav'), Span('a.wav')); sys.exit('av' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
