"""What a card of 24 GB would hold and be sent for a model of large-v3's shape, counted on the hollow stand-in.

    python -m experiments.gpu.budget FOLDER RESULT.json

It runs `evaluate`, and a search over ten adapters with the local pool. The stand-in computes nothing, so no transcript
differs from another. FOLDER is a new one, and gets 14 GB.
"""

import argparse
import os
from collections import Counter
from pathlib import Path

import soundfile
import torch

import evomerge
from evomerge.study.space import BASE
from evomerge.workers.worker import Worker
from experiments.corpus.studies import write_manifest, write_study
from experiments.gpu import stand_in
from experiments.gpu.check import save_models, sounds
from experiments.speed.records import write_result

_TOKENS = 4


def save_clips(manifest: Path, count: int, seed: int) -> str:
    rows = [{"audio_filepath": f"{manifest.stem}-{index}.wav", "text": "a b"} for index in range(count)]
    write_manifest(manifest, rows)
    for row, sound in zip(rows, sounds(count, seed), strict=True):
        soundfile.write(manifest.parent / row["audio_filepath"], sound, 16000)
    return str(manifest)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("result", type=Path)
    parser.add_argument("--clips", type=int, default=8, help="in each dev set, of which half is for calibration")
    parser.add_argument("--trials", type=int, default=3)
    args = parser.parse_args()
    folder, adapters = args.folder.resolve(), [f"a{index}" for index in range(10)]
    os.environ["EVOMERGE_CACHE_GB"] = "0"
    stand_in.install(hollow=True)
    save_models(folder, "large-v3", adapters, ())

    with stand_in.counting() as evaluating:
        evomerge.evaluate(folder / BASE, save_clips(folder / "set.jsonl", 32, 0), language="en", max_new_tokens=_TOKENS)
    peaks, uploads = Counter(evaluate=evaluating["peak"]), []
    print(peaks, flush=True)
    torch.cuda.reset_peak_memory_stats()
    load = Worker.load

    def counted_load(worker: Worker, recipe: evomerge.Recipe) -> None:
        before = stand_in.counts["bytes_up"]
        try:
            load(worker, recipe)
        finally:  # A trial that is discarded has been sent too.
            if sent := stand_in.counts["bytes_up"] - before:
                method = next(iter(recipe.blocks().values())).strategy.name
                uploads.append({"candidate": method + ", refitted" * bool(recipe.refit), "GB": round(sent / 1e9, 2)})
                print(uploads[-1], flush=True)

    def watch(progress: evomerge.Progress) -> None:
        stage = next((word for word in ("calibrating", "refitting") if progress.activity.startswith(word)), "the rest")
        peaks[stages[-1]] = max(peaks[stages[-1]], torch.cuda.max_memory_allocated())
        torch.cuda.reset_peak_memory_stats()
        if stage != stages[-1]:
            print(peaks, progress.activity, flush=True)
        stages.append(stage)

    stages = ["the rest"]
    Worker.load = counted_load
    domains = {
        name: {"dev": save_clips(folder / f"{name}.jsonl", args.clips, seed), "language": "en"}
        for seed, name in enumerate(adapters, 1)
    }
    study = {"base_model": BASE, "models": {name: name for name in adapters}, "domains": domains}
    write_study(folder, study | {"evaluator": {"max_new_tokens": _TOKENS}, "baselines": [BASE]})
    summary = evomerge.search(
        folder / "study.yaml", folder / "run", trials=args.trials, pool="local", on_progress=watch
    )
    result = {
        "card GB": round(stand_in.card.memory / 1e9, 1),
        "peak GB": {name: round(peak / 1e9, 1) for name, peak in peaks.items()},
        "uploads": uploads,
        "trials": summary.trials,
        "notes": summary.notes,
    }
    write_result(args.result, result)


if __name__ == "__main__":
    main()
