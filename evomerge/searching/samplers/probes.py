"""What a search tries, round by round: the starting points, probes round the best of them, then the sampler."""

from collections import ChainMap
from collections.abc import Generator, Sequence
from dataclasses import replace
from itertools import cycle

import numpy as np

from evomerge.searching.samplers.cmaes import POPULATION, Sampler
from evomerge.searching.samplers.nsga2 import Nsga2Sampler
from evomerge.searching.trials import Trial, best_trial
from evomerge.study.space import Categorical, Continuous, Dimension, Point, SearchSpace, Start, movable

Rounds = Generator[Sequence[Start], Sequence[Trial], None]
"""Yields a round's points, and is sent their trials. It never ends."""

_CMA, _CENTRE, _NSGA, _RANDOM = BY_SAMPLERS = ("CMA-ES", "CMA-ES centre", "NSGA-II", "random")
DRAWN, BRED = (_CMA, _RANDOM), (_NSGA,)
"""The labels of a generation's trials: independent draws, or children of earlier trials."""

_CLEAR_LEAD = 0.7
"""The sampler's head start for the first point's methods if no other start could keep up with it."""


def propose(space: SearchSpace, starts: Sequence[Start], sampler: str | None, seed: int) -> Rounds:
    trials = [*(yield starts[:1])]
    trials += yield starts[1:]
    if sampler == "random":
        yield from _at_random(space.dimensions, seed)
    unrivalled = not any(trial.outcome and trial.outcome.finished for trial in trials[1:])

    origin = best_trial(trials)
    probes = yield [replace(probe, is_probe=True) for probe in space.probes(origin.point)]
    gains = [probe for probe in probes if probe.is_ahead(0) and best_trial([origin, probe]) is probe]
    if len(gains) > 1:
        gains += yield _combinations(origin.point, sorted(gains, key=lambda probe: probe.value or 0))
    dimensions = movable(space.dimensions)
    if sampler == "nsga2":
        yield from _breed(dimensions, list({t.number: t for t in (*trials, *probes, *gains)}.values()), seed)
    start = best_trial([origin, *gains]).point
    # What a probe switched off stays off. Any step of the sampler would let a harmful parent back in.
    free = [d for d in dimensions if start[d.name] != 0 or origin.point[d.name] == 0]
    yield from _evolve(free or dimensions, start, seed, _CLEAR_LEAD if unrivalled else None)


def _combinations(origin: Point, gains: Sequence[Trial]) -> list[Start]:
    """The best two together, the best three, and so on. A lesser gain may be luck, or undo a greater one."""
    changes = [{name: value for name, value in gain.point.items() if value != origin[name]} for gain in gains]
    return [
        Start(f"the best {count} probes together", dict(ChainMap(*changes[:count], dict(origin))), is_probe=True)
        for count in range(2, len(changes) + 1)
    ]


def _stages(dimensions: Sequence[Dimension]) -> list[list[Dimension]]:
    return [[d for d in dimensions if d.stage == stage] for stage in dict.fromkeys(d.stage for d in dimensions)]


def _breed(dimensions: Sequence[Dimension], trials: Sequence[Trial], seed: int) -> Rounds:
    """Only trials that ran a whole race breed: an estimate from a first sample would often survive by luck."""
    breeder = Nsga2Sampler(seed)
    for stage in cycle(_stages(dimensions)):
        breeder.tell([(t.point, t.outcome.values) for t in trials if t.outcome and t.outcome.finished])
        trials = yield [Start(_NSGA, point) for point in breeder.ask(stage)]


def _evolve(dimensions: Sequence[Dimension], start: Point, seed: int, head_start: float | None) -> Rounds:
    """One CMA-ES for each stage. They take turns, each with the others held at their latest centres."""
    samplers = [
        Sampler(own, start, (seed + index) % 2**32, head_start) for index, own in enumerate(_stages(dimensions))
    ]
    held = dict(start)
    while True:
        for sampler in samplers:
            # Free of sampling noise, the centre is often the best candidate. The optimiser is not told of it.
            centre = [Start(_CENTRE, held)] if held != start else []
            trials = yield [*centre, *(Start(_CMA, {**held, **point}) for point in sampler.ask())]
            values = [trial.value for trial in trials[len(centre) :]]
            if any(value is not None for value in values):
                sampler.tell(values)
                held = {**held, **sampler.centre}


def _at_random(dimensions: Sequence[Dimension], seed: int) -> Rounds:
    generator = np.random.default_rng(seed)

    def draw(dimension: Categorical | Continuous) -> float | str:
        return str(generator.choice(dimension.choices)) if isinstance(dimension, Categorical) else generator.random()

    while True:
        yield [Start(_RANDOM, {d.name: draw(d) for d in dimensions}) for _ in range(POPULATION)]
