"""A first figure and a first model for the user, before the first trial has taken its minutes. They decide nothing."""

from evomerge.recipes.candidate import Candidate
from evomerge.recipes.recipe import Recipe
from evomerge.scoring.proxies import ProxySelector
from evomerge.scoring.scorer import Whole
from evomerge.scoring.workspace import Workspace
from evomerge.study.objective import EVIDENCE


def first_look(workspace: Workspace) -> float | None:
    """The mean of the first start that needs no calibration, on one sample and by the fastest proxy.

    None without a proxy, since it would then take as long as the work that it is to precede.
    """
    study, results = workspace.study, workspace.results
    start = next((one for one in study.space.starts if _is_plain(study.space.recipe(one.point))), None)
    if not (start and (proxy := ProxySelector(workspace).proxy)):
        return None
    workspace.monitor.activity = f"taking a first look at {start.label}"
    candidate, sample = study.candidate(start, whole=True), workspace.samples.for_round(0)[0]
    [(_, failure)] = workspace.scorer.run([(candidate, Whole(results, sample, proxy))], candidate)
    return None if failure else study.objective.value(results.rates(candidate, sample, proxy))


def looks_usable(workspace: Workspace, candidate: Candidate) -> bool:
    """Whether, by the fastest proxy and on one sample, it clearly beats the base and may hold the guards."""
    results, sample = workspace.results, workspace.samples.check
    if not (proxy := ProxySelector(workspace).proxy):
        return False
    workspace.monitor.activity = f"taking a first look at {candidate.label}"
    workspace.scorer.complete([candidate, results.fallback], Whole(results, sample, proxy))
    workspace.scorer.complete([results.rival], Whole(results, sample.only(results.objective.guarded), proxy))
    gap = results.objective.difference(results.differences(candidate, results.fallback, sample, proxy))
    return gap.is_below(EVIDENCE) and results.guards(candidate, sample, proxy).may_hold


def _is_plain(recipe: Recipe) -> bool:
    return not any(block.strategy.calibrated for block in recipe.blocks().values())
