"""Error rates on dev against one parameter at a time. It resumes.

python -m experiments.methods.curves STUDY RUN RESULT.json [--workers N] [--screen]

The study's parents must be named after their domains. Each point has its mean rate, and its paired difference from a
reference point, in per cent and with their 95% intervals.
"""

import argparse
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from evomerge.comparing.comparison import scoring_inputs
from evomerge.comparing.methods import for_comparison
from evomerge.recipes.recipe import Recipe
from evomerge.scoring.intervals import Intervals
from evomerge.scoring.proxies import ProxySelector
from evomerge.scoring.scorer import Whole
from evomerge.scoring.workspace import open_workspace
from evomerge.study.loaded import LoadedStudy
from evomerge.study.space import BASE, Start
from evomerge.workers.choice import PoolChoice
from experiments.methods.findings import in_points
from experiments.speed.records import write_result

_KEPT = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 1.0)
_LAMBDAS = (-0.3, -0.1, 0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8, 1.0)
_OWN_LAMBDAS = (-1.0, -0.5, 0.0, 0.5, 1.0, 1.5)
_BETAS = (0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 1.0)


@dataclass(frozen=True)
class Point:
    curve: str
    x: float
    recipe: Recipe
    reference: float
    """The x of the point that it is compared with."""

    domain: str | None = None
    """If only this one is scored."""


def _recipe(method: str, models: Sequence[str], **parameters: float) -> Recipe:
    named = {name.removesuffix("_"): value for name, value in parameters.items()}
    return Recipe.parse({"merge_method": method, "base_model": BASE, "models": list(models), "parameters": named})


def points(parents: Sequence[str]) -> Iterator[Point]:
    """On the first three curves x is the share of entries kept, which `ties_dare` splits evenly between its steps."""
    for kept in _KEPT:
        yield Point("ties", kept, _recipe("ties", parents, weight=1, density=kept), 1)
        yield Point("dare", kept, _recipe("dare", parents, weight=len(parents) ** -0.5, density=kept), 1)
        root = math.sqrt(kept)
        yield Point("ties_dare", kept, _recipe("ties_dare", parents, weight=1, density=root, keep=root), 1)
        for parent in parents:
            yield Point(f"dare of {parent}", kept, _recipe("dare", [parent], weight=1, density=kept), 1, parent)
    for scale in _LAMBDAS:
        yield Point("task_arithmetic", scale, _recipe("task_arithmetic", parents, weight=1, lambda_=scale), 0)
    for scale in _OWN_LAMBDAS:
        for parent in parents:
            recipe = _recipe("task_arithmetic", [parent], weight=1, lambda_=scale)
            yield Point(f"task vector of {parent}", scale, recipe, 0, parent)
    for beta in _BETAS:
        yield Point("boosted_tsv_m", beta, _recipe("boosted_tsv_m", parents, beta=beta), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", type=Path)
    parser.add_argument("run", type=Path)
    parser.add_argument("result", type=Path)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--screen", action="store_true", help="decode by the fastest proxy, as races do")
    args = parser.parse_args()
    loaded = LoadedStudy(args.study, {"workers": args.workers}, revise=partial(for_comparison, methods="ties"))
    planned, inputs = list(points(list(loaded.settings.models))), scoring_inputs(loaded, "curves")
    candidates = {(p.curve, p.x): loaded.candidate(Start(p.curve, {}, recipe=p.recipe)) for p in planned}
    with open_workspace(loaded, args.run, PoolChoice.of(None), inputs, [point.recipe for point in planned]) as work:
        dev, base = work.results.dev.only(list(loaded.settings.models)), loaded.baselines[BASE]
        proxy = ProxySelector(work).proxy if args.screen else None
        sets = [dev.only([point.domain]) if point.domain else dev for point in planned]
        work.scorer.complete([base], Whole(work.results, dev, proxy))
        plans = [Whole(work.results, own, proxy) for own in sets]
        for candidate, failure in work.scorer.run(zip(candidates.values(), plans, strict=True), base):
            if failure:
                raise RuntimeError(f"{candidate.label}: {failure}")
        rows, intervals = [], Intervals(loaded, work.results, proxy)
        for point, own in zip(planned, sets, strict=True):
            candidate = candidates[point.curve, point.x]
            rivals = {"rate": None, "less reference": candidates[point.curve, point.reference]}
            rivals |= {f"less {n}": candidates[n, point.x] for n in ("ties", "dare") if point.curve == "ties_dare"}
            changes = {n: loaded.objective.resampled(intervals.resampled(candidate, r, own)) for n, r in rivals.items()}
            rows.append({"curve": point.curve, "x": point.x, **{n: in_points(one) for n, one in changes.items()}})
    write_result(args.result, {"decoding": proxy.name if proxy else "exact", "points": rows})


if __name__ == "__main__":
    main()
