"""One comparison from end to end. Its candidates follow from the seed, so it resumes by finding their scores stored."""

import logging
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from evomerge.comparing.methods import Method, methods_of
from evomerge.comparing.table import Entry, Tabulator
from evomerge.evaluation.evaluator import Proxy
from evomerge.recipes.candidate import Candidate
from evomerge.scoring.interrupts import SearchInterrupted
from evomerge.scoring.proxies import Screening
from evomerge.scoring.subsets import Samples, Subset
from evomerge.scoring.workspace import Workspace, open_workspace
from evomerge.searching.race import Race
from evomerge.store.comparison import Comparison
from evomerge.study.loaded import LoadedStudy
from evomerge.study.space import BASE

Listener = Callable[[str], None]

_SLACK = 0.5
"""The standard errors by which a trial may be behind its method's defaults, and still go on."""

_FREE_TO_CHANGE = (
    "space.methods",
    "search.",
    "groups.",
    "calibration of ",
    "the code of the method ",
    "code of the space",
    "audio of the refit",
    "parents that keep their share",
)
"""Scores are kept by the weights, and nothing is stored that follows from these."""


def scoring_inputs(problem: LoadedStudy, command: str) -> dict[str, Any]:
    return {"command": command, **{k: v for k, v in problem.inputs().items() if not k.startswith(_FREE_TO_CHANGE)}}


def run_comparison(
    problem: LoadedStudy, out: Path, trials: int, listener: Listener | None, address: str | None
) -> Comparison:
    methods = methods_of(problem, trials)
    kept = [method.default.recipe for method in methods if method.default.recipe]
    with open_workspace(problem, out, address, scoring_inputs(problem, "compare"), kept) as workspace:
        for note in problem.notes:
            logging.getLogger("evomerge").warning(note)
        contest = _Contest(workspace, listener)
        entries = contest.run(methods)
        comparison = Tabulator(workspace).comparison(entries, trials, contest.failures, contest.notes)
        workspace.folder.ledger.write_json(workspace.folder.comparison, comparison.model_dump())
        return comparison


class _Contest:
    def __init__(self, workspace: Workspace, listener: Listener | None) -> None:
        self._workspace, self._listener, self._activity = workspace, listener, "calibrating"
        self._problem, self._results, self._scorer = workspace.problem, workspace.results, workspace.scorer
        self.failures: dict[str, str] = {}
        self.notes = list(self._problem.notes)
        if modules := self._problem.settings.space.modules:
            self.notes.append(f"The methods merge only {', '.join(modules)}, as `space.modules` says.")

    def run(self, methods: Sequence[Method]) -> list[Entry]:
        problem, dev = self._problem, self._results.dev
        self._workspace.calibrate(self._tick)
        self._activity = "scoring the base on dev"
        self._base = self._neighbour = problem.baselines[BASE]
        self._scorer.complete([self._base], dev, None, None, self._tick)

        defaults = {method.name: problem.candidate(method.default) for method in methods}
        self.failures |= self._score("scoring the defaults on dev", [(one, [dev]) for one in defaults.values()])
        defaults = {name: one for name, one in defaults.items() if name not in self.failures}
        self._neighbour = min(defaults.values(), key=self._rank, default=self._base)
        tuned = self._tune([method for method in methods if method.name in defaults], defaults)

        known = {one.fingerprint for one in defaults.values()}
        entries = [
            Entry("baseline", one)
            for name, one in problem.baselines.items()
            if name == BASE or name in problem.checkpoints or one.fingerprint not in known
        ]
        for name, default in defaults.items():
            entries += [Entry("default", default), *([Entry("tuned", tuned[name])] if name in tuned else [])]
        # Test sets are decoded only now, when every method's settings are fixed.
        for subset in (dev, self._results.test):
            self._activity = f"scoring the table's models on {subset.split}"
            self._scorer.complete([e.candidate for e in entries], subset, None, self._neighbour, self._tick)
        return entries

    def _tune(self, methods: Sequence[Method], defaults: dict[str, Candidate]) -> dict[str, Candidate]:
        """A method's defaults stay unless its best trial is better on all of dev, at full fidelity."""
        tuned = {method.name: defaults[method.name] for method in methods if method.trials}
        trials = [self._problem.candidate(start) for method in methods for start in method.trials]
        if not (trials and (leaders := self._race(trials, tuned))):
            return tuned
        failures = self._score("scoring the best trials on dev", [(one, [self._results.dev]) for one in leaders])
        self._note(failures)
        return tuned | {
            one.label: min(tuned[one.label], one, key=self._rank) for one in leaders if one.label not in failures
        }

    def _race(self, trials: Sequence[Candidate], defaults: dict[str, Candidate]) -> list[Candidate]:
        """Each method's best of those that end their race ahead of its defaults."""
        problem, results = self._problem, self._results
        lengths = {name: data.lengths for name, data in problem.data["dev"].items()}
        samples = Samples(lengths, problem.options.sample, problem.options.seed)
        screening = Screening(results, self._scorer, samples.check)
        screening.check(self._neighbour, self._base, self._tick, partial(setattr, self, "_activity"))
        self._activity, proxy = "screening the defaults", screening.proxy
        self._scorer.complete(defaults.values(), samples.pool, proxy, self._neighbour, self._tick)
        base, course = results.rates(self._base, results.guarded), samples.for_screening(0)
        races = {n: Race(results, problem.objective, base, one, course, proxy, _SLACK) for n, one in defaults.items()}
        entries = [(one, races[one.label].subsets(one)) for one in trials]
        self._note(self._score("tuning on dev", entries, proxy))

        best = {name: (races[name].outcome(one).value, one) for name, one in defaults.items()}
        for trial in trials:
            race = races[trial.label]
            if not any(results.missing(trial, sample, proxy) for sample in race.subsets(trial)):
                outcome = race.outcome(trial)
                if outcome.finished and outcome.value < best[trial.label][0]:
                    best[trial.label] = outcome.value, trial
        return [one for name, (_, one) in best.items() if one is not defaults[name]]

    def _note(self, failures: dict[str, str]) -> None:
        self.notes += [f"A trial of {name} failed: {reason}" for name, reason in failures.items()]

    def _score(
        self, activity: str, entries: Sequence[tuple[Candidate, Iterable[Subset]]], proxy: Proxy | None = None
    ) -> dict[str, str]:
        """The failures, by method."""
        failures, self._activity = {}, f"{activity}: 0 of {len(entries)} done"
        scored = self._scorer.score(entries, proxy, self._neighbour, self._tick)
        for done, (candidate, error) in enumerate(scored, 1):
            self._activity = f"{activity}: {done} of {len(entries)} done"
            if error:
                failures[candidate.label] = str(error)
        if failures:
            self._scorer.check_health(self._base, next(iter(failures.values())), self._tick)
        return dict(sorted(failures.items()))

    def _rank(self, candidate: Candidate) -> tuple[bool, float]:
        results, objective = self._results, self._problem.objective
        rates = results.rates(candidate, results.dev)
        return bool(objective.broken_guards(rates, results.rates(self._base, results.guarded))), objective.value(rates)

    def _tick(self) -> None:
        if self._workspace.stop.is_set():
            raise SearchInterrupted(None)
        if self._listener:
            self._listener(self._activity)
