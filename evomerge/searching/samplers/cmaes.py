"""CMA-ES over continuous coordinates together with a learnt distribution over each categorical choice.

Optuna's own CMA-ES sampler draws categories at random, restarts its random stream on every resume and pickles its
state. So this drives `cmaes.CatCMAwM` directly.
"""

from collections import deque
from collections.abc import Sequence

import numpy as np
from cmaes import CatCMAwM

from evomerge.searching.samplers.labels import CENTRE, CMA_ES
from evomerge.searching.samplers.sampler import POPULATION, Opening, Sampler
from evomerge.searching.trials import Trial, best_trial
from evomerge.study.space import Categorical, Continuous, Dimension, Point, Start, movable

_STEP, _REFITTED_STEP = 0.15, 0.08
"""A refitted merge is near its best, and corrections suit only its neighbours."""

_GROUP_CORRELATION = 0.5
_HEAD_START, _CLEAR_HEAD_START, _REFITTED_HEAD_START = 0.25, 0.7, 0.9
"""The probability set aside for the starting point's own choices: as a rule, if no other start could keep up, and
after a refit."""


def covariance(dimensions: Sequence[Continuous]) -> np.ndarray:
    groups = [d.group for d in dimensions]
    tied = np.array([[a is not None and a == b for a in groups] for b in groups], dtype=bool)
    return np.where(np.eye(len(groups), dtype=bool), 1.0, tied * _GROUP_CORRELATION)


def stages(dimensions: Sequence[Dimension]) -> list[list[Dimension]]:
    return [[d for d in dimensions if d.stage == stage] for stage in dict.fromkeys(d.stage for d in dimensions)]


class CmaEsSampler(Sampler):
    """One CMA-ES for each stage of the space. They take turns, each with the others held at their centres.

    With several stages, a generation is drawn while the one before it still races, so idle workers can begin on it.
    """

    name = "cmaes"

    def __init__(self, dimensions: Sequence[Dimension], opening: Opening, seed: int) -> None:
        super().__init__(movable(dimensions), opening, seed)
        origin = best_trial(opening.starts).point
        # What a probe switched off stays off. Any step would let a harmful parent back in.
        free = [d for d in self.dimensions if opening.best[d.name] != 0 or origin[d.name] == 0]
        is_rivalled = any(trial.outcome and trial.outcome.finished for trial in opening.starts[1:])
        head_start = _REFITTED_HEAD_START if opening.is_refitted else _HEAD_START if is_rivalled else _CLEAR_HEAD_START
        step = _REFITTED_STEP if opening.is_refitted else _STEP
        self._turns = deque(
            CmaEs(own, opening.best, (seed + index) % 2**32, head_start, step)
            for index, own in enumerate(stages(free or self.dimensions))
        )
        self._centre = opening.best
        self._upcoming: list[Start] = []

    def ask(self) -> list[Start]:
        asked = self._upcoming or self._generation(self._turns[0])
        self._upcoming = self._generation(self._turns[1]) if len(self._turns) > 1 else []
        return asked

    def upcoming(self) -> list[Start]:
        return self._upcoming

    def tell(self, trials: Sequence[Trial]) -> None:
        values = [trial.value for trial in trials[-POPULATION:]]
        if any(value is not None for value in values):
            self._turns[0].tell(values)
            self._centre = {**self._centre, **self._turns[0].centre}
        self._turns.rotate(-1)

    def _generation(self, stage: "CmaEs") -> list[Start]:
        # Free of sampling noise, the centre is often the best candidate. The optimiser is not told of it.
        centre = [Start(CENTRE, self._centre)] if self._centre != self.opening.best else []
        return [*centre, *(Start(CMA_ES, {**self._centre, **point}) for point in stage.ask())]


class CmaEs:
    """The optimiser of some dimensions."""

    def __init__(
        self,
        dimensions: Sequence[Dimension],
        start: Point,
        seed: int,
        head_start: float = _HEAD_START,
        step: float = _STEP,
    ) -> None:
        self._start = {dimension.name: start[dimension.name] for dimension in dimensions}
        self._head_start = head_start
        self.centre: Point = self._start
        """The mean of the last generation's better half, with its commonest choices."""

        self._continuous = [d for d in dimensions if isinstance(d, Continuous)]
        self._categorical = [d for d in dimensions if isinstance(d, Categorical) and len(d.choices) > 1]
        self._optimizer = CatCMAwM(
            x_space=[[0.0, 1.0]] * len(self._continuous) or None,
            c_space=[len(d.choices) for d in self._categorical] or None,
            population_size=POPULATION,
            mean=np.array([float(start[d.name]) for d in self._continuous]),
            sigma=step,
            cov=covariance(self._continuous),
            cat_param=self._probabilities(),
            seed=seed,
        )
        self._solutions: list[CatCMAwM.Solution] = []

    def ask(self) -> list[Point]:
        """The next generation."""
        self._solutions = [self._optimizer.ask() for _ in range(POPULATION)]
        return [self._point(solution) for solution in self._solutions]

    def tell(self, values: Sequence[float | None]) -> None:
        """One for each point asked. Lower is better, and None, for a failed trial, ranks last."""
        worst = max((value for value in values if value is not None), default=0.0) + 1
        # The offset settles draws by order, and keeps the spread that scales the optimiser's bound penalty above zero.
        ranked = [(worst if value is None else value) + index * 1e-9 for index, value in enumerate(values)]
        better = [self._point(self._solutions[index]) for index in np.argsort(ranked)[: POPULATION // 2]]
        means = {d.name: float(np.mean([float(point[d.name]) for point in better])) for d in self._continuous}
        modes = {}
        for dimension in self._categorical:
            choices = [point[dimension.name] for point in better]
            modes[dimension.name] = max(choices, key=choices.count)
        self.centre = {**self._start, **means, **modes}
        self._optimizer.tell(list(zip(self._solutions, ranked, strict=True)))

    def _point(self, solution: CatCMAwM.Solution) -> Point:
        return {
            **self._start,
            **{d.name: float(solution.x[index]) for index, d in enumerate(self._continuous)},
            **{d.name: d.choices[int(solution.c[index].argmax())] for index, d in enumerate(self._categorical)},
        }

    def _probabilities(self) -> np.ndarray:
        table = np.zeros((len(self._categorical), max((len(d.choices) for d in self._categorical), default=0)))
        for row, dimension in zip(table, self._categorical, strict=True):
            row[: len(dimension.choices)] = (1 - self._head_start) / len(dimension.choices)
            row[dimension.choices.index(str(self._start[dimension.name]))] += self._head_start
        return table
