"""How busy a search keeps 16 actors on four nodes, and what a trial costs the driver as they add up.

python -m experiments.cluster.scaling speed-up RESULT.json [--trials 100] [--batch-sizes 8 2]
python -m experiments.cluster.scaling driver RESULT.json [--trials 2050]
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import evomerge
from evomerge.searching.trials import TrialLog
from experiments.cluster.loopback import Cluster
from experiments.cluster.sleeper import write_study
from experiments.speed.records import processor, write_result

NODES, ACTORS = 4, 16
_WINDOW = 50


def speed_up(folder: Path, cluster: Cluster, trials: int, batch_size: int) -> dict[str, Any]:
    """From when the last actor has started until the winner is fixed. One actor would need the sum of the sleeps."""
    (log := folder / "sleeps").unlink(missing_ok=True)
    study, fixed = write_study(folder, (1, 3), batch_size, trials=trials), []

    def watch(progress: evomerge.Progress) -> None:
        if progress.winner_fixed:
            fixed.append(time.time())

    evomerge.search(study, run := folder / f"run-{batch_size}", ray_address=cluster.address, on_progress=watch)
    sleeps = [(pid, float(start), float(end)) for pid, start, end in map(str.split, log.read_text().splitlines())]
    firsts = {pid: start for pid, start, _ in sorted(sleeps, key=lambda sleep: -sleep[1])}
    begin, end = max(firsts.values()), fixed[0]
    slept = sum(max(0, min(stop, end) - max(start, begin)) for _, start, stop in sleeps)
    return {
        "actors": len(firsts),
        "trials": trials,
        "utterances a trial": round(
            fmean(t.outcome.utterances for t in TrialLog(run / "study.db").trials if t.outcome)
        ),
        "seconds": round(end - begin, 1),
        "seconds slept": round(slept, 1),
        "share of linear": round(slept / (end - begin) / ACTORS, 3),
    }


def driver_cost(folder: Path, trials: int) -> dict[str, Any]:
    """In the driver's processor time, over the hundred trials round trial 100 and round the last but fifty."""
    spent: dict[int, float] = {}

    def watch(progress: evomerge.Progress) -> None:
        for number in range(len(spent), progress.trials + 1):
            spent[number] = time.process_time()

    evomerge.search(write_study(folder, (0, 0), 8, trials=trials, workers=1), folder / "run", on_progress=watch)
    heard = [trial.outcome.utterances if trial.outcome else 0 for trial in TrialLog(folder / "run/study.db").trials]
    return {
        f"trial {at}": {
            "milliseconds a trial": round(1000 * (spent[at + _WINDOW] - spent[at - _WINDOW]) / (2 * _WINDOW), 1),
            "utterances a trial": round(fmean(heard[at - _WINDOW : at + _WINDOW])),
        }
        for at in (100, trials - _WINDOW)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=("speed-up", "driver"))
    parser.add_argument("result", type=Path)
    parser.add_argument("--trials", type=int)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sys.path.append(scratch)
        os.environ |= {"PYTHONPATH": f"{scratch}:{Path.cwd()}", "EVOMERGE_CACHE_GB": "0"}
        if args.measure == "driver":
            result = driver_cost(Path(scratch), args.trials or 2000 + _WINDOW)
        else:
            with Cluster() as cluster:
                os.environ |= cluster.environment
                for _ in range(NODES):
                    cluster.add(cores=ACTORS // NODES)
                result = {
                    f"batches of {size}": speed_up(Path(scratch), cluster, args.trials or 100, size)
                    for size in args.batch_sizes
                }
    write_result(args.result, {"processor": processor(), **result})


if __name__ == "__main__":
    main()
