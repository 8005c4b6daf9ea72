"""Seconds and peak device memory of each kind of work, for random weights of whisper-large's shape.

    python -m experiments.gpu.large FOLDER RESULT.json

FOLDER gets a base and three parents in float16, 12 GB in all. The audio is the demo's. Random weights never end a
transcript, so each clip is decoded to the token limit. It needs neither Ray nor Optuna.
"""

import argparse
import gc
import os
import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import save_file
from transformers import WhisperConfig, WhisperFeatureExtractor, WhisperForConditionalGeneration

import evomerge
from evomerge.building.from_files import FileMerge
from evomerge.checkpoints.loader import ModelLoader
from evomerge.evaluation.evaluator import EvaluatorOptions, SupportsProxies, open_evaluator
from evomerge.evaluation.pieces import transcribe
from evomerge.merging.engine import MergeEngine
from evomerge.recipes.recipe import Recipe
from evomerge.speech.audio import Waveform, read_audio
from evomerge.speech.formats import read_data
from experiments.speed.records import write_result

_SIZES = {"layers": 32, "ffn_dim": 5120, "attention_heads": 20}
_PARENTS, _CLIPS, _TOKENS = "abc", 32, 32
_MANIFESTS = sorted((Path(evomerge.__file__).parent / "demo_data").glob("*/*.jsonl"))
_METHODS = {"linear": {}, "task_arithmetic": {}, "ties": {"density": 0.2}, "dare_ties": {"density": 0.5}}

Measure = Callable[[str, Callable[[], object]], None]


def _save_family(folder: Path) -> None:
    files = Path(snapshot_download("openai/whisper-tiny", allow_patterns=["*.json", "merges.txt"]))
    sizes = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in _SIZES.items()}
    config = WhisperConfig.from_pretrained(files, d_model=1280, **sizes)
    torch.manual_seed(0)
    with torch.device("cuda"):
        tensors = WhisperForConditionalGeneration(config).model.state_dict(prefix="model.")
    for name in ("base", *_PARENTS):
        own = {key: (value + 1e-3 * torch.randn_like(value)).half().cpu() for key, value in tensors.items()}
        own["model.decoder.embed_tokens.weight"][config.eos_token_id :] = 0  # Or it would say timestamps.
        shutil.copytree(files, folder / name, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
        config.save_pretrained(folder / name)
        save_file(own, folder / name / "model.safetensors", metadata={"format": "pt"})


def _decoding(folder: Path, audio: list[Waveform], measure: Measure) -> None:
    base = ModelLoader()(str(folder / "base"))
    evaluator = open_evaluator(base, EvaluatorOptions(max_new_tokens=_TOKENS), "cuda")
    assert isinstance(evaluator, SupportsProxies)
    measure("load", partial(evaluator.load, base))
    # Other clips for each pass, since the encoder's outputs are kept.
    first, second = ([evaluator.prepare(clip[skipped:], "en") for clip in audio] for skipped in (0, 160))
    for name, proxy in {"float32": None, "float16": evaluator.proxies(first)[0]}.items():
        measure(f"decoding, {name}, first pass", partial(transcribe, evaluator, first, proxy=proxy))
        measure(f"decoding, {name}", partial(transcribe, evaluator, second, proxy=proxy))


def _generating(folder: Path, audio: list[Waveform], measure: Measure) -> None:
    extractor = WhisperFeatureExtractor.from_pretrained(folder / "base")
    features = extractor(audio, sampling_rate=16000, return_tensors="pt").input_features
    for name in ("float32", "float16"):
        model = WhisperForConditionalGeneration.from_pretrained(folder / "base", dtype=name).to("cuda")
        generate = partial(model.generate, features.to("cuda", model.dtype), language="en", max_new_tokens=_TOKENS)
        generate()
        measure(f"Transformers' generate, {name}", generate)
        del model, generate


def _building(folder: Path, measure: Measure) -> None:
    base, load = str(folder / "base"), ModelLoader()
    models = [str(folder / name) for name in _PARENTS]
    evaluator = open_evaluator(load(base), EvaluatorOptions(), "cuda")
    evaluator.load(load(base))
    engine = MergeEngine(load, device="cuda")
    for method, own in _METHODS.items():
        content = {"merge_method": method, "base_model": base, "models": models, "parameters": {"weight": 0.3, **own}}
        candidate = engine.build(Recipe.parse(content))
        _ = candidate.fingerprint  # The parents are hashed once in a search.
        measure(f"a candidate, {method}", partial(evaluator.load, candidate))


def _fitting(folder: Path, measure: Measure) -> None:
    def build(content: dict[str, Any]) -> None:
        with FileMerge(Recipe.parse({**content, "base_model": str(folder / "base")}), ModelLoader(), "cuda").built():
            pass

    audio = {"audio": [str(manifest) for manifest in _MANIFESTS[:2]], "language": "en"}
    models = [str(folder / name) for name in _PARENTS]
    calibrated = [{"model": models[0], "calibration": audio}, *models[1:]]
    measure("calibration of one parent, 16 clips", partial(build, {"merge_method": "regmean", "models": calibrated}))
    summed = {"merge_method": "task_arithmetic", "models": models, "parameters": {"weight": 0.3}}
    teachers = [{"model": model, **audio} for model in models]
    measure("a refit, 3 teachers of 16 clips", partial(build, {**summed, "refit": {"teachers": teachers}}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("result", type=Path)
    parser.add_argument("--only", nargs="+", choices=["decoding", "generating", "building", "fitting"])
    arguments = parser.parse_args()
    os.environ["EVOMERGE_CACHE_GB"] = "0"
    folder = arguments.folder.resolve()
    result: dict[str, Any] = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}

    def measure(name: str, work: Callable[[], object]) -> None:
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        started = time.perf_counter()
        work()
        torch.cuda.synchronize()
        seconds = time.perf_counter() - started
        result[name] = {"seconds": round(seconds, 2), "peak GB": round(torch.cuda.max_memory_allocated() / 1e9, 1)}
        print(name, result[name], flush=True)
        write_result(arguments.result, result)

    if not (folder / _PARENTS[-1] / "model.safetensors").exists():
        _save_family(folder)
    audio = [read_audio(one, 16000) for manifest in _MANIFESTS for one in read_data(manifest, "en")][:_CLIPS]
    parts = {
        "decoding": partial(_decoding, folder, audio),
        "generating": partial(_generating, folder, audio),
        "building": partial(_building, folder),
        "fitting": partial(_fitting, folder),
    }
    for name in arguments.only or parts:
        parts[name](measure)


if __name__ == "__main__":
    main()
