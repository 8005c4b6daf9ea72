"""A training run as a model, and averages of its checkpoints. A real `Seq2SeqTrainer` writes the run."""

import json
import shutil

import peft
import pytest
import torch
import yaml
from safetensors.torch import load_file
from trainers import train
from transformers import WhisperForConditionalGeneration

import evomerge
from evomerge import InputError
from evomerge.building.averaging import tried_on_dev
from evomerge.checkpoints.runs.run import Saved, TrainingRun
from evomerge.checkpoints.sources import locate
from evomerge.config.documents import read_yaml
from tiny import edit_json, save_clips, stock_transcripts, weights

NAME = "model.decoder.layers.0.fc1.weight"


@pytest.fixture(scope="module")
def trained(family, tmp_path_factory):
    """It forgot `greater_is_better=False`, so its Trainer takes the highest WER for the best."""
    return train(family / "base", tmp_path_factory.mktemp("trained") / "fr", metric_for_best_model="wer")


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "fr")


def mean(run, *steps):
    return sum(weights(run / f"checkpoint-{step}")[NAME] for step in steps) / len(steps)


def taken(run):
    return locate(str(run), [run]).removeprefix(str(run))


def test_a_run_stands_for_its_final_weights_else_its_best_else_its_last(run, caplog):
    state = run / "checkpoint-4" / "trainer_state.json"
    assert json.loads(state.read_text())["best_model_checkpoint"].endswith("checkpoint-1")
    assert taken(run) == "/checkpoint-2"
    edit_json(state, best_model_checkpoint=str(run / "checkpoint-3"))  # As when the best step was not saved.
    assert taken(run) == "/checkpoint-2"
    edit_json(state, best_model_checkpoint="D:\\elsewhere\\checkpoint-9\\checkpoint-3", log_history=[])
    assert taken(run) == "/checkpoint-3"
    shutil.rmtree(run / "checkpoint-3")
    (run / "checkpoint-10").mkdir()
    assert taken(run) == "/checkpoint-4"
    for name in ("config.json", "model.safetensors"):
        shutil.copy(run / "checkpoint-1" / name, run)
    assert taken(run) == ""
    assert [message.partition("stands for ")[2] for message in caplog.messages] == [
        "checkpoint-2, which has the lowest eval_wer.",
        "checkpoint-3, its best.",
        "checkpoint-4, its last, since checkpoint-3, its best, is gone.",
        "its final weights.",
    ]


def test_init_names_the_checkpoint_of_a_run_and_gives_checkpoints_names_of_their_own(run, family, monkeypatch):
    monkeypatch.chdir(run.parent)
    save_clips(run.parent / "dev.jsonl", ["oui"] * 4)
    shutil.copytree(run, "it")
    models = ["it", "fr/checkpoint-1", "fr/checkpoint-4"]
    study = evomerge.init(models, {"it": "dev.jsonl"}, "studies/study.yaml", base=family / "base")
    assert read_yaml(study)["models"] == {
        "it": "../it/checkpoint-2",
        "fr-checkpoint-1": "../fr/checkpoint-1",
        "fr-checkpoint-4": "../fr/checkpoint-4",
    }


@pytest.mark.parametrize(
    ("flags", "steps"),
    [(["--last", 2], (3, 4)), (["--best", 2], (2, 3)), (["--best", 3, "--metric", "WER"], (2, 3, 4))],
)
def test_the_last_and_the_best_are_averaged_with_the_runs_tokenizer_and_language(flags, steps, trained, tmp_path, cli):
    status, said, _ = cli("average", trained, out := tmp_path / "out", *flags)
    assert status == 0 and ", ".join(f"checkpoint-{step}" for step in steps) in said
    torch.testing.assert_close(weights(out)[NAME], mean(trained, *steps))
    assert (out / "tokenizer.json").read_bytes() == (trained / "tokenizer.json").read_bytes()
    assert json.loads((out / "generation_config.json").read_text())["language"] == "french"


def test_dev_data_finds_the_average_that_it_was_spoken_by(trained, tmp_path):
    speaker = evomerge.average([trained / "checkpoint-2", trained / "checkpoint-3"], tmp_path / "speaker").output
    dev = save_clips(tmp_path / "dev.jsonl", [""] * 3)
    save_clips(dev, stock_transcripts(speaker, dev, "fr", None))
    report = evomerge.average(trained, tmp_path / "out", data=dev)
    assert report.chosen.rate == evomerge.evaluate(report.output, dev).mean == 0 < report.tried[-1].rate
    assert {"the last 4", "the 2 with the lowest eval_wer", "the greedy soup"} <= {one.rule for one in report.tried}


