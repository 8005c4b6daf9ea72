"""How often a figure on a small sample puts two close merges in the order that their WER has on the other clips.

    python -m experiments.speed.signals OUT RESULT.json

OUT is a folder of `timed_search` whose search had a refit. The merges are the first trials of its sampler that keep the
refitted merge's methods. Pairs are weighted by their difference in WER, and 0.5 is chance. Only dev is used.
"""

import argparse
from pathlib import Path

import numpy as np

from evomerge.evaluation.evaluator import Expected
from evomerge.recipes.recipe import Recipe
from evomerge.scoring.proxies import ProxySelector
from evomerge.scoring.scorer import Whole
from evomerge.scoring.workspace import open_workspace
from evomerge.searching.trials import TrialLog
from evomerge.study.loaded import LoadedStudy
from evomerge.workers.choice import PoolChoice
from experiments.speed.records import write_result

SIZES, DRAWS = (4, 8, 16, 32), 200
"""Clips of each domain in a sample, and samples of each size."""

Counts = dict[str, np.ndarray]
"""By domain, (merges, clips, 2): the errors and the length."""


def methods(recipe: Recipe) -> list[str]:
    return [block.strategy.name for block in recipe.blocks().values()]


def means(counts: Counts, clips: dict[str, np.ndarray]) -> np.ndarray:
    sums = np.array([own[:, clips[name]].sum(axis=1) for name, own in counts.items()])
    return (sums[..., 0] / sums[..., 1]).mean(axis=0)


def agreement(figure: Counts, errors: Counts, size: int) -> float:
    generator, agreeing, total = np.random.default_rng(0), 0.0, 0.0
    for _ in range(DRAWS):
        orders = {name: generator.permutation(own.shape[1]) for name, own in errors.items()}
        seen = means(figure, {name: order[:size] for name, order in orders.items()})
        unseen = means(errors, {name: order[size:] for name, order in orders.items()})
        ours, true = seen[:, None] - seen, unseen[:, None] - unseen
        agreeing += (abs(true) * (1 + np.sign(ours * true)) / 2).sum()
        total += abs(true).sum()
    return round(agreeing / total, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("result", type=Path)
    parser.add_argument("--merges", type=int, default=8)
    args = parser.parse_args()
    run = (args.out / "run").resolve()
    study = LoadedStudy(args.out / "study.yaml", {}, out=run)
    candidates = [trial.candidate for trial in TrialLog(run / "study.db").trials if trial.outcome]
    close = [c for c in candidates if c.recipe.refitted_at and methods(c.recipe) == methods(c.recipe.refitted_at)]
    with open_workspace(study, run, PoolChoice.of(None), study.inputs(), []) as workspace:
        workspace.fitter.calibrate()
        results, proxy, counts = workspace.results, ProxySelector(workspace).proxy, {}
        dev = results.dev.only(study.objective.members(None))
        for name, way in {"word errors": proxy, "expected errors": Expected(proxy)}.items():
            workspace.scorer.complete(close[: args.merges], Whole(results, dev, way), candidates[0])
            edits = [results.edits(one, dev, way) for one in close[: args.merges]]
            counts[name] = {d: np.array([[(e.errors, e.length) for e in own[d]] for own in edits]) for d in dev.indices}
    errors = counts["word errors"]
    table = {name: {size * len(own): agreement(own, errors, size) for size in SIZES} for name, own in counts.items()}
    write_result(args.result, {"merges": len(edits), **table})
    print(table)


if __name__ == "__main__":
    main()
