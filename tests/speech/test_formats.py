import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
from speech import corpora
from speech.corpora import WRITERS, encoded, make_clips, save_json, save_kaldi, write

import evomerge
from evomerge import InputError
from evomerge.speech.audio import read_audio
from evomerge.speech.formats import read_data
from evomerge.speech.source import DataSource
from tiny import stock_transcripts


def decoded(source, **options):
    return [np.round(read_audio(one, 16000) * 2**15).tolist() for one in read_data(DataSource.of(source), **options)]


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_utterances(name, tmp_path):
    clips = make_clips()
    source = DataSource.of(WRITERS[name](clips, tmp_path / "données [1]"))
    utterances = read_data(source)
    assert [one.text for one in utterances] == [clip.text for clip in clips]
    assert [one.speaker for one in utterances] == [None if "fleurs" in name else clip.speaker for clip in clips]
    assert len({one.id for one in utterances}) == len(clips)
    assert decoded(source) == decoded(source, labelled=False) == [clip.samples.tolist() for clip in clips]
    assert {one.text for one in read_data(source, labelled=False)} == {""}


def test_the_same_clips_in_every_format_give_the_same_error_counts(family, tmp_path):
    clips = make_clips()
    for index, clip in enumerate(clips):
        clip.samples //= 12**index  # Little but loudness makes a random model say other things.
    manifest = corpora.nemo(clips, tmp_path / "stock")
    for index, transcript in enumerate(stock_transcripts(family / "a", manifest, "fr", 5)):
        clips[index].text = f"{' '.join(transcript.split())} {'extra ' * index}".strip()
    written = [writer(clips, tmp_path / name) for name, writer in WRITERS.items()]
    sources = [json.dumps(one) if isinstance(one, dict) else one for one in written]
    for clip, samples in zip(clips, [clip.samples for clip in reversed(clips)], strict=True):
        clip.samples = samples
    sources.append(corpora.nemo(clips, tmp_path / "mixed up"))

    *scores, mixed_up = evomerge.evaluate(family / "a", sources, language="fr", max_new_tokens=5).domains.values()
    assert scores == [scores[0]] * len(WRITERS)
    assert scores[0].errors == 0 + 1 + 2 + 3 < mixed_up.errors


@pytest.mark.parametrize("name", ["kaldi", "nemo", "common_voice", "fleurs", "librispeech", "audiofolder", "plain_csv"])
def test_opening_a_set_needs_none_of_its_audio(name, tmp_path):
    source = WRITERS[name](make_clips(), tmp_path)
    for file in [*tmp_path.rglob("*.wav"), *tmp_path.rglob("*.flac")]:
        file.unlink()
    utterances = read_data(source)
    with pytest.raises(InputError, match=r"line \d: there is no audio file"):
        read_audio(utterances[3], 16000)


def test_commands_run_only_when_allowed_and_once_for_all_segments(tmp_path):
    folder = corpora.kaldi_segments(make_clips(), tmp_path)
    write(folder / "wav.scp", [f"talk echo ran >> {tmp_path}/log; cat {tmp_path}/talk.flac |"])
    cuts = corpora.lhotse_cuts(make_clips(), tmp_path)
    cuts[0]["recording"]["sources"][0] |= {"type": "command", "source": f"echo ran >> {tmp_path}/log; cat talk.flac"}
    for runs, path in enumerate([folder, save_json(tmp_path / "cuts.jsonl", cuts)]):
        (tmp_path / "log").write_text("")
        with pytest.raises(InputError, match=r"line 1: its audio comes from the shell command .*allow_commands"):
            decoded(path)
        assert (tmp_path / "log").read_text() == "", runs
        assert len(decoded({"path": path, "allow_commands": True, "audio_folder": tmp_path})) == 4
        assert (tmp_path / "log").read_text() == "ran\n"
    write(folder / "wav.scp", ["talk echo no such codec >&2; exit 3 |"])
    with pytest.raises(InputError, match=r"segments, line 1: .*status 3: no such codec"):
        decoded({"path": folder, "allow_commands": True})


