"""A run's results become its summary."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from evomerge.evaluation.counts import Edits
from evomerge.evaluation.terms import TermCounts
from evomerge.recipes.candidate import Candidate
from evomerge.scoring.intervals import Intervals, as_change
from evomerge.scoring.subsets import Subset
from evomerge.scoring.workspace import Workspace
from evomerge.searching.leaderboard import Finalist, pareto_front
from evomerge.searching.outputs.decision import decide
from evomerge.searching.outputs.description import describe
from evomerge.searching.trials import Trial
from evomerge.store.summary import (
    Contrast,
    Example,
    FailedTrial,
    Gap,
    Kinds,
    ModelResult,
    Split,
    SplitRates,
    SplitResult,
    Summary,
    TermResult,
)
from evomerge.study.domains import terms_part
from evomerge.study.objective import Rates
from evomerge.study.space import BASE

_EXAMPLES = 5


def _kinds(edits: Sequence[Edits]) -> Kinds:
    length = max(1, sum(one.length for one in edits))
    return Kinds(**{kind: sum(getattr(one, kind) for one in edits) / length for kind in Kinds.model_fields})


class Summariser:
    """Compares the winner with the baselines and the other finalists, as far as they have been scored."""

    def __init__(self, workspace: Workspace, ranking: Sequence[Finalist]) -> None:
        self._study = workspace.study
        self._results = workspace.results
        self._folder = workspace.folder
        self._record = workspace.writer.record
        self._intervals = Intervals(workspace.study, workspace.results)
        self._ranking = ranking
        self._winner = ranking[0]

    def summary(self, trials: Sequence[Trial], notes: list[str], complete: bool) -> Summary:
        record = self._record
        failures = {trial.number: trial.failure for trial in trials if trial.failure} | record.failed_finalists

        def of_finalist(finalist: Finalist, tested: bool) -> ModelResult:
            times = record.finalist_times(finalist.refitted)
            seconds = None if finalist.trial is None else times.get(finalist.trial)
            return self._result(finalist.candidate, tested).model_copy(
                update={"trial": finalist.trial, "refitted": finalist.refitted, "seconds": seconds}
            )

        settings, results, winner = self._study.settings, self._results, self._winner.candidate
        finalists = [finalist for finalist in self._ranking if finalist.trial is not None]
        baselines = {name: self._baseline(name, candidate) for name, candidate in self._study.baselines.items()}
        summary = Summary(
            complete=complete,
            against=self._study.against,
            description=describe(self._winner, list(settings.models), bool(self._study.emphases)),
            trials=sum(trial.outcome is not None for trial in trials),
            seconds=round(record.seconds, 1),
            metrics=dict(self._study.metrics)
            | {terms_part(n): "terms" for n, d in settings.domains.items() if d.terms},
            parents=list(settings.models),
            best=of_finalist(self._winner, True),
            baselines=baselines,
            best_parents=self._best_parents([baselines.get(name, ModelResult()) for name in (BASE, *settings.models)]),
            finalists=[of_finalist(finalist, False) for finalist in finalists],
            failures=[FailedTrial(trial=trial, reason=reason) for trial, reason in failures.items()],
            screening=record.screening,
            sizes={
                subset.split: {} if results.missing(winner, subset) else self._intervals.sizes(winner, subset)
                for subset in (results.dev, results.test)
            },
            out_of_domain=[name for name, domain in settings.domains.items() if not domain.dev],
            earlier_domains=list(self._study.earlier_domains),
            earlier_run=next(iter(self._study.emphases), None),
            model_labelled=self._study.labellers,
            groups=self._study.objective.groups,
            objectives=self._study.objective.aims,
            trades_off=self._study.objective.is_multiple,
            pareto=[finalists.index(finalist) for finalist in pareto_front(self._ranking)],
            examples=self._examples(),
            terms=list(self._terms()),
            notes=self._study.notes + notes,
        )
        objective = self._study.objective
        decision = decide(summary, objective.members(None), objective.guards) if complete else None
        return summary.model_copy(update={"decision": decision})

    def _contrast(self, other: Candidate, subset: Subset) -> Contrast:
        objective = self._study.objective
        sets = self._intervals.resampled(self._winner.candidate, other, subset)
        return Contrast(
            mean=as_change(overall) if (overall := objective.resampled(sets)) else None,
            domains={name: as_change(one) for name, one in sets.items()},
            groups={name: as_change(one) for name in objective.groups if (one := objective.resampled(sets, name))},
        )

    def _examples(self) -> list[Example]:
        """From test, once the winner and the base have been scored on it."""
        study, results = self._study, self._results
        pair = results.base, self._winner.candidate
        for subset in (results.test, results.dev):
            base, winner = (results.of(candidate, subset.split) for candidate in pair)
            if keys := [key for key in subset.keys if key in base and key in winner]:
                break
        metrics = study.metrics
        changes = {k: winner[k].edits(metrics[k[0]]).errors - base[k].edits(metrics[k[0]]).errors for k in keys}
        improved = sorted((key for key in keys if changes[key] < 0), key=lambda key: changes[key])
        harmed = sorted((key for key in keys if changes[key] > 0), key=lambda key: -changes[key])
        examples = []
        for key in improved[:_EXAMPLES] + harmed[:_EXAMPLES]:
            data = study.data[subset.split][key[0]]
            utterance = data.utterances[key[1]]
            reference, by_base = data.compared(key[1], base[key].hypothesis)
            _, by_winner = data.compared(key[1], winner[key].hypothesis)
            normalised = {"reference": reference, "base": by_base, "winner": by_winner}
            examples.append(
                Example(split=subset.split, domain=key[0], id=utterance.id, change=changes[key], **normalised)
            )
        return examples

    def _terms(self) -> Iterator[TermResult]:
        study, results, absent = self._study, self._results, TermCounts(0, 0, 0)
        pair = self._winner.candidate, results.rival
        for domain in (name for name, own in study.settings.domains.items() if own.terms):
            subset = (results.test if domain in results.test.indices else results.dev).only([domain])
            if any(results.missing(model, subset) for model in pair):
                continue
            heard = (results.of(model, subset.split) for model in pair)
            texts = ({index: own[domain, index].hypothesis for index in subset.indices[domain]} for own in heard)
            ours, theirs = map(study.data[subset.split][domain].count_terms, texts)
            for term in ours | theirs:
                own, rival = ours.get(term, absent), theirs.get(term, absent)
                counts = asdict(own) | {"rival_heard": rival.heard, "rival_found": rival.found}
                yield TermResult(split=subset.split, domain=domain, term=term, **counts)

    def _rates(self, rates: Rates) -> SplitRates:
        objective = self._study.objective
        groups = {name: mean for name in objective.groups if (mean := objective.mean(rates, name)) is not None}
        return SplitRates(mean=objective.mean(rates), domains=dict(rates), groups=groups)

    def _best_parents(self, models: list[ModelResult]) -> dict[Split, SplitRates]:
        """Among those that were scored on a domain."""
        dev = [model.dev.domains for model in models if model.dev]
        if len(dev) < len(models):
            return {}
        chosen = {d: min(range(len(dev)), key=lambda index: dev[index].get(d, math.inf)) for d in dev[0]}
        found: dict[Split, SplitRates] = {"dev": self._rates({d: dev[index][d] for d, index in chosen.items()})}
        test = [model.test.domains if model.test else {} for model in models]
        tested = {domain: test[index] for domain, index in chosen.items() if domain in test[0]}
        if tested and all(domain in rates for domain, rates in tested.items()):
            found["test"] = self._rates({domain: rates[domain] for domain, rates in tested.items()})
        return found

    def _result(self, candidate: Candidate, tested: bool, own: Sequence[str] = ()) -> ModelResult:
        """It has figures for a whole split, or else for its `own` domains."""
        dev = self._scored(candidate, self._results.dev, own)
        test = self._scored(candidate, self._results.test, own) if tested else None
        drops = {d: test.domains[d] - dev.domains[d] for d in dev.domains if d in test.domains} if dev and test else {}
        drops = {domain: drop for domain, drop in drops.items() if domain not in self._study.labellers}
        return ModelResult(dev=dev, test=test, drop=self._study.objective.mean(drops))

    def _baseline(self, name: str, candidate: Candidate) -> ModelResult:
        """On dev, which flatters the winner, only the base and the rival get intervals: they show forgetting."""
        result, results = self._result(candidate, True, self._study.own_domains.get(name, ())), self._results
        for subset in (results.test, results.dev) if name in (BASE, self._study.against) else (results.test,):
            if scored := getattr(result, subset.split):
                contrast = self._contrast(candidate, subset.only([d for d in subset.indices if d in scored.domains]))
                contrast = contrast.model_copy(update=self._covered(contrast, subset))
                result = result.model_copy(update={subset.split: scored.model_copy(update={"contrast": contrast})})
        return result

    def _scored(self, candidate: Candidate, subset: Subset, own: Sequence[str]) -> SplitResult | None:
        if not (own and self._results.missing(candidate, subset)):
            return self._split_result(candidate, subset)
        part = self._split_result(candidate, subset.only([name for name in subset.indices if name in own]))
        if not part:
            return None
        kept = self._covered(part, subset)
        if kept["mean"] is None:
            kept |= {"mean_kinds": None, "winner_gap": None}
        for key in ("broken_guards", "guards_in_doubt"):
            kept[key] = [guard for guard in getattr(part, key) if guard in part.domains or guard in kept["groups"]]
        return part.model_copy(update=kept)

    def _covered(self, figures: SplitResult | Contrast, subset: Subset) -> dict[str, Any]:
        """Its mean and its groups, as far as it has all their domains. Others would not compare with the winner's."""

        def is_whole(part: str | None) -> bool:
            return all(d in figures.domains for d in self._study.objective.members(part) if d in subset.indices)

        groups = {name: figure for name, figure in figures.groups.items() if is_whole(name)}
        return {"mean": figures.mean if is_whole(None) else None, "groups": groups}

    def _split_result(self, candidate: Candidate, subset: Subset) -> SplitResult | None:
        results, objective = self._results, self._study.objective
        winner = self._winner.candidate
        if not subset.keys or any(results.missing(model, subset) for model in (candidate, winner)):
            return None
        guarded = subset.only([name for name in objective.guarded if name in subset.indices])
        if results.missing(results.rival, guarded):
            return None
        rates = results.rates(candidate, subset)
        guards = results.guards(candidate, subset)
        mean, gaps = objective.mean(rates), results.differences(winner, candidate, subset)
        kinds = {name: _kinds(edits) for name, edits in results.edits(candidate, subset, None).items()}
        means = {kind: objective.mean({d: getattr(k, kind) for d, k in kinds.items()}) for kind in Kinds.model_fields}
        return SplitResult(
            kinds=kinds,
            mean_kinds=None if mean is None else Kinds.model_validate(means),
            **self._rates(rates).model_dump(),
            winner_gap=None if mean is None else Gap(**asdict(objective.difference(gaps))),
            broken_guards=guards.broken,
            guards_in_doubt=guards.in_doubt,
            utterances=self._folder.results_name(candidate.fingerprint, subset.split),
        )
