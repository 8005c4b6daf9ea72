"""The schedule of a search: start, refit, retreat from broken guards, and sample until nothing more is gained.

Everything in a round depends on the seed and on earlier rounds alone. So a resumed search walks the same schedule from
the top, finds the early answers stored, and goes on where it stopped.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace

from evomerge.recipes.candidate import Candidate
from evomerge.recipes.recipe import Recipe
from evomerge.scoring.proxies import ProxySelector
from evomerge.scoring.workspace import Workspace
from evomerge.searching.budget import Budget, OutOfTime
from evomerge.searching.finalists import FinalistSelector
from evomerge.searching.incumbent import Incumbent, Undecodable
from evomerge.searching.leaderboard import REFIT_BENEFIT
from evomerge.searching.refitting import Refitter, RefitUnavailable
from evomerge.searching.rounds import Rounds
from evomerge.searching.samplers.probes import combinations, retreats
from evomerge.searching.samplers.sampler import POPULATION, Opening, checked
from evomerge.searching.trials import Trial, TrialLog, best_trial
from evomerge.study.correcting import share_dimensions
from evomerge.study.objective import EVIDENCE
from evomerge.study.space import Point, Start

_START_SLACK, _PROBE_SLACK, _SAMPLER_SLACK = 2.0, 1.0, 0.25
"""In standard errors. All else builds on the best starting point. A probe is tried only once, and one that is let go by
bad luck may leave a harmful parent in. But a loser still informs the sampler, so its trials are let go quickly."""

_PROMISING = 1.0
"""The lead, in standard errors, for which a trial is decoded, and then made a finalist. A start needs none."""

PATIENCE = 4
"""So many generations without a gain end the search."""

_REFIT_CHECKS = 0.8
"""What racing a refit and judging its guards costs, in full decodings of the pool."""


class _LimitReached(Exception):
    """A round was cut short, since no trial is left or there is no time for one."""


class Schedule:
    """Decides which points become trials, and which trials are decoded and may become finalists."""

    def __init__(self, workspace: Workspace, log: TrialLog, budget: Budget, finalists: FinalistSelector) -> None:
        self._workspace = workspace
        self._study = workspace.study
        self._log = log
        self._budget = budget
        self._finalists = finalists
        self._proxies = ProxySelector(workspace)
        self._rounds = Rounds(workspace, log, budget)
        self._refitter = Refitter(workspace, budget)
        self.notes = self._refitter.notes
        self.incumbent: Incumbent | None = None
        self._dimensions = list(self._study.space.dimensions)
        self._refitted: Candidate | None = None
        """The merge whose corrections the trials get."""

        self._is_refit_due = True
        self._stored_trials = len(log.trials)

    def run(self) -> None:
        self._expect(self._opening_trials, sampler_rounds=PATIENCE, finalists=1.5)
        self._finalists.open(self._study.starts[0])
        self._best = self._log.trials[0]
        self._lead = self.incumbent = Incumbent(self._workspace, self._proxies, self._best.candidate)
        self._lead.heeds_guards = not self._refits_first
        with suppress(OutOfTime, _LimitReached, RefitUnavailable):
            self._search()
        self._workspace.scorer.cancel_foreseen()
        with suppress(OutOfTime):
            self._close()

    @property
    def _refits_first(self) -> bool:
        """A front has no one point to refit beforehand."""
        return bool(self._study.calibration.teachers) and not self._study.objective.is_multiple

    @property
    def _merge_holds_guards(self) -> bool:
        leader = self._finalists.leader
        return leader.trial is not None and leader.holds_guards

    @property
    def _opening_trials(self) -> int:
        """About: the starts, and a probe for each parent."""
        return len(self._study.starts) + len(self._study.settings.models)

    @property
    def _starts(self) -> list[Trial]:
        return self._log.trials[: len(self._study.starts)]

    @property
    def _starts_by_value(self) -> list[Trial]:
        return sorted((trial for trial in self._starts if trial.outcome), key=lambda trial: trial.value or 0)

    @property
    def _to_refit(self) -> Trial:
        """The best trial. If that is one parent alone, which no refit improves, the best start that is a merge."""
        others = self._starts_by_value if self._study.format > 1 and self._refits_first else []
        merges = (one for one in (self._best, *others) if self._refitter.work(one.candidate.recipe))
        return next(merges, self._best)

    def _search(self) -> None:
        """A refit that has begun is decoded and scored whatever the time, or all that was kept for it would be lost."""
        study = self._study
        with self._in_time():
            self._expect(self._opening_trials, PATIENCE)
            self._play(study.starts[1:], _START_SLACK, lead=0)
            if study.options.sampler_class.probes_first:
                self._probe()
            self._follow_earlier_trials()
        if self._refits_first:
            self._refit()
        with self._in_time():
            self._retreat()
            self._offer(self._best.number, self._lead.candidate, 0.0, even_in_doubt=True)
            self._fall_back_on_starts()
            self._sample()

    def _sample(self) -> None:
        """A limit of trials that the user has set is used up, however little it gains."""
        options = self._study.options
        tried = [replace(trial, point=self._point_of(trial)) for trial in self._log.trials[: self._rounds.next_trial]]
        opening = Opening(
            tried[: len(self._starts)], tried, self._point_of(self._best), is_refitted=bool(self._refitted)
        )
        sampler = options.sampler_class(self._dimensions, opening, options.seed)
        stale = 0
        while (stale < PATIENCE or options.trials) and (points := checked(sampler, sampler.ask(), self._dimensions)):
            self._expect(0, PATIENCE - stale)
            before = self._lead.candidate, self._finalists.rivals
            upcoming = checked(sampler, sampler.upcoming(), self._dimensions)
            sampler.tell(self._play(points, _SAMPLER_SLACK, upcoming=upcoming))
            self._lead.end_round()
            stale = stale + 1 if (self._lead.candidate, self._finalists.rivals) == before else 0
        if stale >= PATIENCE:
            self.notes.append(f"The search ended by itself, after {stale} generations without a gain.")

    def _probe(self) -> None:
        """A refit would undo a change of scale, so before one only the probes that change the models are tried."""
        origin, space, plan = self._best, self._study.space, self._study.calibration
        probes = list(space.probes(origin.point))
        if self._refits_first and plan.teachers_of(origin.candidate.recipe):
            probes = [one for one in probes if _models(space.recipe(one.point)) != _models(space.recipe(origin.point))]
        self._expect(len(probes), PATIENCE)
        gains = [trial for trial in self._play(probes, _PROBE_SLACK) if trial.is_ahead(_PROMISING)]
        self._play(combinations(origin, gains), _PROBE_SLACK)

    def _follow_earlier_trials(self) -> None:
        """What a release with another schedule tried after its opening is passed over. Its winner is taken."""
        if self._rounds.next_trial < (earlier := self._workspace.writer.record.earlier_trials or 0):
            self._rounds.next_trial = earlier
            self._take(self._log.trials[self._finalists.leaderboard.best_to_refit(earlier)])

    def _refit(self) -> None:
        """The best trial gives way to its own refit unless that is clearly the worse. Another's must beat it."""
        lead, origin = self._lead, self._to_refit
        self._expect(0, PATIENCE)
        self._is_refit_due = False
        self._budget.reserve = 0.0
        lead.heeds_guards = True
        refitted = self._refitter.refit(origin, self._proxies.check(self._finalists.latest))
        self._expect(0, PATIENCE, finalists=1)
        try:
            lead.take(refitted if refitted and origin is self._best else self._best.candidate)
            if refitted and origin is not self._best and not lead.challenge(refitted):
                self.notes.append(f"The refit of trial {origin.number} did not beat trial {self._best.number}.")
                refitted = None
        except Undecodable as error:
            raise self._refitter.failure(origin.number, error) from None
        unrefitted = self._best
        if refitted:
            self._best = origin
            self._refitted = refitted
            self._dimensions += share_dimensions(refitted.recipe, self._dimensions)
            self._offer(origin.number, refitted, -REFIT_BENEFIT, even_in_doubt=True)
        with self._in_time():
            self._offer(unrefitted.number, unrefitted.candidate, 0.0)

    def _retreat(self) -> None:
        """Step by step, until the guards hold. If the incumbent has no lambda, a start retreats."""
        if self._study.objective.is_multiple:
            return
        others = [] if self._refitted else self._starts_by_value
        paths = (self._distinct_retreats(self._point_of(trial)) for trial in (self._best, *others))
        for start in next(filter(None, paths), []):
            if self._lead.guards.holds:
                return
            self._expect(2, 2 * PATIENCE, finalists=1)
            is_in_doubt = self._lead.guards.may_hold
            [trial] = self._race([start], _SAMPLER_SLACK)
            with self._blaming(trial.number):
                if self._is_sound(trial) and not self._steps_to(trial) and is_in_doubt:
                    return

    def _steps_to(self, trial: Trial) -> bool:
        """Make it the incumbent if it is the safer, or else the better. A mere doubt is not worth a clear loss."""
        lead = self._lead
        guards = lead.guards_with(trial.candidate)
        if lead.guards.may_hold:
            is_safer = guards.holds and not lead.is_far_ahead_of(trial.candidate)
        else:
            is_safer = guards.may_hold
        if is_safer:
            self._take(trial)
        elif trial.is_ahead(0) and (guards.may_hold or not lead.guards.may_hold) and lead.challenge(trial.candidate):
            self._best = trial
        return self._best is trial

    def _fall_back_on_starts(self) -> None:
        """While only the base holds the guards, a start that lost on its mean may still be the best that holds them."""
        for trial in self._starts_by_value if self._study.objective.guards else ():
            if self._merge_holds_guards:
                return
            if self._finalists.has_tried(trial.candidate):
                continue
            with self._blaming(trial.number):
                if self._is_sound(trial) and self._lead.may_hold_guards_with(trial.candidate):
                    self._offer(trial.number, trial.candidate, 0.0, even_in_doubt=True)

    def _point_of(self, trial: Trial) -> Point:
        """One from before the refit lacks the shares of its corrections, and gets their centres."""
        return {**{dimension.name: 0.5 for dimension in self._dimensions}, **trial.point}

    def _distinct_retreats(self, point: Point) -> list[Start]:
        recipe = self._study.space.recipe
        steps = list(retreats(point, self._dimensions, to_earlier=bool(self._study.emphases)))
        before = [point, *(step.point for step in steps)]
        return [step for step, last in zip(steps, before, strict=False) if recipe(step.point) != recipe(last)]

    def _play(
        self, points: Sequence[Start], slack: float, lead: float = _PROMISING, upcoming: Sequence[Start] = ()
    ) -> list[Trial]:
        """One round: race the points, and decode the best if it is `lead` standard errors ahead."""
        first = self._rounds.next_trial
        try:
            trials = self._race(points, slack, upcoming)
        except _LimitReached:
            self._judge(self._log.trials[first:], lead)
            raise
        self._judge(trials, lead)
        return trials

    def _race(self, points: Sequence[Start], slack: float, upcoming: Sequence[Start] = ()) -> list[Trial]:
        """Starting points lie far apart, where expected errors have a bias and no advantage. So they are decoded."""
        if not points:
            return []
        if self._is_refit_due and not self._is_replaying:
            self._budget.keep_time_for(self._refitter.work(self._to_refit.candidate.recipe))
        if not self._rounds.can_begin:
            raise _LimitReached
        proxy = self._proxies.check(self._finalists.latest)
        self._workspace.writer.set_screening(proxy.name if proxy else "exact")
        samples = self._workspace.samples.for_round(self._rounds.number)
        if self._study.objective.is_multiple:
            race = self._finalists.race(samples, proxy, slack)
        else:
            race = self._lead.race(samples, self._proxies.signal if self._rounds.number else proxy, slack)
        trials = self._rounds.play(points, race, self._refitted, upcoming)
        if len(trials) < len(points):
            raise _LimitReached
        return trials

    def _judge(self, trials: Sequence[Trial], lead: float) -> None:
        ahead = [trial for trial in trials if trial.is_ahead(lead)]
        best = best_trial(ahead) if ahead else None
        if self._study.objective.is_multiple:
            if best and self._finalists.promote(best.number, best.candidate, self._proxies.proxy, lead):
                self._best = best
            self._finalists.widen_front(trials, lead, self._proxies.proxy)
        elif best and self._is_sound(best):
            self._workspace.monitor.activity = f"decoding trial {best.number}"
            with self._blaming(best.number):
                if self._lead.challenge(best.candidate):
                    self._best = best
                    if self._lead.heeds_guards:
                        self._offer(best.number, best.candidate, lead, even_in_doubt=True)

    def _take(self, trial: Trial) -> None:
        self._workspace.monitor.activity = f"decoding trial {trial.number}"
        self._lead.take(trial.candidate)
        self._best = trial

    def _offer(self, number: int, candidate: Candidate, lead: float, even_in_doubt: bool = False) -> None:
        """As a finalist, if it holds the guards and is `lead` standard errors ahead of the leader.

        Among many trials some hold a guard by luck, so one that is to displace a merge must hold it by a margin.
        Between one that holds and one in doubt, the first has the benefit, as it has on the leaderboard.
        """
        if self._finalists.has_tried(candidate):
            return
        refitted = candidate == self._refitted
        with self._blaming(number):
            guards = self._lead.guards_with(candidate)
            if not guards.holds:
                is_fit = even_in_doubt and guards.may_hold and not self._study.objective.is_multiple
                lead = lead if self._finalists.leader.is_in_doubt else EVIDENCE
            elif self._finalists.leader.is_in_doubt:
                is_fit = True
                lead = -EVIDENCE
            else:
                is_later = number >= len(self._starts) and not refitted and self._merge_holds_guards
                is_fit = not is_later or self._lead.holds_guards_by_a_margin(candidate)
            if is_fit:
                self._finalists.promote(number, candidate, self._proxies.proxy, lead, refitted)

    def _close(self) -> None:
        """A search that has not come to its refit has it now. If none holds the guards, the best is still scored."""
        record, trials = self._workspace.writer.record, self._log.trials
        if self._is_refit_due and self._study.calibration.teachers:
            if (recorded := [*record.lost_refits, *record.refits]) and len(trials) == self._stored_trials:
                self._best = trials[recorded[-1]]
            elif self._study.objective.is_multiple:
                self._best = trials[self._finalists.leaderboard.best_to_refit(len(trials))]
            with suppress(RefitUnavailable):
                self._refit()
        self._budget.reserve = 0.0
        with self._in_time():
            self._offer(self._best.number, self._best.candidate, 0.0, even_in_doubt=True)
            self._fall_back_on_starts()
            if self._finalists.leaderboard.ranking[0].trial is None and not self._lead.guards.holds:
                values = self._lead.decoded
                decoded = [trial for trial in trials if trial.candidate.fingerprint in values]
                best = min(decoded, key=lambda trial: values[trial.candidate.fingerprint], default=self._best)
                self._finalists.score_for_the_record(best)

    def _is_sound(self, trial: Trial) -> bool:
        return bool(trial.outcome) and trial.number not in self._workspace.writer.record.failed_finalists

    @contextmanager
    def _blaming(self, number: int) -> Iterator[None]:
        try:
            yield
        except Undecodable as error:
            self._workspace.writer.fail_finalist(number, f"when it was decoded, {error}")

    @property
    def _is_replaying(self) -> bool:
        """Stored rounds take no time to speak of, and must be walked through whatever is left."""
        return self._rounds.next_trial < len(self._log.trials)

    def _in_time(self) -> AbstractContextManager[None]:
        return self._workspace.monitor.calling(lambda: None if self._is_replaying else self._budget.check_spent())

    def _expect(self, trials: int, sampler_rounds: int, finalists: float = 0) -> None:
        """Tell the budget what is likely still to come."""
        work = finalists * len(self._workspace.results.dev.keys)
        if self._is_refit_due and self._study.calibration.teachers:
            work += self._refitter.work(self._study.space.recipe(self._study.starts[0].point))
            work += _REFIT_CHECKS * len(self._workspace.samples.pool.keys)
        self._budget.expect(work, trials + sampler_rounds * (POPULATION + 1), len(self._log.trials))


def _models(recipe: Recipe) -> list[tuple[str, ...]]:
    return [block.contributors for block in recipe.blocks().values()]
