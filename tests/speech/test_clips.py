"""Here a set is large if it has more than two clips."""

import shutil
from dataclasses import replace

import pytest
from speech import corpora
from speech.corpora import encoded, make_clips, write

from evomerge import InputError
from evomerge.evaluation.evaluator import Transcript
from evomerge.scoring.results import Results
from evomerge.speech.clips import Clips
from evomerge.speech.formats import read_data
from evomerge.speech.overlap import shared
from evomerge.store.cache import Cache
from evomerge.store.run_folder import RunFolder
from evomerge.study.loaded import LoadedStudy


@pytest.fixture(autouse=True)
def small_skim(monkeypatch):
    monkeypatch.setattr("evomerge.speech.clips.FIRST_CLIPS", 2)


def numbered(count, word="clip", seed=0):
    return make_clips([f"{word} {number}" for number in range(count)], seed=seed)


def skimmed(source):
    clips = Clips(read_data(source))
    clips.skim()
    return clips


def open_study(family, folder, domain):
    lines = [f"base_model: {family}/base", f"models: {{a: {family}/a, b: {family}/b}}", f"domains: {{fr: {domain}}}"]
    return LoadedStudy(write(folder / "study.yaml", lines), {})


def test_a_study_decodes_only_the_first_clips_and_still_finds_every_missing_file(family, tmp_path, caplog):
    corpora.nemo(dev := numbered(6), tmp_path / "dev")
    domain = "{dev: dev/dev.json}"
    loaded = open_study(family, tmp_path, domain)
    assert list(loaded.data["dev"]["fr"].clips.sounds) == [0, 1]
    assert "Only the first clips of fr dev have been decoded" in caplog.text
    write(tmp_path / "dev" / f"{dev[1].id}.wav", b"not audio")
    write(tmp_path / "dev" / f"{dev[4].id}.wav", b"")
    (tmp_path / "dev" / f"{dev[5].id}.wav").unlink()
    with pytest.raises(InputError, match=r"domains\.fr\.dev: .*line 2: .*not readable audio.* 2 more of the 6 clips"):
        open_study(family, tmp_path, domain)


def test_a_moved_set_keeps_its_transcripts_and_a_changed_clip_never_does(family, tmp_path):
    corpora.nemo(clips := numbered(6), tmp_path / "here")

    def opened(folder, run):
        loaded = open_study(family, tmp_path, f"{{data: {tmp_path / folder}/dev.json, test_share: 0.2}}")
        return loaded, loaded.baselines["base"], Results(loaded, RunFolder(tmp_path / run), Cache())

    first, base, results = opened("here", "run")
    results.add(base, "dev", None, [(key, Transcript("heard", (1,))) for key in results.dev.keys])
    shutil.copytree(tmp_path / "here", tmp_path / "there", copy_function=shutil.copyfile)
    shutil.rmtree(tmp_path / "here")
    moved, base, results = opened("there", "run")
    assert moved.inputs() == first.inputs()
    assert results.missing(base, results.dev) == []

    [last] = [clip for clip in clips if clip.text == moved.data["dev"]["fr"].utterances[3].text]
    last.samples[100] += 1
    write(tmp_path / "there" / f"{last.id}.wav", encoded(last.samples))
    _, base, results = opened("there", "run")
    with pytest.raises(InputError, match=rf"{last.id}\.wav has changed since this run scored it"):
        results.missing(base, results.dev)
    _, base, results = opened("there", "another run")
    results.recall(base, results.dev)
    assert results.missing(base, results.dev) == [("fr", 3)]


def test_a_clip_that_changes_while_in_use_is_refused(tmp_path):
    clips = skimmed(corpora.nemo(numbered(3), tmp_path))
    corpora.nemo(numbered(3, seed=1), tmp_path)
    with pytest.raises(InputError, match="has changed while it was in use"):
        clips.read(0, 16000)


@pytest.mark.parametrize("writer", [corpora.librispeech, corpora.parquet, corpora.espnet_archive])
def test_a_renamed_copy_is_found_beyond_the_first_clips(writer, tmp_path):
    dev, test = numbered(8), numbered(8, seed=1)  # They agree in names and texts, but by chance.
    for index in (4, 7):
        test[index] = replace(dev[index], text="other", id=f"{test[index].id}9")
    assert shared(skimmed(writer(test, tmp_path / "test")), [skimmed(corpora.nemo(dev, tmp_path / "dev"))]) == {4, 7}
