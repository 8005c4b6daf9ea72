"""What a recipe means where it leaves something unsaid: by its format, and by its pins."""

import pytest
import torch
from safetensors.torch import save_file

import evomerge
from evomerge import Recipe
from evomerge.checkpoints.loader import ModelLoader
from evomerge.merging.engine import MergeEngine
from tiny import DEMO, WHISPER, merge_tensors, record

RELEASED = {
    "linear": ("d39fdde2d4d8e636", 0.11797),
    "model_stock": ("525320245db8a166", 1.662),
    "sce": ("027beba5a3f0e8af", 0.49706),
    "iso_c": ("486817dca2c805ec", 0.23593),
    "iso_cts": ("2ab005ce8b48e747", 0.33422),
    "iso_cts_ns": ("29356e273810d183", 0.34064),
    "tsv_m": ("d19fc612d233d2d7", 0.16733),
    "tsv_m_ns": ("86bf136946cd1be7", 0.16486),
    "boosted_tsv_m": ("16b4ffb15acdad3e", 0.48398),
}
"""The fingerprint and the norm of the change that evomerge gave each method while its format was 1."""


def row(value):
    return {"encoder.w": torch.tensor([float(value)])}


@pytest.mark.parametrize("method", RELEASED)
def test_format_1_keeps_its_fingerprints_and_its_weights(method, tmp_path):
    grid = torch.arange(16.0)
    base = (grid[:, None] * 3 + grid * 5) % 7
    shared = ((grid % 3 - 1)[:, None] * (grid % 4)) / 64
    taus = {"base": 0, "a": shared, "b": (grid % 5 == 0)[:, None] * (grid % 4 + (grid == 0)) / 64 - shared}
    for name, tau in taus.items():
        save_file({"w": base + tau}, tmp_path / f"{name}.safetensors")
    origin, *models = (str(tmp_path / f"{name}.safetensors") for name in taus)
    parameters = {"weight": 1} if method == "linear" else {}
    content = {"format": 1, "merge_method": method, "base_model": origin, "models": models, "parameters": parameters}
    merged = MergeEngine(ModelLoader()).build(Recipe.parse(Recipe.parse(content).content()))
    fingerprint, change = RELEASED[method]
    assert merged.fingerprint.startswith(fingerprint)
    assert float((merged.read("w") - base).norm()) == pytest.approx(change, rel=1e-3)


@pytest.mark.parametrize(
    ("recipe", "mean"),
    [
        ({"parameters": {"weight": 1}}, 3),
        ({"parameters": {"weight": 2}, "per_model": {"weight": [1, 1]}}, 2.25),
        ({"per_model": {"weight": [1, 1]}}, 4.5),
        ({"parameters": {"weight": 1}, "format": 1}, 4.5),
    ],
)
def test_a_base_that_has_a_weight_is_in_a_linear_merge_as_in_mergekit(recipe, mean, tmp_path, caplog):
    merged = merge_tensors(tmp_path, "linear", [row(3), row(6)], row(0), **recipe)
    assert merged["encoder.w"].item() == pytest.approx(mean)
    assert ("is in the average" in caplog.text) == (mean != 4.5)


def test_the_base_is_not_averaged_with_its_adapters_or_in_a_module_with_its_own_method(family):
    soup, load = {"merge_method": "linear", "parameters": {"weight": 1}}, ModelLoader(WHISPER)
    adapter, name = str(min((DEMO / "experts").iterdir())), "model.encoder.layers.0.self_attn.q_proj.weight"
    merged = MergeEngine(load).build(Recipe.parse({**soup, "base_model": WHISPER, "models": [adapter]}))
    assert not torch.equal(load(adapter).read(name), load(WHISPER).read(name))
    assert torch.equal(merged.read(name), load(adapter).read(name))

    tuned = str(family / "a")
    modules = {**soup, "base_model": str(family / "base"), "modules": {"encoder": {**soup, "models": [tuned]}}}
    assert torch.equal(MergeEngine(load).build(Recipe.parse(modules)).read(name), load(tuned).read(name))


@pytest.mark.parametrize(("pinned", "has_cuda", "is_logged"), [("cpu", True, False), ("cuda", False, True)])
def test_auto_takes_the_pinned_device_or_says_that_it_cannot(
    pinned, has_cuda, is_logged, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_cuda)
    save_file(row(1), model := tmp_path / "a.safetensors")
    recipe = {"merge_method": "passthrough", "models": [str(model)], "pins": {"device": pinned}}
    assert record(evomerge.merge(recipe, tmp_path / "out"))["recipe"]["pins"]["device"] == "cpu"
    assert ("was built on cuda, and this one is built on cpu" in caplog.text) == is_logged
