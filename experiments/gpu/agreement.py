"""Does CUDA give what the CPU gives, and the same bits each time?

    python -m experiments.gpu.agreement STUDY RESULT.json

It builds RegMean of the study's models, with a refit, on both devices, and decodes the dev sets with each. Every other
method is built at the centre of its search range. It needs neither Ray nor Optuna.
"""

import argparse
import os
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from evomerge.building.from_files import FileMerge
from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.loader import ModelLoader
from evomerge.config.documents import read_yaml
from evomerge.evaluation.counts import pool
from evomerge.evaluation.evaluator import Evaluator, EvaluatorOptions, SupportsProxies, Transcript, open_evaluator
from evomerge.evaluation.normalizers import plain
from evomerge.evaluation.pieces import transcribe
from evomerge.evaluation.speech_set import SpeechSet
from evomerge.merging.engine import MergeEngine
from evomerge.recipes.recipe import Recipe
from evomerge.strategies.registry import all_strategies
from evomerge.study.space import BASE, SpaceOptions
from evomerge_search_spaces.per_module import PerModuleSpace
from experiments.speed.records import write_result

_BUILDS = ("cpu", "cuda", "cuda again")


def _weights(model: Checkpoint) -> dict[str, torch.Tensor]:
    return {name: model.read(name).cpu() for name in model.tensors}


def _compared(cpu: dict[str, torch.Tensor], cuda: dict[str, torch.Tensor], again: dict[str, torch.Tensor]) -> dict:
    return {
        "largest difference from the CPU": max(float((cpu[name] - cuda[name]).abs().max()) for name in cpu),
        "the same bits twice": all(torch.equal(cuda[name], again[name]) for name in cuda),
    }


def _methods(paths: dict[str, str], load: ModelLoader) -> Iterator[tuple[str, dict]]:
    parents = [name for name in paths if name != BASE]
    for method in all_strategies():
        space = PerModuleSpace(SpaceOptions(methods=[method.name]), parents[: method.model_count])
        recipe = space.recipe(space.starts[0].point).renamed(lambda name, _: paths[name])
        builds = [_weights(MergeEngine(load, device=build.split()[0]).build(recipe)) for build in _BUILDS]
        yield method.name, _compared(*builds)


def _refitted(study: dict[str, Any], paths: dict[str, str], folder: Path) -> Recipe:
    audio = {
        name: {"audio": str(folder / domain["dev"]), "language": domain["language"]}
        for name, domain in study["domains"].items()
        if name in paths
    }
    models = [{"model": paths[name], "calibration": own} for name, own in audio.items()]
    teachers = [{"model": paths[name], "clips": 16, **own} for name, own in audio.items()]
    content = {"merge_method": "regmean", "base_model": paths[BASE], "models": models}
    return Recipe.parse({**content, "refit": {"teachers": teachers}})


def _decoded(evaluator: Evaluator, sets: list[SpeechSet], half: bool) -> tuple[list[list[Transcript]], float]:
    prepared = [[data.prepare(index) for index in range(len(data))] for data in sets]
    assert isinstance(evaluator, SupportsProxies)
    proxy = evaluator.proxies(prepared[0])[0] if half else None
    started = time.perf_counter()
    transcripts = [transcribe(evaluator, clips, proxy=proxy) for clips in prepared]
    return transcripts, time.perf_counter() - started


def _decoding(study: dict[str, Any], folder: Path, base: Checkpoint, models: dict[str, Checkpoint]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    texts = {}
    for way in ("cpu", "cuda", "cuda float16"):
        device = way.split()[0]
        evaluator = open_evaluator(base, EvaluatorOptions.parse(study["evaluator"]), device)
        evaluator.load(models[device])
        sets = [SpeechSet(folder / one["dev"], one["language"], evaluator, plain) for one in study["domains"].values()]
        transcripts, seconds = _decoded(evaluator, sets, half=way.endswith("16"))
        texts[way] = [transcript.text for own in transcripts for transcript in own]
        scores = [map(data.score, range(len(data)), own) for data, own in zip(sets, transcripts, strict=True)]
        found[way] = {
            "mean WER": round(fmean(pool(own, "wer").rate for own in scores), 5),
            "clips": len(texts[way]),
            "as on the CPU": sum(map(str.__eq__, texts[way], texts["cpu"])),
            "seconds": round(seconds, 1),
        }
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Path)
    parser.add_argument("result", type=Path)
    arguments = parser.parse_args()
    os.environ["EVOMERGE_CACHE_GB"] = "0"
    study, folder = read_yaml(arguments.study), arguments.study.resolve().parent
    paths = {BASE: study["base_model"]} | {name: str(folder / path) for name, path in study["models"].items()}
    load = ModelLoader(paths[BASE])
    result: dict[str, Any] = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}

    recipe = _refitted(study, paths, folder)
    with (
        FileMerge(recipe, load, "cpu").built() as (cpu, _),
        FileMerge(recipe, load, "cuda").built() as (cuda, _),
        FileMerge(recipe, load, "cuda").built() as (again, _),
    ):
        result["regmean, refitted"] = _compared(*map(_weights, (cpu, cuda, again)))
        result["one model"] = _decoding(study, folder, load(paths[BASE]), {"cpu": cpu, "cuda": cpu})
        result["each device's own"] = _decoding(study, folder, load(paths[BASE]), {"cpu": cpu, "cuda": cuda})
    write_result(arguments.result, result)
    for name, compared in _methods(paths, load):
        result[name] = compared
        write_result(arguments.result, result)


if __name__ == "__main__":
    main()
