import json

import pytest
import soundfile

from evomerge import InputError
from evomerge.study.loaded import LoadedStudy
from tiny import save_clips


@pytest.fixture
def opened(family, tmp_path):
    for seed, name in enumerate(("dev", "test", "train", "guard")):
        save_clips(tmp_path / f"{name}.jsonl", [""] * 8 if name == "train" else list("abcdefgh"), seed)

    def open_study(domain="", model=f"{family}/a", more="", **options):
        (tmp_path / "study.yaml").write_text(f"""\
base_model: {family}/base
models: {{whisper-fr: {model}, b: {{path: {family}/b, calibration: train.jsonl}}}}
domains:
  fr: {{dev: dev.jsonl, test: test.jsonl, language: fr{domain}}}
  en: {{dev: guard.jsonl, language: en, weight: 0, max_regression: 0.01}}
{more}""")
        return LoadedStudy(tmp_path / "study.yaml", {}, **options)

    return open_study


def files(clips):
    return {one.audio.name for one in clips.utterances}


def heard(loaded):
    return set().union(*map(files, loaded.calibration.fitted_audio.clips))


def append(manifest, rows):
    manifest.write_text(manifest.read_text() + "".join(json.dumps(row) + "\n" for row in rows))


def test_half_of_dev_calibrates_and_the_other_half_is_scored_also_for_a_guard(opened, family):
    for loaded in (opened(), opened(model=f"{{path: {family}/a, calibration: dev.jsonl}}")):
        assert list(loaded.calibration.teachers) == ["whisper-fr", "b", "base"]
        for name, whole in loaded.listed["dev"].items():
            scored = files(loaded.data["dev"][name])
            assert len(scored) == 4
            assert scored == files(whole) - heard(loaded)
        assert "4 of 8 in fr, 4 of 8 in en" in loaded.notes[-1]


def test_train_audio_spares_dev_and_so_does_a_space_without_regmean(opened):
    assert len(opened(", train: train.jsonl").data["dev"]["fr"]) == 8
    plain = "space: {methods: [linear, ties]}"
    assert len(opened(more=plain).data["dev"]["fr"]) == 8
    assert len(opened(more=plain, compares=True).data["dev"]["fr"]) == 4


def test_test_clips_that_are_in_dev_or_in_calibration_are_left_out(opened, tmp_path):
    soundfile.write(tmp_path / "copy.flac", soundfile.read(tmp_path / "guard-3.wav", dtype="int16")[0], 16000)
    append(tmp_path / "test.jsonl", [{"audio_filepath": name, "text": "a"} for name in ("copy.flac", "train-0.wav")])
    loaded = opened()
    assert files(loaded.data["test"]["fr"]) == {f"test-{index}" for index in range(8)}
    assert loaded.notes[-1].endswith("left out of test: 2 of 10 in fr.")


def test_calibration_on_a_copy_of_all_of_dev_or_on_test_is_refused(opened, tmp_path):
    (tmp_path / "copy.jsonl").write_text((tmp_path / "dev.jsonl").read_text())
    with pytest.raises(InputError, match=r"domains\.fr\.dev: calibration uses all"):
        opened(", train: copy.jsonl")
    with pytest.raises(InputError, match="8 of its clips are in a test set"):
        opened(", train: test.jsonl")


def test_a_resume_would_notice_audio_that_only_the_refit_uses(opened, family, tmp_path):
    model = f"{{path: {family}/a, calibration: {{audio: own.jsonl, clips: 1}}}}"
    save_clips(tmp_path / "own.jsonl", [""] * 4, seed=7)
    before = opened(model=model).inputs()
    soundfile.write(tmp_path / "own-3.wav", soundfile.read(tmp_path / "own-3.wav")[0][::-1], 16000)
    after = opened(model=model).inputs()
    assert [key for key in after if after[key] != before[key]] == ["audio of the refit"]


def test_a_kept_parent_without_audio_is_not_refitted_away(opened, family):
    loaded = opened(model=f"{{path: {family}/a, domains: []}}")
    assert loaded.inputs()["parents that keep their share"] == ["whisper-fr", "b"]
    assert not loaded.calibration.teachers
