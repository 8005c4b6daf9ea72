"""A run's results become its summary."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict

import numpy as np
from numpy.typing import NDArray

from evomerge.evaluation.bootstrap import Resampled, Unit, resample, units
from evomerge.evaluation.counts import Edits
from evomerge.searching.problem import Candidate, Problem
from evomerge.searching.results import Results
from evomerge.searching.samples import Selection
from evomerge.searching.space import BASE
from evomerge.searching.standings import Finalist
from evomerge.store.run_folder import RunFolder, RunRecord
from evomerge.store.summary import (
    Change,
    Contrast,
    FailedTrial,
    Gap,
    Kinds,
    ModelResult,
    SetSize,
    Split,
    SplitRates,
    SplitResult,
    Summary,
)


def _kinds(edits: Sequence[Edits]) -> Kinds:
    length = sum(one.length for one in edits)
    return Kinds(**{kind: sum(getattr(one, kind) for one in edits) / length for kind in Kinds.model_fields})


def _change(resampled: Resampled) -> Change:
    return Change(mean=resampled.mean, interval=list(ends) if (ends := resampled.interval) else None)


class Summariser:
    def __init__(self, problem: Problem, results: Results, folder: RunFolder, ranking: Sequence[Finalist]) -> None:
        self._problem, self._results, self._folder, self._ranking = problem, results, folder, ranking
        self._winner = ranking[0]

    def summary(
        self, record: RunRecord, trials: int, failures: Mapping[int, str], notes: list[str], complete: bool
    ) -> Summary:
        def of_finalist(finalist: Finalist, tested: bool) -> ModelResult:
            times = record.refitted_finalists if finalist.refitted else record.finalists
            seconds = None if finalist.trial is None else times.get(finalist.trial)
            return self._result(finalist.candidate, tested).model_copy(
                update={"trial": finalist.trial, "refitted": finalist.refitted, "seconds": seconds}
            )

        study = self._problem.study
        baselines = {name: self._baseline(candidate) for name, candidate in self._problem.baselines.items()}
        return Summary(
            complete=complete,
            trials=trials,
            seconds=round(record.seconds, 1),
            metrics=dict(self._problem.metrics),
            parents=list(study.models),
            best=of_finalist(self._winner, True),
            baselines=baselines,
            best_parents=self._best_parents([baselines.get(name, ModelResult()) for name in (BASE, *study.models)]),
            finalists=[of_finalist(finalist, False) for finalist in self._ranking if finalist.trial is not None],
            failures=[FailedTrial(trial=trial, reason=reason) for trial, reason in failures.items()],
            screening=record.screening,
            sizes={selection.split: self._sizes(selection) for selection in (self._results.dev, self._results.test)},
            out_of_domain=[name for name, domain in study.domains.items() if not domain.dev],
            notes=notes,
        )

    def _sizes(self, selection: Selection) -> dict[str, SetSize]:
        if self._results.missing(self._winner.candidate, selection):
            return {}
        sizes = {}
        for name, edits in self._results.edits(self._winner.candidate, selection, None).items():
            unit, unit_of = self._units(selection.split, name)
            length = sum(one.length for one in edits)
            sizes[name] = SetSize(utterances=len(edits), length=length, resampled=unit, units=int(unit_of.max()) + 1)
        return sizes

    def _units(self, split: Split, domain: str) -> tuple[Unit, NDArray[np.intp]]:
        return units([utterance.speaker for utterance in self._problem.data[split][domain].utterances])

    def _contrast(self, other: Candidate) -> Contrast:
        ours, theirs = (self._results.edits(one, self._results.test, None) for one in (self._winner.candidate, other))
        sets = {name: resample(ours[name], theirs[name], self._units("test", name)[1], name) for name in ours}
        overall = self._problem.objective.resampled(sets)
        domains = {name: _change(one) for name, one in sets.items()}
        return Contrast(mean=_change(overall) if overall else None, domains=domains)

    def _best_parents(self, models: list[ModelResult]) -> dict[Split, SplitRates]:
        dev = [model.dev.domains for model in models if model.dev]
        test = [model.test.domains for model in models if model.test]
        if len(dev) < len(models):
            return {}
        chosen = {domain: min(range(len(dev)), key=lambda index: dev[index][domain]) for domain in dev[0]}
        splits: dict[Split, list[dict[str, float]]] = {"dev": dev, "test": test}
        return {
            split: SplitRates(mean=self._problem.objective.mean(rates), domains=rates)
            for split, scored in splits.items()
            if len(scored) == len(models)
            and (rates := {domain: scored[index][domain] for domain, index in chosen.items() if domain in scored[0]})
        }

    def _result(self, candidate: Candidate, tested: bool) -> ModelResult:
        dev = self._split_result(candidate, self._results.dev)
        test = self._split_result(candidate, self._results.test) if tested else None
        drops = {d: test.domains[d] - dev.domains[d] for d in dev.domains if d in test.domains} if dev and test else {}
        return ModelResult(dev=dev, test=test, drop=self._problem.objective.mean(drops))

    def _baseline(self, candidate: Candidate) -> ModelResult:
        result = self._result(candidate, True)
        test = result.test and result.test.model_copy(update={"contrast": self._contrast(candidate)})
        return result.model_copy(update={"test": test})

    def _split_result(self, candidate: Candidate, selection: Selection) -> SplitResult | None:
        results, objective, base = self._results, self._problem.objective, self._problem.baselines[BASE]
        winner = self._winner.candidate
        if not selection.keys or any(results.missing(model, selection) for model in (candidate, winner)):
            return None
        guarded = selection.only([name for name in objective.guards if name in selection.indices])
        if results.missing(base, guarded):
            return None
        rates = results.rates(candidate, selection)
        mean, gaps = objective.mean(rates), results.differences(winner, candidate, selection)
        kinds = {name: _kinds(edits) for name, edits in results.edits(candidate, selection, None).items()}
        means = {kind: objective.mean({d: getattr(k, kind) for d, k in kinds.items()}) for kind in Kinds.model_fields}
        return SplitResult(
            kinds=kinds,
            mean_kinds=None if mean is None else Kinds.model_validate(means),
            mean=mean,
            domains=dict(rates),
            winner_gap=None if mean is None else Gap(**asdict(objective.difference(gaps))),
            broken_guards=list(objective.broken_guards(rates, results.rates(base, guarded))),
            utterances=self._folder.results_name(candidate.fingerprint, selection.split),
        )