class Marker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [(None, "a pickle"), (b"\0BFM \4", "not an audio file"), (b"AUDIO\1\x63abc", "cut short"), (b"", "ends before")],
)
def test_an_archive_entry_that_is_no_audio_is_refused_unopened(entry, cause, tmp_path):
    [clip] = make_clips(["a"])
    write(tmp_path / "a.ark", b"a " + (b"PKL" + pickle.dumps(Marker(tmp_path / "ran")) if entry is None else entry))
    with pytest.raises(InputError, match=rf"wav\.scp, line 1: .*{cause}"):
        decoded(save_kaldi([clip], tmp_path, {clip.id: "a.ark:2"}))
    assert not (tmp_path / "ran").exists()


def test_kaldi_channels_are_averaged_and_its_placeholders_understood(tmp_path):
    [clip] = make_clips([""])
    even = clip.samples // 2 * 2
    write(tmp_path / "l.wav", encoded(even))
    write(tmp_path / "r.wav", encoded(0 * even))
    clip.speaker = clip.id
    save_kaldi([clip], tmp_path, {clip.id: "l.wav r.wav"})
    silent = DataSource(path=str(tmp_path / "wav.scp"), blank_text="silence")
    assert decoded(silent) == [(even // 2).tolist()]
    assert [(one.text, one.speaker) for one in read_data(silent)] == [("", None)]


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("text", "10-1-0001 NA\n", "", "segments, line 2: '10-1-0001' is not in `text`"),
        ("text", "10-1-0001", "Dev set\n10-1-0001", "text, line 2: 'Dev' is not in `segments`"),
        ("text", "10-1-0001", "10-1-0000", "text, line 2: '10-1-0000' is there twice"),
        ("segments", "0001 talk", "0001 walk", "line 2: wav.scp has no recording 'walk'"),
        ("segments", "talk 0.1 ", "talk 9 ", "line 1: it ends at second 0.35, and starts at 9"),
        ("segments", " -1", "", "line 4: expected an id, a recording, a start and an end"),
    ],
)
def test_a_kaldi_folder_whose_files_disagree_is_refused(name, old, new, cause, tmp_path):
    file = corpora.kaldi_segments(make_clips(), tmp_path) / name
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(InputError, match=cause):
        read_data(file.parent)


def test_lhotse_takes_a_supervision_once_and_from_its_own_channel(tmp_path):
    clips = make_clips()[:2]
    [cut] = corpora.lhotse_cuts(clips, tmp_path)
    mono = np.array(decoded({"path": tmp_path / "talk.flac"}, labelled=False)[0], np.int16)
    write(tmp_path / "talk.flac", encoded(np.stack([-mono, mono], axis=1), "FLAC"))
    cut["recording"]["sources"][0]["channels"] = [0, 1]
    cut["supervisions"][1] |= {"channel": 1, "language": "fr-CA"}
    padded = {"type": "MixedCut", "tracks": [{"type": "MonoCut", "cut": cut}, {"type": "PaddingCut", "cut": {}}]}
    path = save_json(tmp_path / "cuts.jsonl", [padded, cut])
    assert decoded(path) == [(-clips[0].samples).tolist(), clips[1].samples.tolist()]
    assert [one.language for one in read_data(path)] == [None, "fr"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda cut: cut["recording"].update(transforms=[{"name": "Speed"}]), "the transform Speed"),
        (lambda cut: cut["recording"]["sources"][0].update(type="url"), "of the type 'url'"),
        (lambda cut: cut.update(tracks=[{"cut": {}}, {"cut": {}}]), "a mix of several"),
        (lambda cut: cut.update(supervisions=[]), "no supervision"),
        (lambda cut: [supervision.pop("text") for supervision in cut["supervisions"]], "`text` has no value"),
        (lambda cut: cut["supervisions"][0].update(channel=2), r"no source for the channels \[2\]"),
        (lambda cut: cut.pop("recording"), "`recording` is missing"),
    ],
)
def test_cuts_that_would_be_misheard_are_refused(change, cause, tmp_path):
    [cut] = corpora.lhotse_cuts(make_clips()[:2], tmp_path)
    change(cut)
    with pytest.raises(InputError, match=f"line 1: .*{cause}"):
        read_data(save_json(tmp_path / "cuts.jsonl", [cut]))


