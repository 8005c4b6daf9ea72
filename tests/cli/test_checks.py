import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from speech import corpora

import evomerge
from tiny import edited, save_clips, save_fine_tune, save_whisper, weights


def test_diagnostics_agree_with_whole_model_arithmetic(family, cli):
    status, out, _ = cli("check", family / "a", family / "b", "--base", family / "base", "--json")
    found = json.loads(out)["diagnostics"]
    base, a, b = (weights(family / name) for name in ("base", "a", "b"))

    def delta(model, part=""):
        return torch.cat([(model[name].double() - base[name]).flatten() for name in base if part in name])

    vector, [pair] = found["task_vectors"][str(family / "a")], found["pairs"]
    products = delta(a) * delta(b)
    assert status == 0
    assert vector["norm"] == pytest.approx(delta(a).norm())
    assert vector["module_norms"] == pytest.approx(
        {m: float(delta(a, f"model.{m}.").norm()) for m in ("encoder", "decoder")}
    )
    assert pair["cosine"] == pytest.approx(torch.cosine_similarity(delta(a), delta(b), dim=0))
    assert pair["sign_conflicts"] == pytest.approx((products < 0).sum() / (products != 0).sum())
    assert json.loads(out)["warnings"] == []


def test_entries_that_one_model_left_alone_are_no_conflict(tmp_path):
    for name, values in {"base": [1, 1, 1, 1], "a": [2, 2, 2, 1], "b": [2, 0, 1, 0], "same": [1, 1, 1, 1]}.items():
        save_file({"w": torch.tensor(values).float()}, tmp_path / f"{name}.safetensors")
    report = evomerge.check([tmp_path / f"{name}.safetensors" for name in ("base", "a", "b", "same")])
    assert [(pair.cosine, pair.sign_conflicts) for pair in report.diagnostics.pairs] == [(0, 0.5), *[(None, None)] * 2]
    assert ["same.safetensors has the same weights" in warning for warning in report.warnings] == [True]


def test_strangers_grafts_and_copies_are_named(family, tmp_path, cli):
    stranger, graft = save_whisper(tmp_path / "stranger", seed=9), shutil.copytree(family / "b", tmp_path / "graft")
    decoder = {name: tensor for name, tensor in weights(stranger).items() if name.startswith("model.decoder")}
    save_file(weights(graft) | decoder, graft / "model.safetensors")
    copy = shutil.copytree(family / "a", tmp_path / "copy")
    status, out, err = cli("check", family / "a", stranger, graft, copy, "--base", family / "base")
    warnings = [line.removeprefix("WARNING: ") for line in out.splitlines() if line.startswith("WARNING")]
    assert (status, "can be merged" in out) == (2, False)
    assert [fault.partition(":")[0] for fault in err.partition("error: ")[2].splitlines()] == [
        f"{stranger} does not descend from {family / 'base'}",
        f"{graft} does not descend from {family / 'base'} in decoder",
    ]
    assert warnings[0].startswith(f"{family / 'a'} and {copy} changed")


def test_a_recipe_gets_its_output_size_and_a_forecast_of_validation(family, tmp_path):
    models = [str(save_fine_tune(family / "base", tmp_path / name, seed, 0.01)) for seed, name in enumerate("xy")]
    recipe = {"merge_method": "linear", "parameters": {"weight": 1, "normalize": False}, "models": models}
    evomerge.Recipe.parse(recipe).save(tmp_path / "sum.yaml")
    report = evomerge.check(tmp_path / "sum.yaml")
    [output] = [estimate for estimate in report.estimates if estimate.what == "output"]
    assert output.low == 4 * report.parameters == sum(tensor.nbytes for tensor in weights(tmp_path / "x").values())
    assert ["will fail validation" in warning for warning in report.warnings] == [True]
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["sum.yaml", "x", "y"]


