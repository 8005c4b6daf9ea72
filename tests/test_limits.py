"""Input past a limit of `docs/reference/limits.md` is refused, with the limit, before it takes time or memory."""

import gzip
import json
import struct

import pytest

from evomerge import InputError, Recipe, limits
from evomerge.config.documents import read_yaml
from evomerge.speech.audio import read_audio
from evomerge.speech.formats import read_data

LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(30))
MERGES = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{', '.join([f'*a{n}'] * 9)}]}}\n" for n in range(30))
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(40))


@pytest.mark.parametrize("command", [["search"], ["check"], ["merge", "out"]])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param("#" * 2**20 + "\n", "larger than 1 MiB", id="size"),
        pytest.param("a: " + "[" * 100_000, "nested more than 32 deep", id="depth"),
        pytest.param(CHAIN, "nested more than 32 deep", id="depth by aliases"),
        pytest.param(LAUGHS, "more than 100,000 values", id="aliases"),
        pytest.param(MERGES, "more than 100,000 values", id="merge keys"),
        pytest.param(f"a: &a {'x' * 9000}\nb: [{'*a, ' * 200}]", "more than 1 MiB", id="text by aliases"),
        pytest.param("a: &a [*a]", "stands inside what it names", id="loop"),
    ],
)
def test_a_study_or_recipe_that_is_too_large(command, text, message, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file.yaml").write_text(text)
    status, _, err = cli(command[0], "file.yaml", *command[1:])
    assert (status, message in err) == (2, True), err


def test_aliases_within_the_limits_work(tmp_path):
    (file := tmp_path / "file.yaml").write_text("a: &usual {x: [1, 2]}\nb: {<<: *usual, y: 3}\nc: *usual")
    assert read_yaml(file) == {"a": {"x": [1, 2]}, "b": {"x": [1, 2], "y": 3}, "c": {"x": [1, 2]}}


def test_a_file_without_an_end_is_not_read_for_ever():
    with pytest.raises(InputError, match="larger than 1 MiB"):
        Recipe.load("/dev/zero")


def test_slices_cannot_make_a_model_of_any_depth():
    slices = [{"sources": [{"model": "a", "layer_range": [0, 600]}]}] * 2
    with pytest.raises(InputError, match="the limit is 1,000"):
        Recipe.parse({"merge_method": "passthrough", "slices": slices})


@pytest.mark.parametrize("name", ["set.jsonl", "set.csv", "set.jsonl.gz"])
@pytest.mark.parametrize(
    ("sign", "count", "message"),
    [(b"\n", 2001, "2,000 lines"), (b"x", limits.MANIFEST_LINE_BYTES + 1, "than 64 MiB")],
)
def test_a_manifest_with_too_many_or_too_long_lines(name, sign, count, message, tmp_path, monkeypatch):
    monkeypatch.setattr("evomerge.speech.readers.manifest_text.MANIFEST_LINES", 2000)
    (file := tmp_path / name).write_bytes(gzip.compress(sign * count, 1) if name.endswith(".gz") else sign * count)
    with pytest.raises(InputError, match=message):
        read_data(file)
    file.unlink()


def test_a_transcript_that_is_too_long(tmp_path):
    (file := tmp_path / "set.jsonl").write_text(json.dumps({"audio_filepath": "a.wav", "text": "ab " * 400_000}))
    with pytest.raises(InputError, match="line 1: its transcript has more than 1,000,000 characters"):
        read_data(file)


def test_a_clip_of_seven_hours_is_refused_but_a_part_of_it_is_read(tmp_path):
    size = 7 * 3600 * 8000 * 2
    with (tmp_path / "long.wav").open("wb") as file:
        file.write(struct.pack("<4sI8sIHHIIHH", b"RIFF", size + 36, b"WAVEfmt ", 16, 1, 1, 8000, 16000, 2, 16))
        file.write(struct.pack("<4sI", b"data", size))
        file.truncate(44 + size)
    (tmp_path / "whole.csv").write_text("audio,text\nlong.wav,a")
    (tmp_path / "part.csv").write_text("audio,text,offset,duration\nlong.wav,a,25000,2")
    with pytest.raises(InputError, match=r"a clip of 7 hours.*limits are 6 hours"):
        read_audio(read_data(tmp_path / "whole.csv")[0], 8000)
    assert len(read_audio(read_data(tmp_path / "part.csv")[0], 8000)) == 16000
