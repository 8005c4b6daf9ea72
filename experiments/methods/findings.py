"""A comparison's table with a search's winner added, and the paired differences that the published trends are about.

python -m experiments.methods.findings COMPARISON SEARCH RESULT.json

Both are finished runs of studies from `experiments.methods.fine_tunes`. Figures are test WER in per cent, each
followed by its 95% interval. The best of each family of methods is that with the lowest in-domain rate.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import numpy as np

from evomerge.evaluation.bootstrap import Resampled, resample, weighted
from evomerge.evaluation.counts import Edits
from evomerge.files import read_json
from evomerge.store.comparison import Comparison
from evomerge.store.run_folder import RunFolder
from experiments.speed.records import write_result

SUBSPACE = ("iso_c", "iso_cts", "tsv_m", "tsv_m_ns", "boosted_tsv_m")
Errors = dict[str, list[Edits]]


def in_points(estimate: Resampled) -> list[float]:
    return [round(100 * value, 2) for value in (estimate.mean, *estimate.interval)]


def read_errors(file: Path) -> Errors:
    errors = defaultdict(list)
    for row in map(json.loads, file.read_text(encoding="utf-8").splitlines()):
        errors[row["domain"]].append(Edits(**row["words"]))
    return errors


def difference(first: Errors, second: Errors | None, domains: list[str]) -> list[float]:
    """Of the domains' means. Without a second, the first's own."""
    theirs = second or {name: [Edits()] * len(first[name]) for name in domains}
    sets = {name: resample(first[name], theirs[name], np.arange(len(first[name])), name) for name in domains}
    return in_points(weighted(sets, dict.fromkeys(domains, 1.0)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("comparison", type=Path)
    parser.add_argument("search", type=Path)
    parser.add_argument("result", type=Path)
    args = parser.parse_args()
    comparison = Comparison.model_validate(read_json(RunFolder(args.comparison).comparison))
    summary = RunFolder(args.search).read_summary()
    entrants = {one.name + ", tuned" * (one.kind == "tuned"): one for one in comparison.entrants}
    errors = {name: read_errors(args.comparison / one.utterances["test"]) for name, one in entrants.items()}
    errors["searched"] = read_errors(args.search / summary.best.test.utterances)

    published = [name for name, one in entrants.items() if one.recipe and one.name != "regmean"]
    ranked = sorted(published, key=lambda name: entrants[name].columns["in-domain"].mean)
    leaders = {"best subspace": next(n for n in ranked if entrants[n].name in SUBSPACE)}
    leaders["best other"] = next(n for n in ranked if entrants[n].name not in SUBSPACE)
    rivals = {"rate": None} | {f"less {n}": errors[n] for n in ("base", "joint", "linear", *leaders.values())}
    result = {
        "trials": comparison.trials,
        "columns": comparison.columns,
        "words": {domain: size.length for domain, size in comparison.sizes.items()},
        "search": {"trials": summary.trials, "winner": summary.best.trial, "refitted": summary.best.refitted},
        **leaders,
    }
    for name, own in errors.items():
        entrant = entrants.get(name)
        result[name] = {
            "settings": entrant.settings if entrant else {},
            **{
                column: {label: difference(own, rival, domains) for label, rival in rivals.items()}
                for column, domains in comparison.columns.items()
            },
        }
    write_result(args.result, result)


if __name__ == "__main__":
    main()