def test_the_greedy_soup_leaves_out_a_checkpoint_that_harms_it(tmp_path):
    places = {tmp_path / name: place for name, place in {"a": 0.6, "b": 0.7, "c": -1.6, "d": 30.0}.items()}
    run = TrainingRun("run", [Saved(path, {}) for path in places])
    tried = tried_on_dev(run, None, lambda paths: abs(sum(map(places.get, paths)) / len(paths) + 0.4))
    assert (tried[0].rule, [path.name for path in tried[0].checkpoints]) == ("the greedy soup", ["a", "c"])


def test_adapters_are_averaged_as_the_models_that_they_make(family, tmp_path):
    run = train(family / "base", tmp_path / "run", lora=True, metric_for_best_model="wer", greater_is_better=False)
    assert taken(run) == "/checkpoint-2"
    models = (WhisperForConditionalGeneration.from_pretrained(family / "base") for _ in range(2))
    adapted = [peft.PeftModel.from_pretrained(m, run / f"checkpoint-{n}") for n, m in enumerate(models, 3)]
    expected = sum(one.merge_and_unload().state_dict()[NAME] for one in adapted) / 2
    torch.testing.assert_close(weights(evomerge.average(run, tmp_path / "out", last=2).output)[NAME], expected)
    for step in (3, 4):
        edit_json(run / f"checkpoint-{step}" / "adapter_config.json", base_model_name_or_path="/on/another/machine")
    moved = evomerge.average(run, tmp_path / "moved", last=2, reference=family / "base")
    torch.testing.assert_close(weights(moved.output)[NAME], expected)


def state_of(number):
    torch.manual_seed(0)
    return {"encoder.linear.weight": torch.randn(16, 16) + number / 100}


def averaged(run, out, **rule):
    """The mean of the checkpoints' numbers."""
    [weight] = load_file(evomerge.average(run, out / "out.safetensors", overwrite=True, **rule).output).values()
    return round(100 * float((weight - state_of(0)["encoder.linear.weight"]).mean()), 2)


def test_espnets_epochs_are_ranked_by_its_logs_and_its_criterion(tmp_path):
    def line(epoch, acc, loss):
        return f"INFO: {epoch}epoch results: [train] acc=0.999, [valid] acc={acc}, loss={loss}, time=1.5 seconds\n"

    (run := tmp_path / "exp").mkdir()
    for epoch in (2, 9, 10):
        torch.save(state_of(epoch), run / f"{epoch}epoch.pth")
    config = {"encoder": "conformer", "token_list": ["a"], "best_model_criterion": [["valid", "loss", "min"]]}
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    (run / "train.1.log").write_text(line(2, 0.8, "1.200e+03") + line(9, 0.1, 0.001))
    (run / "train.log").write_text(line(9, 0.9, 30.5) + line(10, 0.7, 20.0))
    assert averaged(run, tmp_path, last=2) == 9.5
    assert averaged(run, tmp_path, best=1) == 10
    assert averaged(run, tmp_path, best=2, metric="acc") == 5.5


def test_lightnings_checkpoints_are_ranked_by_its_callback_and_the_last_counts_once(tmp_path):
    (run := tmp_path / "version_0" / "checkpoints").mkdir(parents=True)
    scores = {}
    for name, step, score in [("epoch=0", 2, 0.9), ("epoch=9", 9, 0.2), ("epoch=10", 10, 0.8), ("last", 10, None)]:
        scores |= {f"/elsewhere/{name}.ckpt": torch.tensor(score)} if score else {}
        callbacks = {"ModelCheckpoint{'monitor': 'fit', 'mode': 'max'}": {"monitor": "fit", "best_k_models": scores}}
        torch.save({"state_dict": state_of(step), "global_step": step, "callbacks": callbacks}, run / f"{name}.ckpt")
    assert averaged(run.parent, tmp_path, last=2) == 9.5
    assert averaged(run, tmp_path, best=2) == 6


@pytest.mark.parametrize(
    ("out", "rule", "message"),
    [
        ("out", {}, "one of --last K, --best K and --data"),
        ("out", {"last": 1, "best": 1}, "one of --last K"),
        ("out", {"last": 5}, "has only 4 checkpoints"),
        ("out", {"best": 2, "metric": "cer"}, "has logged no 'cer'"),
        ("out", {"best": 2, "metric": "runtime"}, "not known whether a lower 'eval_runtime' is better"),
        ("fr", {"last": 2, "overwrite": True}, "is or holds the checkpoint"),
    ],
)
def test_what_cannot_be_averaged_is_refused_and_nothing_is_written(out, rule, message, trained):
    with pytest.raises(InputError, match=message):
        evomerge.average(trained, trained.parent / out, **rule)
    assert [path.name for path in trained.parent.iterdir()] == ["fr"]
