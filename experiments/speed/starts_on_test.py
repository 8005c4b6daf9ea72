"""Compare a finished search's winner, on test, with each of its starting trials and with other searches' winners.

    python -m experiments.speed.starts_on_test OUT RESULT.json --rival OTHER_OUT

The folders are those of `timed_search`, for the same models and data. A start is scored on growing samples, until the
winner is clearly ahead of it.
"""

import argparse
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Any

from evomerge.evaluation.counts import Edits
from evomerge.evaluation.paired import difference
from evomerge.files import read_json
from evomerge.scoring.fitter import place_statistics
from evomerge.scoring.monitor import Monitor
from evomerge.scoring.results import Results
from evomerge.scoring.scorer import Scorer, Whole
from evomerge.scoring.subsets import Subset
from evomerge.store.cache import Cache
from evomerge.store.run_folder import RunFolder
from evomerge.study.loaded import LoadedStudy
from evomerge.study.objective import Objective
from evomerge.workers.choice import PoolChoice
from evomerge.workers.worker import WorkerConfig
from experiments.speed.records import write_result

SHARES = (8, 16, 32, None)
CLEAR_LEAD = 3.0
"""In standard errors."""

DomainEdits = dict[str, list[Edits]]


def winner_edits(loaded: LoadedStudy, out: Path) -> DomainEdits:
    folder = RunFolder(out / "run")
    if not (test := read_json(folder.summary)["best"]["test"]):
        raise SystemExit(f"The winner in {out} was not scored on test.")
    name = Path(test["utterances"]).name
    edits: DomainEdits = {}
    for row in folder.read_results(name.partition(".")[0], "test"):
        unit = "words" if loaded.metrics[row["domain"]] == "wer" else "characters"
        edits.setdefault(row["domain"], []).append(Edits(**row[unit]))
    return edits


def compare(objective: Objective, winner: DomainEdits, other: DomainEdits) -> dict[str, Any]:
    """On the first utterances of each domain, as many as the other model has."""
    rates = {name: sum(e.errors for e in own) / sum(e.length for e in own) for name, own in other.items()}
    gap = objective.difference({name: difference(winner[name][: len(own)], own) for name, own in other.items()})
    return {"utterances": sum(map(len, other.values())), "mean": objective.mean(rates), "winner_gap": asdict(gap)}


def against_starts(loaded: LoadedStudy, out: Path, winner: DomainEdits) -> Iterator[tuple[str, dict[str, Any]]]:
    folder = RunFolder(out / "run")
    place_statistics(loaded, folder)
    starts = list(map(loaded.candidate, loaded.starts))
    results = Results(loaded, folder, Cache())
    config = WorkerConfig(loaded.checkpoints, loaded.calibration.statistics, loaded.evaluator, loaded.device)
    with closing(PoolChoice.of(None).open(config, None, None)) as pool:
        scorer = Scorer(loaded, results, pool, Monitor())
        for start in starts:
            for share in SHARES:
                sample = Subset("test", {name: own[:share] for name, own in results.test.indices.items()})
                scorer.complete([start], Whole(results, sample), starts[0])
                row = compare(loaded.objective, winner, results.edits(start, sample, None))
                if -row["winner_gap"]["mean"] > CLEAR_LEAD * row["winner_gap"]["standard_error"]:
                    break
            yield start.label, row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("result", type=Path)
    parser.add_argument("--rival", type=Path, action="append", default=[])
    args = parser.parse_args()
    loaded = LoadedStudy(args.out / "study.yaml", {})
    winner, result = winner_edits(loaded, args.out), {}
    winners = {"winner": winner} | {rival.name: winner_edits(loaded, rival) for rival in args.rival}
    rows = ((label, compare(loaded.objective, winner, edits)) for label, edits in winners.items())
    for label, row in chain(rows, against_starts(loaded, args.out, winner)):
        result[label] = row
        print(label, row, flush=True)
    write_result(args.result, result)


if __name__ == "__main__":
    main()
