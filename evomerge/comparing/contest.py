"""One comparison from end to end. Its candidates follow from the seed, so it resumes by finding their scores stored."""

import logging
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from evomerge.comparing.methods import Method, methods_of
from evomerge.comparing.standings import Entry, Tabulator
from evomerge.files import write_json
from evomerge.searching.interrupts import SearchInterrupted
from evomerge.searching.problem import Candidate, Problem
from evomerge.searching.racing import Race
from evomerge.searching.samples import Samples, Selection
from evomerge.searching.space import BASE
from evomerge.searching.workspace import Workspace, open_workspace
from evomerge.store.comparison import Comparison

Listener = Callable[[str], None]

_SLACK = 1.0
"""The standard errors by which a trial may be behind its method's defaults, and still go on."""

_FREE_TO_CHANGE = ("space.methods", "search.", "groups.", "calibration of ", "the code of the method ")
"""Scores are kept by the weights, and nothing is stored that follows from these."""


def scoring_inputs(problem: Problem, command: str) -> dict[str, Any]:
    return {"command": command, **{k: v for k, v in problem.inputs().items() if not k.startswith(_FREE_TO_CHANGE)}}


def run_comparison(
    problem: Problem, out: Path, trials: int, listener: Listener | None, address: str | None
) -> Comparison:
    methods = methods_of(problem, trials)
    kept = [method.default.recipe for method in methods if method.default.recipe]
    with open_workspace(problem, out, address, scoring_inputs(problem, "compare"), kept) as workspace:
        for note in problem.notes:
            logging.getLogger("evomerge").warning(note)
        contest = _Contest(workspace, listener)
        entries = contest.run(methods)
        comparison = Tabulator(workspace).comparison(entries, trials, contest.failures, contest.notes)
        write_json(workspace.folder.comparison, comparison.model_dump())
        return comparison


class _Contest:
    def __init__(self, workspace: Workspace, listener: Listener | None) -> None:
        self._workspace, self._listener, self._activity = workspace, listener, "calibrating"
        self._problem, self._results, self._scorer = workspace.problem, workspace.results, workspace.scorer
        self.failures: dict[str, str] = {}
        self.notes = list(self._problem.notes)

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
        for selection in (dev, self._results.test):
            self._activity = f"scoring the table's models on {selection.split}"
            self._scorer.complete([e.candidate for e in entries], selection, None, self._neighbour, self._tick)
        return entries

    def _tune(self, methods: Sequence[Method], defaults: dict[str, Candidate]) -> dict[str, Candidate]:
        """Trials race against their own method's defaults, which stay unless one is better on all of dev."""
        problem, results = self._problem, self._results
        lengths = {name: data.lengths for name, data in problem.data["dev"].items()}
        samples = Samples(lengths, problem.options.sample, problem.options.seed).for_base
        base = results.rates(self._base, results.guarded)
        races = {
            name: Race(results, problem.objective, base, one, samples, None, _SLACK) for name, one in defaults.items()
        }
        trials = [problem.candidate(start) for method in methods for start in method.trials]
        failures = self._score("tuning on dev", [(one, races[one.label].selections(one)) for one in trials])
        self.notes += [f"A trial of {name} failed: {reason}" for name, reason in failures.items()]
        tuned = {method.name: defaults[method.name] for method in methods if method.trials}
        for trial in trials:
            has_finished = all(not results.missing(trial, sample) for sample in races[trial.label].selections(trial))
            if has_finished and races[trial.label].outcome(trial).finished:
                tuned[trial.label] = min(tuned[trial.label], trial, key=self._rank)
        return tuned

    def _score(self, activity: str, entries: Sequence[tuple[Candidate, Iterable[Selection]]]) -> dict[str, str]:
        """The failures, by method."""
        failures, self._activity = {}, f"{activity}: 0 of {len(entries)} done"
        for done, (candidate, error) in enumerate(self._scorer.score(entries, None, self._neighbour, self._tick), 1):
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
