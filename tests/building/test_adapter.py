"""A merge as one LoRA adapter, which stock PEFT loads."""

import json
import warnings

import ctc_models
import general_models
import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from small_models import load_whole, outputs, save_model

import evomerge
from evomerge import InputError
from evomerge.calibration.audio import CalibrationSet
from evomerge.calibration.condensed import Condensed, pooled, times, whole
from evomerge.calibration.settings import Calibration
from evomerge.calibration.statistics import Statistics, calibrate
from evomerge.calibration.truncation import truncated
from evomerge.checkpoints.loader import ModelLoader
from evomerge.evaluation.evaluator import EvaluatorOptions, open_evaluator
from experiments.large.random_models import save_adapter
from tiny import record, same_files, save_clips, save_whisper, weights

LAYER = "model.encoder.layers.1.fc2.weight"


@pytest.fixture(scope="module")
def folder(family, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    torch.manual_seed(0)
    for seed, name in enumerate("xyz"):
        save_adapter(ModelLoader()(str(family / "base")), str(family / "base"), 2, folder / name)
        save_clips(folder / f"{name}.jsonl", ["a b"] * 2, seed)
    return folder


def regmean(family, folder, models, directions=False, **more):
    heard = ({"audio": str(folder / f"{name}.jsonl"), "language": "fr", "directions": directions} for name in "xyz")
    entries = [{"model": str(model), "calibration": audio} for model, audio in zip(models, heard, strict=False)]
    return {"merge_method": "regmean", "base_model": str(family / "base"), "models": entries, **more}


def in_peft(base, adapter):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found (missing|unexpected)")
        return peft.PeftModel.from_pretrained(load_whole(base).float(), adapter)


def options(adapter):
    return json.loads((adapter / "adapter_config.json").read_text())


@given(st.integers(0, 2**16), st.integers(1, 5), st.integers(6, 40), st.integers(6, 40))
def test_truncation_is_within_a_percent_of_the_best_that_its_rank_allows(seed, rank, height, width):
    draw = torch.Generator().manual_seed(seed)
    change, inputs = torch.randn(height, width, generator=draw), torch.randn(width // 2, width, generator=draw)
    gram = inputs.T @ inputs
    root = torch.linalg.cholesky(gram + 0.03 * torch.eye(width))
    layer = truncated(change, rank, 0.0, lambda: gram)
    error = ((change - layer.factors.up @ layer.factors.down) @ root).square().sum()
    assert (len(layer.factors.down), layer.is_exact) == (rank, False)
    assert error <= 1.01 * torch.linalg.svdvals(change @ root)[rank:].square().sum()


@given(st.integers(0, 2**16), st.integers(0, 5))
def test_a_change_of_low_rank_is_kept_at_its_own(seed, rank):
    draw = torch.Generator().manual_seed(seed)
    change = torch.randn(30, rank, generator=draw) @ torch.randn(rank, 40, generator=draw)
    layer = truncated(change, 5, 0.0, lambda: pytest.fail("it needs no statistics"))
    assert (len(layer.factors.down), layer.is_exact) == (rank, True)
    torch.testing.assert_close(layer.factors.up @ layer.factors.down, change, atol=1e-4, rtol=0)


def test_a_condensed_gram_matrix_keeps_its_diagonal_and_its_strong_directions():
    draw = torch.Generator().manual_seed(0)
    inputs = torch.randn(900, 400, generator=draw) * 0.98 ** torch.arange(400) @ torch.randn(400, 400, generator=draw)
    gram = inputs.T @ inputs / inputs.square().sum() * 400
    thin = Condensed.from_stored(Condensed.of(gram).stored)
    assert len(thin.rows) < 400
    torch.testing.assert_close(whole(thin).diagonal(), gram.diagonal(), rtol=0.01, atol=0)
    assert (whole(thin) - gram).norm() < 0.01 * gram.norm()
    rows = torch.randn(3, 400, generator=draw)
    for other in (thin, gram):
        expected = rows @ (2 * whole(thin) + 3 * whole(other))
        torch.testing.assert_close(times(rows, pooled([(thin, 2), (other, 3)])), expected, atol=0.01, rtol=1e-3)


@pytest.mark.parametrize("directions", [False, True])
def test_regmean_of_adapters_is_exact_at_the_sum_of_their_ranks(directions, family, folder, tmp_path, caplog):
    recipe = regmean(family, folder, [folder / name for name in "xyz"], directions)
    dense = evomerge.merge(recipe, tmp_path / "dense")
    adapter = evomerge.merge(recipe | {"dtype": "float16"}, tmp_path / "adapter", format="lora")
    assert "The adapter has rank 6, and is exact." in caplog.text
    assert (options(adapter)["r"], options(adapter)["modules_to_save"]) == (6, None)
    torch.testing.assert_close(outputs(in_peft(family / "base", adapter)), outputs(dense), atol=2e-3, rtol=0)
    assert record(adapter)["adapter"]["truncated"] == 0 and not (adapter / "config.json").exists()
    assert not [file.name for file in adapter.iterdir() if str(family.parent).encode() in file.read_bytes()]


@pytest.mark.parametrize("directions", [False, True])
def test_statistics_weight_a_truncation(directions, family, folder, tmp_path, caplog):
    recipe = regmean(family, folder, [family / "a", family / "b"], directions)
    base, dense = weights(family / "base")[LAYER], evomerge.merge(recipe, tmp_path / "dense")
    alone = {"merge_method": "passthrough", "base_model": recipe["base_model"], "models": [str(dense)]}
    ours, plain = (evomerge.merge(one, tmp_path / n, rank=3) for one, n in ((recipe, "ours"), (alone, "plain")))
    assert "in 32 of 32 layers, weighted by the calibration statistics" in caplog.text
    assert "in 32 of 32 layers, with no calibration statistics" in caplog.text

    model = ModelLoader()(str(family / "a"))
    evaluator = open_evaluator(model, EvaluatorOptions())
    audio = CalibrationSet(Calibration.parse(recipe["models"][0]["calibration"]), evaluator).prepare()
    gram = Statistics(calibrate(model, audio, evaluator, tmp_path / "a.safetensors")).read(LAYER)

    def error(adapter):
        factors = load_file(adapter / "adapter_model.safetensors")
        up, down = (factors[f"base_model.model.{LAYER[:-7]}.lora_{letter}.weight"] for letter in "BA")
        lost = weights(dense)[LAYER] - base - up @ down
        return (lost @ gram @ lost.T).trace()

    assert error(ours) < 0.7 * error(plain)


def test_a_recipe_that_is_an_adapter_gives_one_model_in_either_form(family, folder, tmp_path, caplog):
    recipe = regmean(family, folder, [family / "a", family / "b"], adapter=3)
    data = {"data": save_clips(tmp_path / "one.jsonl", ["a b"]), "language": "fr", "strict": False}
    adapter = evomerge.merge(recipe, tmp_path / "adapter", **data)
    dense = evomerge.merge(recipe, tmp_path / "dense", format="safetensors")
    torch.testing.assert_close(outputs(in_peft(family / "base", adapter)), outputs(dense), atol=2e-3, rtol=0)
    rate = evomerge.evaluate(adapter, data["data"], language="fr", reference=family / "base").mean
    assert f"the adapter's WER is {100 * rate:.1f}%" in caplog.text
    assert same_files(evomerge.merge(recipe, tmp_path / "again"), adapter)


def test_a_merge_that_is_the_base_is_an_empty_adapter(family, tmp_path):
    recipe = {"merge_method": "passthrough", "base_model": str(family / "base"), "models": [str(family / "base")]}
    adapter = evomerge.merge(recipe, tmp_path / "adapter", format="lora")
    assert torch.equal(outputs(in_peft(family / "base", adapter)), outputs(family / "base"))


@pytest.mark.parametrize(
    "kind",
    [
        "wav2vec2",
        "granite_speech",
        *(pytest.param(kind, marks=pytest.mark.slow) for kind in general_models.FAMILIES if kind != "granite_speech"),
    ],
)
def test_peft_makes_the_merge_of_another_family(kind, tmp_path):
    for name, seed in (("base", None), ("tuned", 1)):
        if kind == "wav2vec2":
            ctc_models.save(ctc_models.shaken(ctc_models.make(kind), 1, 0.1 * bool(seed)), tmp_path / name)
        else:
            general_models.save(kind, tmp_path / name, seed)
    recipe = {"merge_method": "task_arithmetic", "base_model": str(tmp_path / "base"), "adapter": {"rank": 4}}
    recipe |= {"models": [str(tmp_path / "tuned")], "parameters": {"weight": 0.5}}
    adapter = evomerge.merge(recipe, tmp_path / "adapter", strict=False)
    dense = evomerge.merge(recipe, tmp_path / "dense", format="safetensors", strict=False)
    ours, theirs = in_peft(tmp_path / "base", adapter).merge_and_unload().state_dict(), load_whole(dense).state_dict()
    for name in theirs.keys() - {"wav2vec2.masked_spec_embed"}:
        torch.testing.assert_close(ours[name], theirs[name], atol=1e-5, rtol=0, msg=name)


def test_what_cannot_be_an_adapter_is_refused_before_anything_is_written(family, tmp_path):
    soup = {"merge_method": "linear", "models": [str(family / "a")], "parameters": {"weight": 1}}
    based = soup | {"base_model": str(family / "base")}
    deeper = {"base_model": str(save_whisper(tmp_path / "deeper", encoder_layers=3)), "reference": str(family / "a")}
    gpt2 = str(save_model(tmp_path / "gpt2", "gpt2"))
    for recipe, out, asked, message in [
        (soup, "out", {"format": "lora"}, "an adapter applies to a base"),
        (based, "out.safetensors", {"format": "lora"}, "the format lora is a folder"),
        (based, "out", {"format": "gguf", "rank": 4}, "--rank is that of an adapter"),
        (based, "out", {"rank": 0}, "--rank must be a whole number"),
        (soup | deeper | {"format": 1}, "out", {"rank": 4}, "an adapter cannot remove it"),
        (soup | {"models": [gpt2], "base_model": gpt2}, "out", {"rank": 4}, "PEFT could not load"),
    ]:
        with pytest.raises(InputError, match=message):
            evomerge.merge(recipe, tmp_path / out, **asked)
        assert not (tmp_path / out).exists()


def test_a_refit_holds_its_layers_to_a_rank(family, folder, tmp_path):
    teachers = [
        {"model": str(family / m), "audio": str(folder / f"{n}.jsonl"), "language": "fr"} for m, n in ("ax", "by")
    ]
    soup = {"merge_method": "task_arithmetic", "base_model": str(family / "base"), "parameters": {"weight": 0.5}}
    recipe = soup | {"models": [one["model"] for one in teachers], "refit": {"teachers": teachers, "rank": 3}}
    change = weights(evomerge.merge(recipe, tmp_path / "out", strict=False))[LAYER] - weights(family / "base")[LAYER]
    spectrum = torch.linalg.svdvals(change)
    assert spectrum[3] < 0.02 * spectrum[2]
