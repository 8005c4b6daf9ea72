"""The schedule of a search.

It goes in rounds: the starting points, then generations of CMA-ES. A round's trials are screened on one fixed sample,
and its best may become a finalist, which is scored on the whole dev sets. Only finalists can win. What a round
proposes depends on the seed and on earlier rounds alone, so a resumed search walks the same schedule from the top,
finds the early answers stored, and goes on where it stopped.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from evomerge.errors import InputError, RunError
from evomerge.searching.budget import Budget
from evomerge.searching.objective import Rates
from evomerge.searching.problem import Candidate, Problem
from evomerge.searching.sampler import POPULATION, Sampler
from evomerge.searching.scorer import Scorer
from evomerge.searching.space import BASE, Point
from evomerge.searching.trials import Trial, TrialLog
from evomerge.store.run_folder import RunRecord

_CERTAIN_FINALISTS = 2
"""The first starts, soup and TIES, are finalists whatever the time limit: the results need their scores anyway."""

_FINALIST_RANK = 3
"""A round's best becomes a finalist if it is among this many best of all trials so far."""


@dataclass(frozen=True)
class Finalist:
    trial: int | None
    """None for the base."""

    candidate: Candidate
    rates: Rates
    mean: float
    holds_guards: bool


class _OutOfTime(Exception):
    pass


