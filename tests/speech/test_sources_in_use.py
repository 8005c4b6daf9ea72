"""Data sources in studies, recipes and commands."""

import json

import pytest
from speech import corpora
from speech.corpora import make_clips, write

import evomerge
from evomerge import InputError
from evomerge.study.loaded import LoadedStudy
from tiny import record, weights


def save_study(family, folder, domain, a=""):
    models = f"models: {{fr: {{path: {family}/a{a}}}, b: {family}/b}}"
    options = ["evaluator: {max_new_tokens: 3}", "search: {refit: false}"]
    return write(folder / "study.yaml", [f"base_model: {family}/base", models, f"domains: {{fr: {domain}}}", *options])


def regmean(family, calibration):
    models = [{"model": str(family / name), "calibration": calibration} for name in "ab"]
    return {"merge_method": "regmean", "base_model": str(family / "base"), "models": models}


def test_one_set_is_split_by_speaker_and_a_saved_recipe_calibrates_on_its_dev_part(family, tmp_path, monkeypatch):
    source = corpora.named_columns(make_clips(["a b"] * 12), tmp_path / "data") | {"path": "data/list.dat", "seed": 4}
    domain = json.dumps({"data": source, "test_share": 0.3, "language": "fr", "max_regression": 0.1})
    loaded = LoadedStudy(save_study(family, tmp_path, domain), {})
    dev, test = (sets["fr"].utterances for sets in loaded.listed.values())
    assert (len(dev), len(test)) == (8, 4)
    assert not {one.speaker for one in dev} & {one.speaker for one in test}

    calibration = loaded.calibration.given["fr"].model_dump(exclude_none=True)
    evomerge.Recipe.parse(regmean(family, calibration)).save(tmp_path / "split.yaml")
    held_out = {one.audio.name for one in dev} - {one.audio.name for one in loaded.data["dev"]["fr"].utterances}
    assert len(held_out) == 4
    corpora.save_audio([clip for clip in make_clips(["a b"] * 12) if clip.id in held_out], tmp_path / "bare")
    monkeypatch.chdir(family)
    from_split = evomerge.merge(tmp_path / "split.yaml", tmp_path / "x")
    monkeypatch.setenv("EVOMERGE_CACHE_GB", "0")
    from_folder = evomerge.merge(regmean(family, {"path": str(tmp_path / "bare"), "language": "fr"}), tmp_path / "y")
    pins = [record(out)["recipe"]["models"][0]["calibration"]["sha256"] for out in (from_split, from_folder)]
    assert pins[0] == pins[1]
    assert all(tensor.equal(weights(from_folder)[name]) for name, tensor in weights(from_split).items())


def test_calibration_audio_that_is_a_test_set_in_another_format_is_refused(family, tmp_path):
    corpora.nemo(make_clips(), tmp_path / "dev")
    corpora.parquet(test := make_clips(seed=1), tmp_path / "test")
    corpora.save_audio(test[1:], tmp_path / "bare")
    with pytest.raises(InputError, match=r"models\.fr\.calibration: 3 of its clips are in a test set"):
        LoadedStudy(save_study(family, tmp_path, "{dev: dev/dev.json, test: test}", ", calibration: bare"), {})


@pytest.mark.parametrize(
    ("domain", "cause"),
    [
        ("{data: a.csv, dev: a.csv}", r"domains\.fr\.data: this is split into dev and test"),
        ("{dev: a.csv, test_share: 0.2}", r"domains\.fr\.test_share: it splits a domain's only set"),
        ("{data: a.csv, test_share: 20}", r"domains\.fr\.test_share: .*less than 1"),
        ("{data: {path: a.csv, test_share: 0.2}}", "put `test_share` beside a domain's `data`"),
        ("{data: a.csv}", r"line 3, domains\.fr\.data: there is no file 'a\.csv'"),
        ("{dev: {path: a.csv, columns: {wav: x}}}", r"domains\.fr\.dev\.columns\.wav: unknown key"),
    ],
)
def test_a_domains_data_is_checked(domain, cause, family, tmp_path):
    with pytest.raises(InputError, match=cause):
        LoadedStudy(save_study(family, tmp_path, domain), {})


def test_merge_hears_its_clips_from_any_source(family, tmp_path, cli):
    source = corpora.numbered_columns(make_clips(), tmp_path) | {"limit": 2, "seed": 1}
    evomerge.Recipe.parse({"merge_method": "linear", "parameters": {"weight": 1}, "models": [str(family / "a")]}).save(
        tmp_path / "recipe.yaml"
    )
    # A random model's transcripts run away.
    status, *_ = cli("merge", tmp_path / "recipe.yaml", tmp_path / "out", "--data", json.dumps(source), "--force")
    assert (status, record(tmp_path / "out")["validation"]["transcription"]["clips"]) == (0, 2)
