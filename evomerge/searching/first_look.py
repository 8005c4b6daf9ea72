"""A first figure for the user, before calibration and the first trial have taken their minutes."""

from evomerge.evaluation.counts import pool
from evomerge.scoring.proxies import ProxySelector
from evomerge.scoring.scorer import Whole
from evomerge.scoring.workspace import Workspace
from evomerge.study.space import Start


def first_look(workspace: Workspace) -> float | None:
    """The mean of the first start without any audio, on one sample and by the fastest proxy. It decides nothing.

    None without a proxy, since it would then take as long as the work that it is to precede.
    """
    study, results = workspace.study, workspace.results
    if not (proxy := ProxySelector(workspace).proxy):
        return None
    workspace.monitor.activity = "taking a first look"
    point, sample = study.starts[0].point, workspace.samples.for_round(0)[0]
    candidate = study.candidate(Start("the first look", point, study.space.recipe(point).uncalibrated()))
    [(_, failure)] = workspace.scorer.run([(candidate, Whole(results, sample, proxy))], candidate)
    if failure:
        return None
    scored = results.of(candidate, sample.split, proxy)
    return study.objective.value(
        {name: pool((scored[name, at] for at in own), study.metrics[name]).rate for name, own in sample.indices.items()}
    )