def test_a_folder_of_several_sets_is_refused_with_their_names(tmp_path):
    clips = make_clips()
    corpora.common_voice(clips, tmp_path / "cv")
    for subset in ("dev-clean", "test-clean"):
        corpora.librispeech(clips, tmp_path / "LibriSpeech" / subset)
    hub = corpora.parquet(clips, tmp_path / "hub")
    shutil.copy(hub / "dev-00001-of-00002.parquet", hub / "test-00000-of-00001.parquet")
    for name, cause in {
        "cv": "Name one in it: dev.tsv",
        "LibriSpeech": "Name one in it: dev-clean, test-clean",
        "hub": "several sets, such as dev-00000-of-00002.parquet and test-",
        "cv/clips": "audio, not a manifest",
    }.items():
        with pytest.raises(InputError, match=cause):
            read_data(tmp_path / name)
    assert len(read_data(hub / "dev-*.parquet")) == len(read_data(tmp_path / "cv/clips", labelled=False)) == 4


@pytest.mark.parametrize(
    ("name", "file", "cause"),
    [
        ("fleurs_packed", "audio/dev.tar.gz", "has no files named .* before reading it fails"),
        ("nemo_tarred", "audio_0.tar", "has no files named"),
        ("parquet", "dev-00000-of-00002.parquet", "not a readable Parquet file"),
        ("lhotse", "cuts.jsonl.gz", "not gzipped"),
    ],
)
def test_a_download_that_was_cut_short_is_named(name, file, cause, tmp_path):
    source = WRITERS[name](make_clips(), tmp_path)
    write(tmp_path / file, (content := (tmp_path / file).read_bytes())[: len(content) // 3])
    with pytest.raises(InputError, match=f"{file}.*{cause}"):
        decoded(source)


def test_a_parquet_row_group_too_large_for_memory_is_read_in_any_order(tmp_path, monkeypatch):
    monkeypatch.setattr("evomerge.speech.readers.parquet._LARGE_GROUP_BYTES", 0)
    clips = make_clips(["a"] * 40)
    rows = [{"voice": encoded(clip.samples), "text": clip.text} for clip in clips]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "one.parquet")
    utterances = read_data(tmp_path / "one.parquet")
    for index in (20, 3, 39):
        assert np.array_equal(read_audio(utterances[index], 16000) * 2**15, clips[index].samples)
    assert decoded(corpora.parquet(clips[:4], tmp_path / "hub")) == [clip.samples.tolist() for clip in clips[:4]]


def test_nemo_finds_its_text_in_any_of_three_places(tmp_path):
    write(tmp_path / "b.txt", ["from a file"])
    rows = [{"text": "plain", "normalized_text": "no"}, {"text_filepath": "b.txt"}, {"normalized_text": "normal"}]
    path = save_json(tmp_path / "set.json", [{"audio_filename": f"{n}.wav", **row} for n, row in enumerate(rows)])
    assert [one.text for one in read_data(path)] == ["plain", "from a file", "normal"]
    twice = save_json(tmp_path / "twice.json", [{"audio_filename": "a.wav", "text": "again"}] * 2)
    assert [one.id for one in read_data(twice)] == ["a.wav", "a.wav#2"]


def test_a_source_is_checked_like_any_section(tmp_path):
    path = corpora.kaldi(make_clips(), tmp_path)
    for written, cause in [
        ({"path": path, "limt": 2}, "Did you mean 'limit'"),
        ({"path": path, "format": "sphinx"}, "'kaldi', 'nemo'"),
        ({"path": path, "columns": {"text": "a"}}, "the format kaldi has no columns"),
        ({"path": path, "test_share": 0.5}, "go together"),
        (path / "utt2spk", "State `format`"),
        (path / "gone", "No such file"),
        ("{path: [", "is not a mapping"),
    ]:
        with pytest.raises(InputError, match=cause):
            read_data(DataSource.of(written))
    assert len(read_data(f"{{path: {json.dumps(str(path))}, format: ESPnet, limit: 3}}")) == 3
