"""How busy a search keeps 16 actors on four nodes, and what a trial costs the driver as they add up.

python -m experiments.cluster.scaling speed-up RESULT.json [--trials 100] [--batch-size 8]
python -m experiments.cluster.scaling driver RESULT.json [--trials 2050]
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import evomerge
from evomerge.searching.trials import TrialLog
from experiments.cluster.loopback import Cluster
from experiments.cluster.sleeper import write_study
from experiments.speed.records import processor, write_result

NODES, ACTORS = 4, 16
_WINDOW = 50


class Sleep(NamedTuple):
    actor: str
    batch: str
    start: float
    end: float


def sleeps_of(
    folder: Path, seconds: tuple[int, int], batch_size: int, trials: int, address: str, workers: int
) -> tuple[list[Sleep], float]:
    """Of a search in a new run folder, and when its winner was fixed."""
    (log := folder / "sleeps").unlink(missing_ok=True)
    study, fixed = write_study(folder, seconds, batch_size, trials=trials, workers=workers), []

    def watch(progress: evomerge.Progress) -> None:
        if progress.winner_fixed:
            fixed.append(time.time())

    evomerge.search(study, folder / f"run-{workers}", ray_address=address, on_progress=watch)
    rows = map(str.split, log.read_text().splitlines())
    return [Sleep(actor, batch, float(start), float(end)) for actor, batch, start, end in rows], fixed[0]


def speed_up(folder: Path, cluster: Cluster, trials: int, batch_size: int) -> dict[str, Any]:
    """From when the last actor has started until the winner is fixed.

    One actor would need the sum of the sleeps, less those of batches that were begun ahead in vain. A search with one
    actor and no sleep tells which those are.
    """
    needed = {sleep.batch for sleep in sleeps_of(folder, (0, 0), batch_size, trials, cluster.address, 1)[0]}
    sleeps, end = sleeps_of(folder, (1, 3), batch_size, trials, cluster.address, ACTORS)
    alone, together = (
        [(t.point, t.outcome) for t in TrialLog(folder / f"run-{n}/study.db").trials] for n in (1, ACTORS)
    )
    firsts = {sleep.actor: sleep.start for sleep in sorted(sleeps, key=lambda sleep: -sleep.start)}
    begin = max(firsts.values())
    spans = [(sleep.batch, max(0, min(sleep.end, end) - max(sleep.start, begin))) for sleep in sleeps]
    useful = sum(seconds for batch, seconds in dict(spans).items() if batch in needed)
    return {
        "actors": len(firsts),
        "trials": trials,
        "utterances a batch": batch_size,
        "same trials as with one actor": alone == together,
        "utterances a trial": round(fmean(outcome.utterances for _, outcome in together if outcome)),
        "seconds": round(end - begin, 1),
        "seconds slept": round(sum(seconds for _, seconds in spans), 1),
        "seconds for one actor": round(useful, 1),
        "share of linear": round(useful / (end - begin) / ACTORS, 3),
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
    parser.add_argument("--batch-size", type=int, default=8, help="for speed-up: utterances to a sleep")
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
                result = speed_up(Path(scratch), cluster, args.trials or 100, args.batch_size)
    write_result(args.result, {"processor": processor(), **result})


if __name__ == "__main__":
    main()
