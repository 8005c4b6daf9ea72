"""Everything that a borrowed GPU can tell, in one JSON file. It needs no network, Ray or Optuna.

    make gpu-check

It compares CUDA with the CPU on a small model. Then it gives the seconds and the peak GPU memory of each kind of work
that a worker does, for random weights of large-v3's shape, on synthetic audio. Its models take 17 GB of temporary disk.
"""

import argparse
import gc
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

from evomerge.calibration.audio import PreparedAudio
from evomerge.calibration.settings import Refit
from evomerge.calibration.statistics import Statistics
from evomerge.checkpoints.loader import ModelLoader
from evomerge.evaluation.evaluator import EvaluatorOptions, SupportsProxies, open_evaluator
from evomerge.evaluation.pieces import transcribe
from evomerge.merging.directions import Regression
from evomerge.recipes.recipe import Recipe
from evomerge.study.space import BASE, SpaceOptions
from evomerge.tensors.device import free_bytes
from evomerge.workers.tasks import Correct, Solve
from evomerge.workers.worker import Worker, WorkerConfig
from evomerge_search_spaces.per_module import USUAL_METHODS, PerModuleSpace
from experiments.large.random_models import SHAPES, save_adapter, save_fine_tune, save_whisper
from experiments.speed.records import write_result

_RANK, _TOKENS, _STEPS, _RATE = 16, 32, 8, 16000
_FULL = ["full0", "full1", "full2"]

Measure = Callable[[str, Callable[[], Any]], Any]


def save_models(folder: Path, shape: str, adapters: Sequence[str], full: Sequence[str]) -> None:
    torch.manual_seed(0)
    save_whisper(folder / BASE, shape, "cuda")
    base = ModelLoader()(str(folder / BASE))
    for name in adapters:
        save_adapter(base, str(folder / BASE), _RANK, folder / name)
    for name in full:
        save_fine_tune(base, folder / name, "cuda")


def sounds(count: int, seed: int) -> list[np.ndarray]:
    """Noises of three to eight seconds."""
    generator = np.random.default_rng(seed)
    return [generator.normal(0, 0.1, generator.integers(3, 9) * _RATE).astype(np.float32) for _ in range(count)]


class Bench:
    """One worker as a search would have it, on the models in a folder."""

    def __init__(self, folder: Path, adapters: Sequence[str], clips: int, device: str) -> None:
        load = ModelLoader(str(folder / BASE))
        models = {name: load(str(folder / name)) for name in (BASE, *adapters, *_FULL)}
        self._adapters = adapters
        self._files = {name: folder / f"{name}-{device}.safetensors" for name in ("directions", "corrections")}
        self.evaluator = open_evaluator(models[BASE], EvaluatorOptions(max_new_tokens=_TOKENS), device)
        statistics = dict.fromkeys(adapters, Statistics(self._files["directions"]))
        config = WorkerConfig(models, statistics, self.evaluator, device)
        config = replace(config, indispensable=[recipe for _, *recipes in self.candidates() for recipe in recipes])
        self.worker = Worker(config, config.machine(torch.get_num_threads(), free_bytes("cpu"), 1).share(1))
        self._audio = {name: PreparedAudio(self.prepared(clips, seed), []) for seed, name in enumerate(adapters, 10)}
        self._regmean = self._recipes("regmean", adapters)[0]
        for model in models.values():
            _ = model.fingerprint  # A search hashes its parents before any worker starts.

    def prepared(self, count: int, seed: int) -> list[Any]:
        return [self.evaluator.prepare(sound, "en") for sound in sounds(count, seed)]

    def calibrate(self) -> None:
        regression = Regression.of(self._regmean.blocks()["encoder"])
        assert regression
        Solve(model="", regression=regression, audio=self._audio, writes=self._files["directions"]).run(self.worker)

    def refit(self) -> Recipe:
        refit = Refit.parse({"teachers": [{"model": name, "audio": "noise"} for name in self._audio], "steps": _STEPS})
        path = self._files["corrections"]
        task = Correct(model="", recipe=self._regmean.with_refit(refit), audio=list(self._audio.values()), writes=path)
        task.run(self.worker)
        return self._regmean.with_refit(refit.model_copy(update={"corrections": str(path)}))

    def candidates(self) -> Iterator[tuple[str, Recipe, Recipe]]:
        """Two of each default method. regmean has directions only for the adapters."""
        for method in USUAL_METHODS:
            for kind, parents in {"adapters": self._adapters, "full fine-tunes": _FULL}.items():
                if method != "regmean" or kind == "adapters":
                    chosen = parents[: 2 if method == "slerp" else None]
                    yield f"{method} of {len(chosen)} {kind}", *self._recipes(method, chosen)

    def _recipes(self, method: str, parents: Sequence[str]) -> tuple[Recipe, Recipe]:
        space = PerModuleSpace(SpaceOptions(methods=[method]).keeping((), solved_once=True), parents, parents)
        centre = space.starts[0].point
        near = {name: 0.55 if isinstance(value, float) else value for name, value in centre.items()}
        first, second = (space.recipe(point).model_copy(update={"format": 3}) for point in (centre, near))
        return first, second


