"""What a search pays to build a candidate from three dense whisper-tiny parents, beside mergekit's in-memory API.

THP_MEM_ALLOC_ENABLE=1 python -m experiments.merging.candidates FOLDER RESULT.json [--methods ties ...]

Every candidate has new parameters. Ours is planned, validated and copied into a model's memory, as in a worker.
"""

import argparse
import random
from collections.abc import Callable
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import torch
from mergekit.merge_methods.api import merge_state_dicts
from safetensors.torch import load_file

from evomerge.checkpoints.loader import ModelLoader
from evomerge.merging.engine import MergeEngine
from evomerge.merging.validation import Inspected
from evomerge.recipes.recipe import Recipe
from evomerge.strategies.registry import find_strategy
from evomerge.workers.resources import MEMO_BYTES
from experiments.merging.commands import recipe
from experiments.merging.parents import of_hub_model
from experiments.speed.records import processor, write_result


def drawn(method: str, files: list[Path], seed: int) -> dict[str, Any]:
    """A point of the search's ranges. What has precomputed results for each value stays as it is."""
    content, draw = recipe(method, files), random.Random(seed)
    for parameter in find_strategy(method).parameters:
        if parameter.search and not parameter.search.steps:
            for entry in content["models"] if parameter.per_model else [content]:
                entry.setdefault("parameters", {})[parameter.name] = parameter.search.at(draw.uniform(0.2, 0.8), 3)
    return content


def seconds(build: Callable[[int], object], count: int) -> list[float]:
    times = []
    for seed in range(count):
        started = perf_counter()
        build(seed)
        times.append(round(perf_counter() - started, 3))
    return times


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the parents")
    parser.add_argument("result", type=Path)
    parser.add_argument("--methods", nargs="+", default=["ties"])
    args = parser.parse_args()
    files = list(of_hub_model("tiny", 3, args.folder.resolve()))
    held = {str(file): {name: tensor.clone() for name, tensor in load_file(file).items()} for file in files}
    model, load = {name: tensor.clone() for name, tensor in held[str(files[0])].items()}, ModelLoader()

    def theirs(seed: int) -> dict[str, torch.Tensor]:
        content = drawn("ties", files, seed)
        own = {key: {e["model"]: e["parameters"][key] for e in content["models"]} for key in ("weight", "density")}
        return merge_state_dicts(held, "ties", base=str(files[0]), parameters={**content["parameters"], **own})

    def ours(method: str, count: int) -> dict[str, float]:
        engine = MergeEngine(load, memo_bytes=MEMO_BYTES)

        def build(seed: int) -> None:
            merged = Inspected(engine.build(Recipe.parse(drawn(method, files, seed))))
            for name, tensor in model.items():
                merged.identity(name)
                tensor.copy_(merged.read(name))

        first, *later = seconds(build, count)
        return {"first": first, "median": median(later), "slowest": max(later)}

    result: dict[str, Any] = {"processor": processor(), "threads": torch.get_num_threads()}
    result["mergekit ties"] = seconds(theirs, 3)
    for method in args.methods:
        result[method] = ours(method, 22 if method == "ties" else 4)
        print(method, result[method], flush=True)
    print("mergekit", result["mergekit ties"])
    write_result(args.result, result)


if __name__ == "__main__":
    main()
