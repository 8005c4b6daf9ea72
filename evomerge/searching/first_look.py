"""A first figure for the user, before calibration and the first trial have taken their minutes."""

from evomerge.recipes.recipe import Recipe
from evomerge.scoring.proxies import ProxySelector
from evomerge.scoring.scorer import Whole
from evomerge.scoring.workspace import Workspace


def first_look(workspace: Workspace) -> float | None:
    """The mean of the first start that needs no calibration, on one sample and by the fastest proxy.

    It decides nothing. None without a proxy, since it would then take as long as the work that it is to precede.
    """
    study, results = workspace.study, workspace.results
    start = next((one for one in study.space.starts if _is_plain(study.space.recipe(one.point))), None)
    if not (start and (proxy := ProxySelector(workspace).proxy)):
        return None
    workspace.monitor.activity = f"taking a first look at {start.label}"
    candidate, sample = study.candidate(start), workspace.samples.for_round(0)[0]
    [(_, failure)] = workspace.scorer.run([(candidate, Whole(results, sample, proxy))], candidate)
    return None if failure else study.objective.value(results.rates(candidate, sample, proxy))


def _is_plain(recipe: Recipe) -> bool:
    return not any(block.strategy.calibrated for block in recipe.blocks().values())