def test_a_study_gets_warnings_about_its_data_and_estimates_that_follow_its_limits(study, tmp_path, cli):
    save_clips(tmp_path / "gappy.jsonl", ["a b", "[noise]", "c", ""], seed=9)
    changed = edited(study, tmp_path, str(study.parent / "i-dev.jsonl"), str(tmp_path / "gappy.jsonl"))
    report = evomerge.check(edited(changed, tmp_path, "seed: 0", "minutes: 600"))
    assert report.utterances == {"fr": {"dev": 5, "test": 5}, "it": {"dev": 3, "test": 5}}
    assert "it dev: 1 of 3 clips have an empty transcript." in report.warnings
    assert "it dev: 1 more clips have no transcript, and are left out." in report.warnings
    assert "it dev has 3 words, so one error moves its rate by 33.3 points." in report.warnings
    limited = evomerge.check(edited(changed, tmp_path, "minutes: 600", "minutes: 600, trials: 100000000"))
    [ended, cut] = [e for one in (report, limited) for e in one.estimates if e.what == "time to fix the winner"]
    assert ended.high < cut.low < 36000 < cut.high
    assert "disk" in cli("check", changed)[1]


def test_what_cannot_be_merged_exits_2(family, study, tmp_path, cli):
    wide, spoilt = save_whisper(tmp_path / "wide", d_model=32), shutil.copytree(family / "b", tmp_path / "spoilt")
    tensors = weights(spoilt)
    tensors["model.encoder.layers.1.fc1.bias"][3] = torch.nan
    save_file(tensors, spoilt / "model.safetensors")
    for arguments, message in [
        ([family / "a", wide], "wide has d_model 32"),
        ([family / "a", spoilt], "spoilt: model.encoder.layers.1.fc1.bias holds NaN"),
        ([spoilt, family / "a"], "spoilt: model.encoder.layers.1.fc1.bias holds NaN"),
        ([edited(study, tmp_path, "domains:", "domians:")], "Did you mean 'domains'?"),
        ([study, family / "a"], "name one study file"),
        ([study, "--base", family / "a"], "Set `base_model`"),
        ([tmp_path / "gone.yaml"], "No such file"),
    ]:
        status, out, err = cli("check", *arguments)
        assert (status, out, message in err) == (2, "", True), err


def test_a_study_gets_hours_speakers_overlap_and_every_unreadable_clip(family, tmp_path, cli, monkeypatch):
    monkeypatch.setattr("evomerge.speech.clips.FIRST_CLIPS", 2)
    dev, test = corpora.make_clips(["a"] * 6), corpora.make_clips(["b"] * 8, seed=1)[3:]
    test[4].samples = dev[5].samples
    corpora.kaldi(dev, tmp_path / "k")
    corpora.common_voice(test, tmp_path / "cv")
    models = [
        f"base_model: {family}/base",
        f"models: {{a: {family}/a, b: {family}/b}}",
        "evaluator: {max_new_tokens: 2}",
    ]
    study = corpora.write(tmp_path / "study.yaml", [*models, "domains: {fr: {dev: k/data/dev, test: cv/dev.tsv}}"])
    report = evomerge.check(study)
    assert [(one.utterances, one.speakers, one.clips_in_dev, one.speakers_in_dev) for one in report.data] == [
        (6, 3, None, None),
        (5, 3, 1, 2),
    ]
    assert [3600 * one.hours for one in report.data] == pytest.approx([sum(c.seconds for c in s) for s in (dev, test)])
    assert report.warnings[-1].endswith("left out of test: 1 of 5 in fr.")
    assert any(warning.startswith("fr test: 2 of 3 speakers are in dev too") for warning in report.warnings)

    broken = [*sorted((tmp_path / "k/my audio").iterdir())[3:5], sorted((tmp_path / "cv/clips").iterdir())[2]]
    broken[0].unlink()
    for file in broken[1:]:
        file.write_bytes(file.read_bytes()[:20])
    status, out, _ = cli("check", study)
    lines = [line for line in out.splitlines() if line.startswith("UNREADABLE")]
    assert (status, "hours" in out) == (2, True)
    assert [file.name in line for file, line in zip(broken, lines, strict=True)] == [True] * 3
    assert [len(one["unreadable"]) for one in json.loads(cli("check", study, "--json")[1])["data"]] == [2, 1]
