"""Searches whose driver, actors or nodes get `kill -9` at random moments, beside an unbroken one.

python -m experiments.faults.kills STUDY RESULT.json [--kills 30] [--seed 0]

The study must have a limit of trials, and none of minutes.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import cycle
from pathlib import Path
from random import Random
from typing import Any

import psutil

from evomerge.searching.trials import TrialLog
from experiments.cluster.loopback import Cluster
from experiments.faults.outcome import Outcome
from experiments.speed.records import write_result

State = tuple[int, str]
"""The trials that are done, and the activity."""

_KILLS_A_RUN = 5
_LONGEST_DELAY = 0.3


class Search:
    """The command, in a process of its own."""

    def __init__(self, study: Path, run: Path, cluster: Cluster | None = None) -> None:
        command = [sys.executable, "-m", "evomerge", "search", str(study), "--out", str(run)]
        environment = {**cluster.environment, "RAY_ADDRESS": cluster.address} if cluster else dict(os.environ)
        self.process = subprocess.Popen(
            command, env=environment | {"EVOMERGE_CACHE_GB": "0"}, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        )
        self.lines: list[str] = []
        self.trials = 0

    def states(self) -> Iterator[State]:
        assert self.process.stderr
        for line in map(bytes.decode, self.process.stderr):
            self.lines.append(line)
            if found := re.match(r"\[[\d:]+\] (\d+) of \d+ trials done; (.*?) \|", line):
                self.trials = int(found[1])
                yield self.trials, found[2].removesuffix(" (waiting for workers)")

    def finish(self) -> list[State]:
        states = list(dict.fromkeys(self.states()))
        if self.process.wait():
            raise RuntimeError("".join(self.lines[-30:]))
        return states

    def children(self) -> list[psutil.Process]:
        return psutil.Process(self.process.pid).children(recursive=True)


def survivors(processes: Sequence[psutil.Process], seconds: float = 20) -> list[psutil.Process]:
    deadline = time.monotonic() + seconds
    while (alive := list(filter(_is_alive, processes))) and time.monotonic() < deadline:
        time.sleep(0.1)
    return alive


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _actors(processes: Sequence[psutil.Process]) -> Iterator[psutil.Process]:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.name().startswith(("ray::RayWorker", "ray::NodeFileCache")) and _is_alive(process):
                yield process


def moments(states: Sequence[State], count: int, random: Random) -> list[int]:
    """Each activity is as likely as any other, or nearly all would fall among the races."""
    activities = list(dict.fromkeys(activity for _, activity in states))
    chosen = random.choices([*activities, *["racing"] * 3], k=count)
    return sorted(random.choice([n for n, state in enumerate(states) if state[1] == one]) for one in chosen)


def broken_run(
    study: Path,
    run: Path,
    states: Sequence[State],
    plan: Sequence[tuple[int, str]],
    cluster: Cluster | None,
    random: Random,
) -> dict[str, Any]:
    """`plan` has places in the unbroken run's `states`, each with `driver`, `actor` or `node`."""
    search, kills, lost, left = Search(study, run, cluster), [], 0, 0
    for moment, victim in plan:
        if not (state := next((one for one in search.states() if one in states[moment:]), None)):
            break
        time.sleep(random.uniform(0, _LONGEST_DELAY))
        if search.process.poll() is not None:
            break
        if victim == "driver":
            children = search.children()
            search.process.kill()
            search.process.wait()
            left += len(survivors([*children, *_actors(cluster.processes() if cluster else ())]))
            list(search.states())
            lost += max(0, search.trials - len(TrialLog(run / "study.db").trials))
            search = Search(study, run, cluster)
        elif victim == "node" and cluster:
            cluster.kill(random.choice(list(cluster.nodes)[1:]))
            cluster.add()
        elif actors := list(_actors(cluster.processes() if cluster else search.children())):
            random.choice(actors).kill()
        else:
            continue
        kills.append({"victim": victim, "trials": state[0], "activity": state[1]})
    search.finish()
    return {"on a cluster": bool(cluster), "kills": kills, "lost trials": lost, "processes left": left}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", type=Path, help="its folder, with the models and data, is hidden from the nodes")
    parser.add_argument("result", type=Path)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    random, runs = Random(args.seed), []
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        states, unbroken = Search(args.study, folder / "unbroken").finish(), Outcome.of(folder / "unbroken")
        nodes = stack.enter_context(Cluster([args.study.resolve().parent, folder]))
        nodes.add(), nodes.add()
        for cluster in cycle((nodes, None)):
            victims = random.choices(["driver", "actor", *["node"] * 2 * bool(cluster)], k=_KILLS_A_RUN)
            plan = list(zip(moments(states, _KILLS_A_RUN, random), victims, strict=True))
            report = broken_run(args.study, run := folder / str(len(runs)), states, plan, cluster, random)
            runs.append(report | Outcome.of(run).beside(unbroken))
            kills = Counter(kill["victim"] for run in runs for kill in run["kills"])
            write_result(args.result, {"trials": len(unbroken.trials), "kills": kills, "runs": runs})
            if kills.total() >= args.kills:
                break


if __name__ == "__main__":
    main()
