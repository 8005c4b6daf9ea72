"""Score on test a finished search's winner, and the stages that lead to it.

    python -m experiments.speed.ablation OUT RESULT.json --stages first solved distilled --rival OTHER_OUT

The folders are those of `timed_search`, for the same models and data. The stages are the first trial, its refit without
distillation (`solved`) and with it (`distilled`), each parent on its own domains (`parents`), `base`, and the number of
any trial. `distilled` is the fixed pipeline: what the same audio gives without a search.
"""

import argparse
from dataclasses import asdict
from pathlib import Path
from typing import Any

from evomerge.calibration.fitted import provide
from evomerge.calibration.refit import corrections_key
from evomerge.calibration.settings import Refit
from evomerge.evaluation.counts import Edits
from evomerge.evaluation.paired import difference
from evomerge.files import read_json
from evomerge.recipes.candidate import Candidate
from evomerge.scoring.scorer import Whole
from evomerge.scoring.subsets import Subset
from evomerge.scoring.workspace import Workspace, open_workspace
from evomerge.searching.trials import TrialLog
from evomerge.study.loaded import LoadedStudy
from evomerge.workers.choice import PoolChoice
from evomerge.workers.tasks import Correct
from experiments.speed.records import write_result

DomainEdits = dict[str, list[Edits]]


def winner_of(workspace: Workspace, run: Path) -> Candidate:
    best = read_json(run / "summary.json")["best"]
    if best["trial"] is None:
        return workspace.results.base
    candidate = TrialLog(run / "study.db").trials[best["trial"]].candidate
    if not best["refitted"]:
        return candidate
    stored = read_json(run / "run.json")["refits"][str(best["trial"])]
    return with_refit(workspace, candidate, Refit.parse(stored | {"corrections": str(run / stored["corrections"])}))


def with_refit(workspace: Workspace, candidate: Candidate, refit: Refit) -> Candidate:
    recipe = candidate.recipe.with_refit(refit)
    return Candidate(candidate.label, recipe, workspace.study.engine.build(recipe).fingerprint)


def refitted(workspace: Workspace, candidate: Candidate, distils: bool) -> Candidate:
    study, plan = workspace.study, workspace.study.calibration
    refit = Refit(teachers=plan.teachers_of(candidate.recipe), steps=plan.steps_for(candidate.recipe) * distils)
    recipe = candidate.recipe.with_refit(refit)
    audio = [plan.teachers[teacher.model][1] for teacher in refit.teachers]
    key = corrections_key(study.engine.build(recipe), audio, study.device)

    def compute(path: Path) -> Path:
        task = Correct(model=key, recipe=recipe, audio=[one.prepare() for one in audio], writes=path)
        [job] = workspace.pool.run([task], workspace.monitor.tick)
        if job.failure:
            raise job.failure
        return path

    path = workspace.folder.path.resolve() / workspace.folder.statistics_name(key)
    provide({path: key}, lambda missing: map(compute, missing))
    return with_refit(workspace, candidate, refit.model_copy(update={"corrections": str(path)}))


def edits_of(workspace: Workspace, candidate: Candidate, subset: Subset, neighbour: Candidate | None) -> DomainEdits:
    workspace.scorer.complete([candidate], Whole(workspace.results, subset), neighbour)
    return workspace.results.edits(candidate, subset, None)


def stage_edits(workspace: Workspace, stage: str, subset: Subset, winner: Candidate) -> DomainEdits:
    study, trials = workspace.study, TrialLog(workspace.folder.database).trials
    if stage == "parents":  # A domain has its parent's name, or else is the base's.
        own = {name: study.baselines[name if name in study.settings.models else "base"] for name in subset.indices}
        return {name: edits_of(workspace, one, subset.only([name]), winner)[name] for name, one in own.items()}
    if stage in ("solved", "distilled"):
        candidate = refitted(workspace, trials[0].candidate, stage == "distilled")
    else:
        candidate = (
            workspace.results.base if stage == "base" else trials[0 if stage == "first" else int(stage)].candidate
        )
    return edits_of(workspace, candidate, subset, winner)


def row(study: LoadedStudy, winner: DomainEdits, other: DomainEdits) -> dict[str, Any]:
    rates = {name: sum(e.errors for e in own) / sum(e.length for e in own) for name, own in other.items()}
    gap = study.objective.difference({name: difference(winner[name], own) for name, own in other.items()})
    return {"mean": study.objective.mean(rates), "domains": rates, "winner_gap": asdict(gap)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("result", type=Path)
    parser.add_argument("--stages", nargs="*", default=["first", "solved", "distilled"])
    parser.add_argument("--rival", type=Path, action="append", default=[])
    parser.add_argument("--clips", type=int, help="only the first so many of each test set")
    args = parser.parse_args()
    run = (args.out / "run").resolve()
    study = LoadedStudy(args.out / "study.yaml", {}, out=run)
    with open_workspace(study, run, PoolChoice.of(None), study.inputs(), []) as workspace:
        workspace.fitter.calibrate()
        subset = Subset("test", {name: own[: args.clips] for name, own in workspace.results.test.indices.items()})
        winner = winner_of(workspace, run)
        ours = edits_of(workspace, winner, subset, None)
        result: dict[str, Any] = {"utterances": len(subset.keys), "winner": row(study, ours, ours)}
        for stage in args.stages:
            result[stage] = row(study, ours, stage_edits(workspace, stage, subset, winner))
        for out in args.rival:
            rival = winner_of(workspace, (out / "run").resolve())
            result[out.name] = row(study, ours, edits_of(workspace, rival, subset, winner))
    write_result(args.result, result)
    print(args.result.read_text())


if __name__ == "__main__":
    main()