# Calibration and distillation would take bfloat16 on some processors, and float32 on the GPU.
@patch("torch.cpu._is_avx512_bf16_supported", lambda: False)
def agreement(folder: Path) -> dict[str, Any]:
    """The largest difference of a weight, and how many transcripts are the same."""
    save_models(folder, "small", adapters := ["a0", "a1", "a2"], _FULL)
    benches = [Bench(folder, adapters, 2, device) for device in ("cpu", "cuda")]

    def difference(recipes: Sequence[Recipe]) -> float:
        cpu, cuda = (bench.worker.engine.build(recipe) for bench, recipe in zip(benches, recipes, strict=True))
        return max(float((cpu.read(name).float() - cuda.read(name).cpu()).abs().max()) for name in cpu.tensors)

    for bench in benches:
        bench.calibrate()
    found: dict[str, Any] = {name: difference([recipe] * 2) for name, recipe, _ in benches[0].candidates()}
    found["the refit"] = difference([bench.refit() for bench in benches])
    for beams in (1, 3):
        base, options = benches[0].worker.checkpoints[BASE], EvaluatorOptions(max_new_tokens=8, beam_size=beams)
        texts = []
        for evaluator in (open_evaluator(base, options, device) for device in ("cpu", "cuda")):
            evaluator.load(base)
            texts.append(transcribe(evaluator, benches[0].prepared(4, 0)))
        found[f"same transcripts of 4, with {beams} beams"] = sum(a == b for a, b in zip(*texts, strict=True))
    return found


def our_work(folder: Path, adapters: Sequence[str], clips: int, measure: Measure) -> dict[str, list[list[int]]]:
    """Returns the base's tokens in each precision."""
    bench = Bench(folder, adapters, clips, "cuda")
    evaluator, tokens = bench.evaluator, {}
    assert isinstance(evaluator, SupportsProxies)
    evaluator.load(bench.worker.checkpoints[BASE])
    # Other clips for each pass, since the encoder's outputs are kept.
    warming, timed = (bench.prepared(4 * clips, seed) for seed in (0, 1))
    for name, proxy in {"float32": None, "float16": evaluator.proxies(timed)[0]}.items():
        transcribe(evaluator, warming, proxy=proxy)
        transcripts = measure(f"decoding in {name}", partial(transcribe, evaluator, timed, proxy=proxy))
        tokens[name] = [list(one.tokens) for one in transcripts]
    measure(f"calibration of {len(adapters)} adapters", bench.calibrate)
    for name, first, second in bench.candidates():
        measure(f"{name}, first", partial(bench.worker.load, first))
        measure(name, partial(bench.worker.load, second))
    measure(f"the refit, with {len(adapters)} teachers and {_STEPS} steps", bench.refit)
    return tokens


def stock_work(folder: Path, clips: int, measure: Measure) -> dict[str, list[list[int]]]:
    """At several batch sizes, as far as memory holds them."""
    extractor, tokens = WhisperFeatureExtractor.from_pretrained(folder / BASE), {}
    features = extractor(sounds(4 * clips, 1), sampling_rate=_RATE, return_tensors="pt").input_features

    def generate(model: Any, size: int) -> list[list[int]]:
        batches = features.to("cuda", model.dtype).split(size)
        return [row for one in batches for row in model.generate(one, language="en", max_new_tokens=_TOKENS).tolist()]

    for name in ("float32", "float16"):
        model = WhisperForConditionalGeneration.from_pretrained(folder / BASE, dtype=name).to("cuda")
        generate(model, clips)
        for size in (clips, 2 * clips, 4 * clips):
            found = measure(f"generate in {name}, batches of {size}", partial(generate, model, size))
            tokens[name] = found or tokens[name]
        del model
    return tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("result", type=Path)
    parser.add_argument("--shape", choices=SHAPES, default="large-v3")
    parser.add_argument("--adapters", type=int, default=10)
    parser.add_argument("--clips", type=int, default=8, help="for each parent; four times as many are decoded")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA device")
    os.environ["EVOMERGE_CACHE_GB"] = "0"
    result: dict[str, Any] = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "shape": args.shape}

    def measure(name: str, work: Callable[[], Any]) -> Any:
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        started, outcome = time.perf_counter(), None
        try:
            outcome = work()
            torch.cuda.synchronize()
            result[name] = {"seconds": round(time.perf_counter() - started, 2)}
        except torch.OutOfMemoryError:
            result[name] = {"out of memory": True}
        result[name]["peak GB"] = round(torch.cuda.max_memory_allocated() / 1e9, 2)
        print(name, result[name], flush=True)
        write_result(args.result, result)  # After each, in case the machine is taken back.
        return outcome

    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        result["agreement with the CPU"] = agreement(Path(small))
        adapters = [f"a{index}" for index in range(args.adapters)]
        save_models(Path(large), args.shape, adapters, _FULL)
        ours = our_work(Path(large), adapters, args.clips, measure)
        theirs = stock_work(Path(large), args.clips, measure)
    same = {name: sum(a == b for a, b in zip(ours[name], theirs[name], strict=True)) for name in ours}
    write_result(args.result, result | {f"transcripts as generate's, of {4 * args.clips}": same})


if __name__ == "__main__":
    main()
