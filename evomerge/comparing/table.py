"""A comparison's scores become its table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from evomerge.comparing.methods import settings_of
from evomerge.config.documents import format_yaml
from evomerge.evaluation.bootstrap import Resampled, weighted
from evomerge.recipes.candidate import Candidate
from evomerge.scoring.intervals import Intervals, as_change
from evomerge.scoring.workspace import Workspace
from evomerge.searching.outputs.export import standalone
from evomerge.store.comparison import Column, Comparison, Entrant, Estimate
from evomerge.study.file import Study
from evomerge.study.pairing import pair


@dataclass(frozen=True)
class Entry:
    """A row of the table."""

    kind: Literal["baseline", "default", "tuned"]
    candidate: Candidate

    @property
    def file_name(self) -> str | None:
        """That of its recipe. A baseline has none."""
        return None if self.kind == "baseline" else f"{self.candidate.label}{'-tuned' * (self.kind == 'tuned')}.yaml"


def columns_of(study: Study) -> dict[Column, list[str]]:
    """Groups named `retained` and `target` decide. Else the weightless are retained, and the guarded with no expert."""
    groups = {name.lower(): group.domains for name, group in study.groups.items()}
    steering = {name for name, domain in study.domains.items() if domain.dev and domain.weight}
    taken = {name for own in pair(study).domains.values() for name in own}
    targets = steering - (set(study.objective.guarded) - taken) or steering
    targets = set(groups.get("target", targets)) - set(groups.get("retained", ()))
    columns = {column: list[str]() for column in get_args(Column)}
    for name, domain in study.domains.items():
        columns["out-of-domain" if not domain.dev else "in-domain" if name in targets else "retained"].append(name)
    return {column: names for column, names in columns.items() if names}


class Tabulator:
    """Gives each entry its rates and intervals, on test where a domain has one."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._study = workspace.study
        self._results = workspace.results
        dev, test = self._results.dev, self._results.test
        self._subsets = [test, dev.only([name for name in dev.indices if name not in test.indices])]
        self._intervals, self._columns = Intervals(self._study, self._results), columns_of(self._study.settings)

    def comparison(
        self, entries: Sequence[Entry], trials: int, failures: dict[str, str], notes: list[str]
    ) -> Comparison:
        """Also writes the methods' recipes."""
        self._write_recipes(entries)
        candidates, base = [entry.candidate for entry in entries], self._results.base
        own = [self._resampled(candidate, None) for candidate in candidates]
        lowest = {
            column: min(zip(own, candidates, strict=True), key=lambda both: self._mean(both[0], column).mean)[1]
            for column in self._columns
        }
        splits = {name: subset.split for subset in self._subsets for name in subset.indices}
        sizes = {name: size for one in self._subsets for name, size in self._intervals.sizes(base, one).items()}
        return Comparison(
            trials=trials,
            metrics=dict(self._study.metrics),
            splits={name: splits[name] for name in self._study.settings.domains},
            model_labelled=self._study.labellers,
            sizes=sizes,
            columns=self._columns,
            entrants=[self._entrant(entry, rates, lowest) for entry, rates in zip(entries, own, strict=True)],
            failures=failures,
            notes=notes,
        )

    def _write_recipes(self, entries: Sequence[Entry]) -> None:
        folder, texts = self._workspace.folder, {}
        for entry in entries:
            if entry.file_name:
                recipe = standalone(entry.candidate.recipe, self._workspace.writer.record, None).located([folder.path])
                texts[entry.file_name] = format_yaml(recipe.content())
        folder.ledger.write_folder(folder.recipes, texts)

    def _entrant(self, entry: Entry, own: Mapping[str, Resampled], lowest: Mapping[Column, Candidate]) -> Entrant:
        study, results, folder, candidate = self._study, self._results, self._workspace.folder, entry.candidate
        file = entry.file_name and f"recipes/{entry.file_name}"
        columns = {}
        for column, leader in lowest.items():
            rate, behind = self._mean(own, column), self._mean(self._resampled(candidate, leader), column)
            interval = [max(0.0, end) for end in rate.interval] if rate.interval else None
            columns[column] = Estimate(mean=rate.mean, interval=interval, behind=as_change(behind))
        dev = results.rates(candidate, results.dev)
        scored = [subset.split for subset in (results.dev, results.test) if subset.keys]
        return Entrant(
            name=candidate.label,
            kind=entry.kind,
            settings=settings_of(candidate.recipe) if file else {},
            recipe=file,
            dev=study.objective.value(dev),
            broken_guards=list(study.objective.broken_guards(dev, results.rival_rates)),
            domains={name: own[name].mean for name in study.settings.domains},
            columns=columns,
            utterances={split: folder.results_name(candidate.fingerprint, split) for split in scored},
        )

    def _resampled(self, first: Candidate, second: Candidate | None) -> dict[str, Resampled]:
        parts = (self._intervals.resampled(first, second, subset) for subset in self._subsets)
        return {name: one for part in parts for name, one in part.items()}

    def _mean(self, sets: Mapping[str, Resampled], column: Column) -> Resampled:
        domains = self._study.settings.domains
        return weighted(sets, {name: domains[name].weight or 1.0 for name in self._columns[column]})
