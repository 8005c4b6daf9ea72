"""What the CUDA path holds, uploads and waits for. Only the stand-in counts these, so `test_stand_in.py` runs them."""

import json
import sys

import pytest
import torch

import evomerge
from evomerge.checkpoints.loader import ModelLoader
from evomerge.evaluation.evaluator import EvaluatorOptions, open_evaluator
from evomerge.evaluation.pieces import transcribe
from experiments.corpus.studies import write_study
from experiments.gpu import check, stand_in
from experiments.gpu.budget import save_clips

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_name() != "stand-in", reason="the stand-in is not installed"
)

ADAPTERS = ["a0", "a1"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    check.save_models(folder := tmp_path_factory.mktemp("models"), "small", ADAPTERS, ["full0", "full1", "full2"])
    return folder


@pytest.fixture(scope="module")
def bench(folder):
    (bench := check.Bench(folder, ADAPTERS, 1, "cuda")).calibrate()
    return bench


def size_of(model):
    return (model / "model.safetensors").stat().st_size


def test_the_stand_in_is_in_force(monkeypatch):
    x = torch.ones(3).to("cuda")
    assert x.device == torch.eye(2, device="cuda").device == torch.device("cuda", 0)
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()
    with stand_in.counting() as counts:
        float(torch.ones(1000).to("cuda").sum())
    assert (counts["bytes_up"], counts["syncs"]) == (4000, 1)
    assert counts["peak"] >= 4000
    monkeypatch.setattr(stand_in.card, "memory", 0)
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(1, device="cuda")


def test_a_later_candidate_uploads_no_adapter_and_each_full_parent_once(bench, folder):
    tensors = len(bench.worker.checkpoints["base"].tensors)
    candidates = {name: recipes for name, *recipes in bench.candidates()}
    for name in ("regmean of 2 adapters", "ties of 2 adapters", "dare_ties of 3 full fine-tunes"):
        first, second = candidates[name]
        bench.worker.load(first)
        with stand_in.counting() as counts:
            bench.worker.load(second)
        parents = int(name.split()[2]) if "full" in name else 0
        assert counts["bytes_up"] <= (parents + 0.02) * size_of(folder / "base"), name
        assert counts["syncs"] <= 12 * tensors, name


@pytest.mark.parametrize("beams", [1, 3])
def test_the_work_of_a_decoding_step_does_not_grow_with_the_clips(beams, folder):
    def counted(clips, tokens):
        base = ModelLoader()(str(folder / "base"))
        evaluator = open_evaluator(base, EvaluatorOptions(max_new_tokens=tokens, beam_size=beams), "cuda")
        evaluator.load(base)
        prepared = [evaluator.prepare(sound, "en") for sound in check.sounds(clips, 0)]
        with stand_in.counting() as counts:
            transcribe(evaluator, prepared)
        return counts

    few, many = (counted(clips, 3) - counted(clips, 2) for clips in (1, 3))
    assert few["ops"] == many["ops"] > 0
    assert many["syncs"] <= 2
    assert many["uploads"] <= 3


@pytest.mark.parametrize("limit", [pytest.param("memory", marks=pytest.mark.slow), "allowed"])
def test_evaluate_fits_its_batches_to_the_card_whether_or_not_it_is_told_the_truth(
    limit, folder, monkeypatch, tmp_path
):
    data = save_clips(tmp_path / "set.jsonl", 16, 0)
    monkeypatch.setattr("evomerge.tensors.device._LEAST_GPU_BYTES", 0)
    monkeypatch.setattr("evomerge_evaluators.whisper.evaluator._GPU_ENCODER_WIDTH", 1)
    with stand_in.counting() as roomy:
        expected = evomerge.evaluate(folder / "base", data, language="en", max_new_tokens=2)
    with stand_in.counting() as cramped:
        held = stand_in.counts["live"]
        monkeypatch.setattr(stand_in.card, limit, held + (roomy["peak"] - held) * 2 // 3)
        assert evomerge.evaluate(folder / "base", data, language="en", max_new_tokens=2) == expected
    assert cramped["bytes_up"] > 0


def test_a_full_card_is_passed_over_or_ends_in_a_message(cli, folder, monkeypatch, tmp_path, caplog):
    (tmp_path / "recipe.yaml").write_text(
        json.dumps(
            {"merge_method": "linear", "parameters": {"weight": 1}, "models": [f"{folder}/full{n}" for n in "01"]}
        )
    )
    monkeypatch.setattr(stand_in.card, "memory", 0)
    status, _, error = cli("merge", tmp_path / "recipe.yaml", tmp_path / "out", "--device", "cuda")
    assert (status, (tmp_path / "out").exists()) == (1, False)
    assert "error: memory ran out" in error
    assert "--device cpu" in error
    assert cli("merge", tmp_path / "recipe.yaml", tmp_path / "out")[0] == 0
    assert "so the CPU is used" in caplog.text


def test_a_whole_search_stays_within_its_budget_and_a_small_card_is_refused(folder, monkeypatch):
    domains = {
        name: {"dev": save_clips(folder / f"{name}.jsonl", 2, seed), "language": "en"}
        for seed, name in enumerate(ADAPTERS)
    }
    study = {"base_model": "base", "models": dict(zip(ADAPTERS, ADAPTERS, strict=True)), "domains": domains}
    write_study(folder, study | {"evaluator": {"max_new_tokens": 2}, "search": {"directions": True}, "device": "cuda"})
    monkeypatch.setattr("evomerge_evaluators.whisper.evaluator._GPU_ENCODER_WIDTH", 1)
    with stand_in.counting() as counts:
        summary = evomerge.search(folder / "study.yaml", folder / "run", trials=3, pool="local")
    assert (summary.complete, summary.trials, summary.failures) == (True, 3, [])
    assert json.loads((folder / "run" / "run.json").read_text())["refits"]
    assert counts["peak"] < 30e6
    assert counts["bytes_up"] < 110e6
    assert counts["syncs"] < 3000

    monkeypatch.setattr(stand_in.card, "memory", 10**9)
    with pytest.raises(evomerge.InputError, match=r"needs about 2.0 GB of GPU memory.*`device: cpu`"):
        evomerge.search(folder / "study.yaml", folder / "other", pool="local")
    assert "GPU memory" in evomerge.check(folder / "study.yaml").faults[0]


@pytest.mark.slow
def test_the_gpu_check_needs_no_ray_optuna_or_network(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("EVOMERGE_CACHE_GB", "0")
    for module in ("ray", "optuna"):
        monkeypatch.setitem(sys.modules, module, None)
    arguments = [str(tmp_path / "result.json"), "--shape", "small", "--adapters", "2", "--clips", "1"]
    monkeypatch.setattr("sys.argv", ["check", *arguments])
    check.main()
    result = json.loads((tmp_path / "result.json").read_text())
    *differences, greedy, beams = result["agreement with the CPU"].values()
    assert max(differences) < 0.02
    assert greedy == beams == result["transcripts as generate's, of 4"]["float32"] == 4
    assert result["regmean of 2 adapters"]["seconds"] > 0
