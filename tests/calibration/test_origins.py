"""Stored statistics and corrections serve only the model and the audio that they were computed from."""

import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import evomerge
from evomerge import InputError, Recipe
from evomerge.building.from_files import FileMerge
from evomerge.calibration.statistics import Statistics
from evomerge.checkpoints.loader import ModelLoader
from evomerge.files import hash_file
from tiny import save_clips


def content(family, folder, model="a", audio="own", statistics=None, corrections=None, taught="own", **more):
    calibration = {"audio": audio and str(folder / f"{audio}.jsonl"), "language": "fr", "statistics": statistics}
    teachers = [
        {"model": str(family / name), "audio": str(folder / f"{taught}.jsonl"), "language": "fr"} for name in "ab"
    ]
    return {
        "merge_method": "regmean",
        "base_model": str(family / "base"),
        "models": [{"model": str(family / model), "calibration": calibration}, str(family / "b")],
        "refit": corrections and {"teachers": teachers, "corrections": corrections},
        **more,
    }


def fingerprint(recipe):
    with FileMerge(Recipe.parse(recipe).located([Path.cwd()]), ModelLoader(), "cpu").built() as (merged, _):
        return merged.fingerprint


@pytest.fixture(scope="module")
def stored(family, tmp_path_factory):
    folder = tmp_path_factory.mktemp("origins")
    for seed, name in enumerate(("own", "other")):
        save_clips(folder / f"{name}.jsonl", [""] * 2, seed)
    recipe = Recipe.parse(content(family, folder, corrections="absent")).located([folder])
    with FileMerge(recipe, ModelLoader(), "cpu").built() as (_, pinned):
        shutil.copy(pinned.blocks()[None].calibrations[0].statistics, folder / "recorded.safetensors")
        shutil.copy(pinned.refit.corrections, folder / "corrections.safetensors")
    save_file(load_file(folder / "recorded.safetensors"), folder / "unrecorded.safetensors")
    return folder


def test_the_record_of_the_origin_does_not_change_the_hash_that_pins_them(stored):
    recorded = Statistics(stored / "recorded.safetensors")
    assert recorded.origin
    assert recorded.digest == hash_file(stored / "unrecorded.safetensors") != hash_file(recorded.path)
    assert recorded.fits_pin(hash_file(recorded.path))
    assert not recorded.fits_pin("0" * 64)


@pytest.mark.parametrize("file", ["recorded", "unrecorded"])
def test_statistics_are_refused_for_another_model_or_other_audio(file, family, stored):
    path = str(stored / f"{file}.safetensors")
    expected = fingerprint(content(family, stored))
    assert fingerprint(content(family, stored, statistics=path)) == expected
    assert fingerprint(content(family, stored, statistics=path, audio=None)) == expected
    with pytest.raises(InputError, match="computed from another model"):
        fingerprint(content(family, stored, model="c", statistics=path))
    with pytest.raises(InputError, match="other audio"):
        fingerprint(content(family, stored, audio="other", statistics=path))


def test_audio_that_is_there_but_cannot_be_read_is_not_passed_over_in_silence(family, stored, tmp_path, caplog):
    save_clips(tmp_path / "own.jsonl", [""] * 2, seed=5)
    (tmp_path / "own-1.wav").write_bytes(b"RIFF")
    fingerprint(content(family, tmp_path, statistics=str(stored / "recorded.safetensors")))
    assert "without being compared" in caplog.text and "own-1.wav" in caplog.text


def test_corrections_are_refused_for_other_audio_and_serve_without_any(family, stored):
    path = str(stored / "corrections.safetensors")
    expected = fingerprint(content(family, stored, corrections=path))
    assert fingerprint(content(family, stored, corrections=path, taught="gone")) == expected
    with pytest.raises(InputError, match="other audio than the refit's teachers"):
        fingerprint(content(family, stored, corrections=path, taught="other"))


def test_a_pinned_model_that_has_changed_is_refused(family, tmp_path):
    a, b = (str(family / name) for name in "ab")
    recipe = {"merge_method": "linear", "parameters": {"weight": 1}, "models": [a, b]}
    pins = {"models": {a: ModelLoader()(b).fingerprint}}
    with pytest.raises(InputError, match="has other weights than the recipe's `pins`"):
        evomerge.merge({**recipe, "pins": pins}, tmp_path / "out")
    assert not (tmp_path / "out").exists()
