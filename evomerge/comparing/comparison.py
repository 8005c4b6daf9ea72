"""One comparison from end to end. Its candidates follow from the seed, so it resumes by finding their scores stored."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from evomerge.comparing.methods import Method, methods_of
from evomerge.comparing.table import Entry, Tabulator
from evomerge.recipes.candidate import Candidate
from evomerge.scoring.proxies import ProxySelector
from evomerge.scoring.scorer import Plan, Whole
from evomerge.scoring.workspace import Workspace, open_workspace
from evomerge.searching.race import Race
from evomerge.store.comparison import Comparison
from evomerge.study.loaded import LoadedStudy
from evomerge.study.space import BASE
from evomerge.workers.choice import PoolChoice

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
    "code of the sampler",
    "audio of the refit",
    "parents that keep their share",
)
"""Scores are kept by the weights, and nothing is stored that follows from these."""


def scoring_inputs(study: LoadedStudy, command: str) -> dict[str, Any]:
    return {"command": command, **{k: v for k, v in study.inputs().items() if not k.startswith(_FREE_TO_CHANGE)}}


def run_comparison(study: LoadedStudy, out: Path, pool: PoolChoice, trials: int, listener: Listener) -> Comparison:
    methods = methods_of(study, trials)
    kept = [method.default.recipe for method in methods if method.default.recipe]
    with open_workspace(study, out, pool, scoring_inputs(study, "compare"), kept) as workspace:
        with workspace.monitor.calling(lambda: listener(workspace.monitor.activity)):
            workspace.fitter.calibrate()
            tuner = _Tuner(workspace)
            entries = tuner.run(methods)
        comparison = Tabulator(workspace).comparison(entries, trials, tuner.failures, tuner.notes)
        workspace.folder.ledger.write_json(workspace.folder.comparison, comparison.model_dump())
        return comparison


class _Tuner:
    """Scores each method at its defaults, and races its other settings against those."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._study = workspace.study
        self._results = workspace.results
        self._neighbour = self._results.base
        self.failures: dict[str, str] = {}
        self.notes = list(self._study.notes)
        if modules := self._study.settings.space.modules:
            self.notes.append(f"The methods merge only {', '.join(modules)}, as `space.modules` says.")

    def run(self, methods: Sequence[Method]) -> list[Entry]:
        study, results = self._study, self._results
        all_of_dev = Whole(results, results.dev)
        self._complete("scoring the base on dev", [results.base], all_of_dev)
        self._complete("scoring the guards' baseline on dev", [results.rival], Whole(results, results.guarded))

        defaults = {method.name: study.candidate(method.default) for method in methods}
        failures = self._score("scoring the defaults on dev", [(one, all_of_dev) for one in defaults.values()])
        self.failures = dict(sorted(failures))
        defaults = {name: one for name, one in defaults.items() if name not in self.failures}
        self._neighbour = min(defaults.values(), key=self._rank, default=results.base)
        tuned = self._tune([method for method in methods if method.name in defaults], defaults)

        known = {one.fingerprint for one in defaults.values()}
        entries = [
            Entry("baseline", one)
            for name, one in study.baselines.items()
            if name == BASE or name in study.checkpoints or one.fingerprint not in known
        ]
        for name, default in defaults.items():
            entries += [Entry("default", default), *([Entry("tuned", tuned[name])] if name in tuned else [])]
        # Test sets are decoded only now, when every method's settings are fixed.
        candidates = [entry.candidate for entry in entries]
        for subset in (results.dev, results.test):
            self._complete(f"scoring the table's models on {subset.split}", candidates, Whole(results, subset))
        return entries

    def _tune(self, methods: Sequence[Method], defaults: dict[str, Candidate]) -> dict[str, Candidate]:
        """A method's defaults stay unless its best trial is better on all of dev, at full fidelity."""
        tuned = {method.name: defaults[method.name] for method in methods if method.trials}
        trials = [self._study.candidate(start) for method in methods for start in method.trials]
        leaders = self._race(trials, tuned) if trials else []
        # Resumed on other hardware, the races have another proxy. What led before must not be lost by that.
        dev = self._results.dev
        leaders += [one for one in trials if one not in leaders and not self._results.missing(one, dev)]
        all_of_dev = Whole(self._results, dev)
        for leader in self._score_trials("scoring the best trials on dev", [(one, all_of_dev) for one in leaders]):
            tuned[leader.label] = min(tuned[leader.label], leader, key=self._rank)
        return tuned

    def _race(self, trials: Sequence[Candidate], defaults: dict[str, Candidate]) -> list[Candidate]:
        """Each method's best of those that end their race ahead of its defaults."""
        results, samples = self._results, self._workspace.samples
        proxy = ProxySelector(self._workspace).check(self._neighbour)
        self._complete("screening the defaults", list(defaults.values()), Whole(results, samples.pool, proxy))
        races = {name: Race(results, one, samples.for_round(0), proxy, _SLACK) for name, one in defaults.items()}
        best = {name: (races[name].outcome(one).value, one) for name, one in defaults.items()}
        for trial in self._score_trials("tuning on dev", [(one, races[one.label]) for one in trials]):
            outcome = races[trial.label].outcome(trial)
            if outcome.finished and outcome.value < best[trial.label][0]:
                best[trial.label] = outcome.value, trial
        return [one for name, (_, one) in best.items() if one is not defaults[name]]

    def _complete(self, activity: str, candidates: Sequence[Candidate], plan: Plan) -> None:
        self._workspace.monitor.activity = activity
        self._workspace.scorer.complete(candidates, plan, self._neighbour)

    def _score_trials(self, activity: str, plans: Sequence[tuple[Candidate, Plan]]) -> list[Candidate]:
        """Returns those that did not fail."""
        failures = dict(self._score(activity, plans))
        self.notes += [f"A trial of {name} failed: {reason}" for name, reason in sorted(failures.items())]
        return [trial for trial, plan in plans if not plan.next_request(trial)]

    def _score(self, activity: str, plans: Sequence[tuple[Candidate, Plan]]) -> list[tuple[str, str]]:
        """Returns the method and the reason of each failure."""
        monitor, failures = self._workspace.monitor, []
        monitor.activity = f"{activity}: 0 of {len(plans)} done"
        for done, (candidate, failure) in enumerate(self._workspace.scorer.run(plans, self._neighbour), 1):
            monitor.activity = f"{activity}: {done} of {len(plans)} done"
            if failure:
                failures.append((candidate.label, str(failure)))
        return failures

    def _rank(self, candidate: Candidate) -> tuple[bool, float]:
        results, objective = self._results, self._study.objective
        rates = results.rates(candidate, results.dev)
        return bool(objective.broken_guards(rates, results.rival_rates)), objective.value(rates)
