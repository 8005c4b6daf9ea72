"""Compare a finished search's winner, on test, with each of its starting trials and with other searches' winners.

    python -m experiments.speed.starts_on_test OUT RESULT.json --rival OTHER_OUT

The folders are those of `timed_search`, for the same models and data.
"""

import argparse
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

from evomerge.evaluation.counts import Edits
from evomerge.evaluation.paired import difference
from evomerge.files import read_json
from evomerge.searching.pool import WorkerPool
from evomerge.searching.problem import Problem
from evomerge.searching.results import Results
from evomerge.searching.scorer import Scorer
from evomerge.searching.worker import Equipment
from evomerge.store.cache import Cache
from evomerge.store.run_folder import RunFolder
from experiments.speed.records import write_result


def winner_edits(problem: Problem, out: Path) -> dict[str, list[Edits]]:
    folder = RunFolder(out / "run")
    name = Path(read_json(folder.summary)["best"]["test"]["utterances"]).name
    edits: dict[str, list[Edits]] = {}
    for row in folder.read_results(name.partition(".")[0], "test"):
        unit = "words" if problem.study.domains[row["domain"]].metric == "wer" else "characters"
        edits.setdefault(row["domain"], []).append(Edits(**row[unit]))
    return edits


def start_edits(problem: Problem, out: Path) -> dict[str, dict[str, list[Edits]]]:
    folder = RunFolder(out / "run")
    problem.calibrator.place(folder, problem.device)
    starts = [problem.candidate(start.label, start.point) for start in problem.space.starts]
    results = Results(problem, folder, Cache())
    equipment = Equipment(problem.checkpoints, problem.calibrator.statistics, problem.evaluator, problem.device)
    with closing(WorkerPool(equipment, None)) as workers:
        scorer = Scorer(problem, results, workers)
        for some in (starts[:1], starts):
            scorer.complete(some, results.test, None, starts[0], lambda: None)
    return {start.label: results.edits(start, results.test, None) for start in starts}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("result", type=Path)
    parser.add_argument("--rival", type=Path, action="append", default=[])
    args = parser.parse_args()
    problem = Problem(args.out / "study.yaml", {})
    winner = winner_edits(problem, args.out)
    models = {"winner": winner} | {rival.name: winner_edits(problem, rival) for rival in args.rival}
    result = {}
    for label, edits in (models | start_edits(problem, args.out)).items():
        rates = {name: sum(e.errors for e in own) / sum(e.length for e in own) for name, own in edits.items()}
        gap = problem.objective.difference({name: difference(winner[name], edits[name]) for name in winner})
        result[label] = {"mean": problem.objective.mean(rates), "domains": rates, "winner_gap": asdict(gap)}
        print(f"{label}: {result[label]['mean']:.1%}, winner {gap.mean:+.1%} ({gap.standard_error:.1%})")
    write_result(args.result, result)


if __name__ == "__main__":
    main()
