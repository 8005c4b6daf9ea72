"""Run one search from a cold cache, and record its course, its memory and its results.

    python -m experiments.speed.timed_search STUDY OUT RESULT.json --set search.seed=1

Times are counted from before the searching process starts. Memory is the proportional set size of all its processes
together, which counts a shared page once, and the system's file cache not at all.
Each step of the course has its own peak. Linux only.
"""

import argparse
import math
import os
import shutil
import signal
import time
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from functools import reduce
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import psutil
from ruamel.yaml import YAML

from experiments.corpus.studies import read_study, write_study
from experiments.speed.records import processor, write_result

INTERVAL = 2.0
"""Reading the sizes takes some hundredths of a second, from the cores that the search needs."""


def search(out: Path, started: float, dev_only: float | None, final_cache: Path | None) -> dict[str, Any]:
    os.environ["EVOMERGE_HOME"] = str(out / "home")
    import evomerge
    from evomerge.searching.trials import TrialLog

    course: list[dict[str, Any]] = []
    stopping = False

    def watch(progress: evomerge.Progress) -> None:
        nonlocal stopping
        if course and course[-1]["winner_fixed"] and course[-1]["activity"] == progress.activity:
            return
        is_fixed = bool(course and course[-1]["winner_fixed"])
        keys = "trials", "best", "estimate", "activity", "has_model", "winner_fixed"
        state = {key: getattr(progress, key) for key in keys}
        if not course or not state.items() <= course[-1].items():
            course.append({"seconds": round(time.time() - started, 1), **state})
            course[-1]["seconds_left"] = progress.seconds_left and round(progress.seconds_left)
            print(*course[-1].values(), flush=True)
        if dev_only and not stopping and (progress.winner_fixed or time.time() > started + 60 * dev_only):
            stopping = True
            signal.raise_signal(signal.SIGINT)
        elif progress.winner_fixed and not is_fixed and final_cache and final_cache.exists():
            shutil.copytree(final_cache, out / "home" / "cache", dirs_exist_ok=True)

    try:
        summary = evomerge.search(out / "study.yaml", out / "run", on_progress=watch)
    except evomerge.SearchInterrupted as interruption:
        if not dev_only:
            raise
        summary = interruption.summary
    if final_cache:
        shutil.copytree(out / "home" / "cache", final_cache, dirs_exist_ok=True)
    trials = [
        {"label": t.candidate.label, "utterances": t.outcome.utterances, "value": round(t.outcome.value, 4)}
        for t in TrialLog(out / "run" / "study.db").trials
        if t.outcome
    ]
    return {"summary": summary and summary.model_dump(exclude={"examples"}), "course": course, "trials": trials}


def gigabytes() -> float:
    total = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return round(total / 1e9, 2)


def stored_gigabytes(folder: Path) -> float:
    return round(sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 1e9, 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", type=Path)
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("result", type=Path)
    parser.add_argument("--set", action="append", default=[], metavar="KEY.KEY=YAML", help="change the study")
    stop = "stop once the winner is fixed, or after so many minutes"
    parser.add_argument("--dev-only", nargs="?", type=float, const=math.inf, metavar="MINUTES", help=stop)
    parser.add_argument("--warm-cache", type=Path, help="a cache to start from, where times do not matter")
    parser.add_argument("--final-cache", type=Path, help="a cache that runs share, once their winner is fixed")
    args = parser.parse_args()
    if args.out.exists():
        parser.error(f"{args.out} exists; name a new folder")
    study = read_study(args.study)
    for change in args.set:
        place, _, value = change.partition("=")
        *sections, key = place.split(".")
        reduce(lambda section, name: section.setdefault(name, {}), sections, study)[key] = YAML(typ="safe").load(value)
    args.out.mkdir(parents=True)
    write_study(args.out, study)
    if args.warm_cache:
        shutil.copytree(args.warm_cache, args.out / "home" / "cache")

    started, load = time.time(), []
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        job = process.submit(search, args.out, started, args.dev_only, args.final_cache)
        psutil.cpu_percent()
        while wait([job], INTERVAL).not_done:
            load.append((time.time() - started, gigabytes(), psutil.cpu_percent()))
    result = job.result()
    course = result["course"]
    for step, end in zip(course, [*(step["seconds"] for step in course[1:]), math.inf], strict=True):
        sizes = [size for seconds, size, _ in load if step["seconds"] - INTERVAL <= seconds <= end]
        step["gigabytes"] = max(sizes, default=None)
    fixed = next((step for step in course if step["winner_fixed"]), course[-1])["seconds"]
    busy = [percent for seconds, _, percent in load if seconds <= fixed]
    about = {
        "processor": processor(),
        "changes": args.set,
        "cache": "warm" if args.warm_cache else "cold",
        "final_scoring": "none" if args.dev_only else "shared cache" if args.final_cache else "own cache",
        "seconds": round(time.time() - started),
        "seconds_to_winner": round(fixed),
        "peak_gigabytes": max(sample[1] for sample in load),
        "stored_gigabytes": {part: stored_gigabytes(args.out / part) for part in ("run", "run/best", "home")},
        "busy_percent": round(sum(busy) / len(busy)),
    }
    write_result(args.result, about | result)
    print(about)


if __name__ == "__main__":
    main()