class Driver:
    def __init__(
        self,
        problem: Problem,
        scorer: Scorer,
        log: TrialLog,
        budget: Budget,
        record: RunRecord,
        tick: Callable[[], None],
    ) -> None:
        self._record = record
        self._problem, self._scorer, self._log, self._budget, self._tick = problem, scorer, log, budget, tick
        self._base = problem.baselines[BASE]
        self._finalists: dict[int | None, Finalist] = {}
        self._inherited = len(log.trials)
        self._finalist_failures: dict[int, str] = {}
        self.activity = "starting"
        # Earlier finalists count from the outset, in case this command is stopped before the schedule reaches them.
        for number, candidate in [(None, self._base), *((n, log.trials[n].candidate) for n in record.finalists)]:
            if not scorer.missing(candidate, scorer.dev):
                self._admit(number, candidate)

    @property
    def base(self) -> Finalist | None:
        return self._finalists.get(None)

    @property
    def finalists(self) -> list[Finalist]:
        """Best first: those that hold the guards, by their mean. On a draw the base leads, then the earlier trial."""
        return sorted(
            self._finalists.values(), key=lambda f: (not f.holds_guards, f.mean, f.trial is not None, f.trial)
        )

    @property
    def failures(self) -> dict[int, str]:
        """Why trials could not be screened, or scored as finalists."""
        return {trial.number: trial.failure for trial in self._log.trials if trial.failure} | self._finalist_failures

    def utterances_left(self) -> float | None:
        """Roughly, until the trial limit."""
        if self._budget.trials is None:
            return None
        sample, dev = len(self._scorer.sample.keys), len(self._scorer.dev.keys)
        trials = max(0, self._budget.trials - len(self._log.trials))
        finalists = max(0, 1 + _CERTAIN_FINALISTS - len(self._finalists)) + trials / (POPULATION + 1)
        return trials * sample + finalists * (dev - sample)

    def run(self) -> None:
        if error := self._score_fully(None, self._base, self._tick):
            raise error
        with suppress(_OutOfTime):
            self._follow_schedule()

    def _follow_schedule(self) -> None:
        starts = [(start.label, start.point) for start in self._problem.space.starts]
        certain = starts[:_CERTAIN_FINALISTS]
        for number, start in enumerate(certain):
            if self._round(number, [start], certain=True) is None:
                return
        if self._round(len(certain), starts[len(certain) :]) is None:
            return
        ranked = _best_first(self._log.trials[: len(starts)])
        origin = ranked[0].point if ranked else starts[0][1]
        sampler = Sampler(self._problem.space.dimensions, origin, self._problem.options.seed)
        first = len(starts)
        while trials := self._round(first, [("CMA-ES", point) for point in sampler.ask()]):
            if any(trial.value is not None for trial in trials):
                sampler.tell([trial.value for trial in trials])
            elif trials[-1].number >= self._inherited:
                raise RunError(
                    f"{len(trials)} trials in a row failed, the last with {trials[-1].failure}. "
                    "Mend that (if memory ran out, lower --workers); the same command then goes on."
                )
            first += len(trials)

    def _round(self, first: int, proposals: Sequence[tuple[str, Point]], certain: bool = False) -> list[Trial] | None:
        """The round's trials, numbered from `first`, or None if a limit cut it short."""
        tick = self._tick if certain else self._tick_until_deadline
        self._screen(first, proposals, certain, tick)
        end = first + len(proposals)
        trials, leaders = self._log.trials[first:end], _best_first(self._log.trials[:end])[:_FINALIST_RANK]
        best = next((trial for trial in leaders if trial.number >= first), None)
        in_time = best and (
            certain or self._budget.affords(len(self._scorer.missing(best.candidate, self._scorer.dev)))
        )
        if best and in_time and (error := self._score_fully(best.number, best.candidate, tick)):
            self._finalist_failures[best.number] = f"as a finalist, {error}"
        return trials if len(trials) == len(proposals) else None

    def _screen(
        self, first: int, proposals: Sequence[tuple[str, Point]], certain: bool, tick: Callable[[], None]
    ) -> None:
        log, scorer = self._log, self._scorer
        due = range(len(log.trials), min(first + len(proposals), self._budget.trials or first + len(proposals)))
        if not due:
            return
        self.activity = "screening"
        numbers: dict[int, int] = {}

        def candidates() -> Iterator[Candidate]:
            for number in due:
                # A trial is worth its screening only if there is also time to make it a finalist.
                if not (certain or self._budget.affords(len(scorer.dev.keys))):
                    return
                candidate = self._problem.candidate(*proposals[number - first])
                numbers[id(candidate)] = number
                yield candidate

        ended: dict[int, Trial] = {}
        base = scorer.rates(self._base, scorer.sample)
        for candidate, error in scorer.score(candidates(), scorer.sample, self._neighbour(), tick):
            if certain and isinstance(error, InputError):  # Such as a parent with NaN, which would fail every trial.
                raise error
            number = numbers.pop(id(candidate))
            value = None if error else self._problem.objective.penalised(scorer.rates(candidate, scorer.sample), base)
            ended[number] = Trial(number, proposals[number - first][1], candidate, value, str(error) if error else None)
            while len(log.trials) in ended:
                log.append(ended.pop(len(log.trials)))
            self._budget.book()

    def _score_fully(
        self, number: int | None, candidate: Candidate, tick: Callable[[], None]
    ) -> InputError | RunError | None:
        if number in self._finalists:
            return None
        self.activity = f"scoring {'the base' if number is None else f'trial {number}'} on all of dev"
        [(_, error)] = self._scorer.score([candidate], self._scorer.dev, self._neighbour(), tick)
        if not error:
            self._admit(number, candidate)
            self._record.finalists = [number for number in self._finalists if number is not None]
        self._budget.book()
        return error

    def _admit(self, number: int | None, candidate: Candidate) -> None:
        objective, scorer = self._problem.objective, self._scorer
        rates = scorer.rates(candidate, scorer.dev)
        broken = objective.broken_guards(rates, self.base.rates if self.base else rates)
        self._finalists[number] = Finalist(number, candidate, rates, objective.value(rates), not broken)

    def _neighbour(self) -> Candidate | None:
        """The search closes in on its best finalist, so that one's transcripts make the best drafts."""
        return min(self.finalists, key=lambda finalist: finalist.mean).candidate if self._finalists else None

    def _tick_until_deadline(self) -> None:
        self._tick()
        if self._budget.seconds_left == 0:
            raise _OutOfTime


def _best_first(trials: Sequence[Trial]) -> list[Trial]:
    return sorted((trial for trial in trials if trial.value is not None), key=lambda trial: trial.value or 0.0)
