"""The CUDA path against the CPU's. These need neither Ray nor Optuna, and so keep clear of `evomerge.api`."""

from pathlib import Path

import pytest
import torch

from evomerge.building.from_files import FileMerge
from evomerge.calibration.audio import PreparedAudio
from evomerge.calibration.statistics import Statistics, calibrate
from evomerge.checkpoints.loader import ModelLoader
from evomerge.merging.engine import MergeEngine
from evomerge.recipes.recipe import Recipe
from evomerge.strategies.registry import all_strategies
from evomerge.study.space import SpaceOptions
from evomerge_search_spaces.per_module import PerModuleSpace
from tiny import Listener, save_clips

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


@pytest.fixture
def listeners(family, tmp_path):
    manifest = save_clips(tmp_path / "set.jsonl", list("abcdefgh"))
    return {device: Listener(family / "a", manifest, "fr", 5, device=device) for device in ("cpu", "cuda")}


def assert_same_merge(recipe):
    engines = (MergeEngine(ModelLoader(), lambda path: Statistics(Path(path)), on) for on in ("cpu", "cuda"))
    cpu, cuda = (engine.build(recipe) for engine in engines)
    for name in cpu.tensors:
        assert torch.allclose(cuda.read(name).cpu(), cpu.read(name), atol=1e-4), name


@pytest.mark.parametrize(
    "method",
    [
        pytest.param(one, id=one.name, marks=[pytest.mark.slow] * (one.name not in ("slerp", "dare_ties", "regmean")))
        for one in all_strategies()
    ],
)
def test_merges_agree(method, family):
    space = PerModuleSpace(SpaceOptions(methods=[method.name]), "abc"[: method.model_count])
    assert_same_merge(space.recipe(space.starts[0].point).renamed(lambda name, _: str(family / name)))


def test_calibration_agrees(listeners, family, tmp_path):
    files = {device: tmp_path / f"{device}.safetensors" for device in listeners}
    for device, listener in listeners.items():
        calibrate(
            ModelLoader()(str(family / "a")), PreparedAudio(listener.prepared, []), listener.evaluator, files[device]
        )
    cpu, cuda = (Statistics(files[device]).read("model.decoder.layers.1.fc2.weight") for device in listeners)
    assert torch.allclose(cuda, cpu, atol=1e-3)
    calibrated = {"model": str(family / "a"), "calibration": {"statistics": str(files["cuda"])}}
    models = [calibrated, str(family / "b")]
    assert_same_merge(Recipe.parse({"merge_method": "regmean", "base_model": str(family / "base"), "models": models}))


def test_refits_agree(family, tmp_path):
    manifest = save_clips(tmp_path / "audio.jsonl", [""] * 2)
    teachers = [{"model": str(family / name), "audio": str(manifest), "language": "fr"} for name in "ab"]
    models = [{"model": str(family / name), "parameters": {"weight": 1}} for name in "ab"]
    recipe = Recipe.parse({"merge_method": "linear", "models": models, "refit": {"teachers": teachers}})
    name = "model.encoder.layers.1.fc2.weight"  # A near-tie in a transcript could part the decoders.
    with (
        FileMerge(recipe, ModelLoader(), "cpu").built() as (cpu, _),
        FileMerge(recipe, ModelLoader(), "cuda").built() as (cuda, _),
    ):
        assert torch.allclose(cuda.read(name).cpu(), cpu.read(name), atol=1e-2)


def test_transcripts_agree_and_half_precision_comes_close(listeners):
    gpu, exact = listeners["cuda"], listeners["cpu"].hear()
    assert gpu.hear() == exact
    [half] = gpu.evaluator.proxies(gpu.prepared)
    screened = gpu.evaluator.screen(gpu.prepared, [()] * len(exact), half)
    assert half.name == "float16"
    assert sum(a == b for a, b in zip(screened, exact, strict=True)) >= len(exact) / 2
