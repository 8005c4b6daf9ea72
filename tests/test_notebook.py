"""Python objects in the place of files, and a search in a real kernel."""

import json
import os
import sys

import datasets
import numpy as np
import optuna
import pandas
import peft
import pytest
import soundfile
import torch
from jupyter_client import KernelManager
from transformers import WhisperForConditionalGeneration

import evomerge
from evomerge import InputError, Summary
from evomerge.api.given import as_paths
from evomerge.speech.audio import read_audio
from evomerge.speech.formats import read_data
from sleepy import PLAIN, sleepy
from tiny import save_clips, stock_transcripts


def rows_of(manifest):
    lines = map(json.loads, manifest.read_text().splitlines())
    return [{"audio": manifest.parent / line["audio_filepath"], "text": line["text"]} for line in lines]


def as_dataset(rows):
    audio = [{"bytes": row["audio"].read_bytes(), "path": row["audio"].name} for row in rows]
    features = datasets.Features({"audio": datasets.Audio(decode=False), "sentence": datasets.Value("string")})
    table = datasets.Dataset.from_dict({"audio": audio, "sentence": [row["text"] for row in rows]}).data
    return datasets.Dataset(table, datasets.DatasetInfo(features=features))


def as_samples(rows, dtype):
    return [
        row | {"audio": {"array": soundfile.read(row["audio"], dtype=dtype)[0], "sampling_rate": 16000}} for row in rows
    ]


def test_data_in_every_form_gives_the_same_clips(tmp_path):
    manifest = save_clips(tmp_path / "set.jsonl", ["one", "two", "three"])
    rows = rows_of(manifest)
    backwards = as_dataset(rows[::-1]).select([2, 1, 0])
    datasets.DatasetDict({"dev": backwards}).save_to_disk(tmp_path / "saved")
    untranscribed = {"audio": rows[0]["audio"], "features": np.ones(3)}
    forms = [rows, pandas.DataFrame([*rows, untranscribed]), backwards, tmp_path / "saved" / "dev"]
    forms += [as_samples(rows, "float64"), as_samples(rows, "int16")]
    with as_paths(dict(enumerate(forms))) as paths:
        for path in paths.values():
            for ours, theirs in zip(read_data(path), read_data(manifest), strict=True):
                assert ours.text == theirs.text
                np.testing.assert_array_equal(read_audio(ours, 16000), read_audio(theirs, 16000))
    with pytest.raises(InputError, match="Name one in it: dev"):
        read_data(tmp_path / "saved")


def test_a_loaded_model_is_scored_as_it_is_now(family, tmp_path):
    manifest = save_clips(tmp_path / "set.jsonl", [""] * 2)
    rows = rows_of(save_clips(manifest, stock_transcripts(family / "a", manifest, "fr", 3)))
    model, other = (WhisperForConditionalGeneration.from_pretrained(family / name) for name in "ba")
    model.load_state_dict(other.state_dict())
    torch.manual_seed(0)
    options = peft.LoraConfig(r=8, lora_alpha=800, target_modules=["fc1"], init_lora_weights=False)
    adapted = peft.get_peft_model(other, options)
    scores = [evomerge.evaluate(one, rows, language="fr", max_new_tokens=3) for one in (model, adapted)]
    assert scores[0].domains["data"].wer == 0 < scores[1].mean
    [row] = evomerge.transcribe(model, {"path": rows, "limit": 1}, language="fr", max_new_tokens=3)
    assert row["text"] in [one["text"].strip() for one in rows]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: evomerge.search(["study.yaml"]), "the path of a study file, or a mapping.*not list"),
        (lambda: evomerge.search({"domains": {"a": {"dev": datasets.DatasetDict()}}}), "domains.a.dev must be.*splits"),
        (lambda: evomerge.search({"base_model": "x", "modles": {}}), "^modles: unknown key. Did you mean 'models'"),
        (lambda: evomerge.check({"base_model": "x"}), "must be a study or recipe file, or models, not dict"),
        (lambda: evomerge.compare({"base_model": "x"}), "must be the path of a study file, not dict"),
        (lambda: evomerge.evaluate("m", "set.jsonl", terms=["one", 911]), "the term 911 must be text"),
        (lambda: evomerge.evaluate(3, "set.jsonl"), "a path, a hub id, or a model.*not int"),
        (lambda: evomerge.evaluate("m", np.zeros(3)), "a datasets.Dataset, a pandas.DataFrame or a list of rows"),
        (lambda: evomerge.evaluate("m", [{"audio": np.zeros(3), "text": "a"}]), "row 1: .* no `sampling_rate`"),
    ],
)
def test_a_wrong_type_gets_the_right_ones(call, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        call()
    assert not list(tmp_path.iterdir())


_CELL = """
import evomerge, pandas, yaml
study = yaml.safe_load(open("study.yaml"))
study["domains"]["d0"]["dev"] = pandas.read_json(study["domains"]["d0"]["dev"], lines=True)
evomerge.search(study, trials=3)
"""


def run_cell(code, folder):
    """Returns the contents that it showed, by kind of message."""
    manager, shown = KernelManager(transport="ipc", ip=str(folder / "kernel")), []
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel(cwd=folder, env=dict(os.environ))
    client = manager.blocking_client()
    try:
        client.start_channels()
        client.wait_for_ready(timeout=120)
        reply = client.execute_interactive(code, output_hook=shown.append, timeout=300)["content"]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["status"] == "ok", reply
    return {message["msg_type"]: message["content"].get("data") for message in shown}


def test_a_notebook_shows_a_search_of_a_mapping_and_its_results(tmp_path):
    with sleepy(tmp_path) as study:
        study("study", space=PLAIN, models={"<b>": "0.safetensors", "m1": "1.safetensors"})
        shown = run_cell(_CELL, tmp_path)
    assert "3 of 3 trials done" in shown["update_display_data"]["text/plain"]
    summary = Summary.load(run := tmp_path / "runs" / "study")
    result = shown["execute_result"]
    assert result["text/plain"] == repr(summary) and len(repr(summary)) < 100
    assert "&lt;b&gt;" in result["text/html"] and f"{summary.best.test.mean:.1%}" in result["text/html"]
    assert summary.to_pandas().loc[("test", "winner"), "d0"] == summary.best.test.domains["d0"]
    assert summary.model_path.is_dir() and summary.recipe_path == run / "best.yaml"

    trial = optuna.load_study(storage=f"sqlite:///{run}/study.db", study_name=None).trials[0]
    assert {value for name, value in trial.params.items() if name.endswith("weight of m1")} == {1.0}
