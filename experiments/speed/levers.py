"""What each way of scoring costs on one worker, per utterance, as the levers are added one by one.

    THP_MEM_ALLOC_ENABLE=1 python -m experiments.speed.levers STUDY RESULT.json [--device cuda]

The variable gives huge pages, as a search's workers have them.
The candidates lie one step of the sampler from TIES. Building them is timed apart. Needs neither Ray nor Optuna.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch

from evomerge.evaluation.evaluator import in_batches, open_evaluator
from evomerge.scoring.subsets import Samples
from evomerge.study.loaded import LoadedStudy
from evomerge.study.space import BASE, REFERENCE, Continuous, Point
from evomerge_evaluators.whisper import Fidelity
from experiments.speed.records import processor, write_result

CANDIDATES, STEP = 3, 0.15


def neighbours(loaded: LoadedStudy, start: Point, stage: str) -> list[Point]:
    generator = np.random.default_rng(0)
    moved = [d.name for d in loaded.space.dimensions if isinstance(d, Continuous) and d.stage == stage]
    return [
        {**start, **{name: float(np.clip(generator.normal(start[name], STEP), 0, 1)) for name in moved}}
        for _ in range(CANDIDATES)
    ]


def measure(
    loaded: LoadedStudy, clips: Sequence[Any], points: Sequence[Point], drafted: bool, way: Fidelity | None
) -> tuple[dict[str, float], list[str]]:
    """The first point is the incumbent, which is not timed. The evaluator is new, so that it has nothing kept."""
    evaluator = open_evaluator(
        loaded.checkpoints.get(REFERENCE, loaded.checkpoints[BASE]), loaded.settings.evaluator, loaded.device
    )
    drafts, texts, building, decoding = [()] * len(clips), [], 0.0, 0.0
    for index, point in enumerate(points):
        started = perf_counter()
        evaluator.load(loaded.engine.build(loaded.space.recipe(point)))
        built, heard = perf_counter(), []
        for batch in zip(*(in_batches(items, evaluator.batch_size) for items in (clips, drafts)), strict=True):
            heard += evaluator.screen(*batch, way) if way else evaluator.transcribe(*batch)
        if index:
            building, decoding = building + built - started, decoding + perf_counter() - built
            texts += [transcript.text for transcript in heard]
        elif drafted:
            drafts = [transcript.tokens for transcript in heard]
    return {"seconds_per_utterance": decoding / len(texts), "seconds_per_build": building / CANDIDATES}, texts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", type=Path)
    parser.add_argument("result", type=Path)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    torch.set_num_threads(1)
    loaded = LoadedStudy(args.study, {}, args.device)
    dev = loaded.data["dev"]
    [sample, *_] = Samples({name: data.lengths for name, data in dev.items()}, 32, 0).for_round(0)
    clips = [dev[name].prepare(index) for name, index in sample.keys]
    start = next((start.point for start in loaded.space.starts if start.label == "ties"), None)
    proxies = loaded.evaluator.proxies(clips)[::-1]
    if not (start and proxies):
        parser.error("the study needs `ties` among its methods, and a model that decodes by plain arg-max")
    apart, alike = ([start, *neighbours(loaded, start, stage)] for stage in ("encoder", "decoder"))

    ways = {
        "greedy decoding": (False, None),
        "drafts": (True, None),
        "runaways stopped": (True, Fidelity(torch.float32)),
    }
    ways |= {proxy.name: (True, proxy) for proxy in proxies}
    result: dict[str, Any] = {"processor": torch.cuda.get_device_name() if loaded.device == "cuda" else processor()}
    exact = None
    for name, way in ways.items():
        result[name], texts = measure(loaded, clips, apart, *way)
        exact = exact or texts
        result[name]["same_text"] = float(np.mean([a == b for a, b in zip(texts, exact, strict=True)]))
        print(name, result[name], flush=True)
    result["shared encoder"], _ = measure(loaded, clips, alike, True, proxies[-1])
    print("shared encoder", result["shared encoder"])
    write_result(args.result, result)


if __name__ == "__main__":
    main()
