"""Which models are scored on what, once the winner is fixed.

The base, the rival, the soup and each parent on its own domains always are: a user has those without a search.
The other baselines are scored as far as that keeps final scoring short.
"""

from typing import NamedTuple

from evomerge.recipes.candidate import Candidate
from evomerge.scoring.scorer import Whole
from evomerge.scoring.subsets import Subset
from evomerge.scoring.workspace import Workspace
from evomerge.searching.budget import Budget
from evomerge.store.summary import Split
from evomerge.study.loaded import LoadedStudy
from evomerge.study.space import BASE

_SHARE_OF_SEARCH = 0.25
_ALWAYS_SECONDS = 120
"""Final scoring may take this long, however short the search was."""


class Planned(NamedTuple):
    """A baseline, or the winner if it has no name, on some domains of one split."""

    name: str | None
    split: Split
    domains: list[str]
    utterances: int


def plan(study: LoadedStudy, search_seconds: float, pace: float) -> tuple[list[Planned], list[Planned]]:
    """What is scored, and what there is no time for. A study's own `baselines` are all scored."""

    def planned(name: str | None, split: Split) -> Planned:
        sets = study.data[split]
        domains = [domain for domain in sets if domain in study.own_domains.get(name or "", sets)]
        return Planned(name, split, domains, sum(len(sets[domain]) for domain in domains))

    def is_needed(one: Planned) -> bool:
        is_soup = one.name == "soup" and (one.split == "test" or not study.data["test"])
        return study.names_baselines or is_soup or one.name in (None, BASE, study.against, *study.own_domains)

    splits: tuple[Split, ...] = ("test", "dev")
    passes = [planned(None, "test"), *(planned(name, split) for split in splits for name in study.baseline_recipes)]
    made = [one for one in passes if one.domains and is_needed(one)]
    optional = [one for one in passes if one.domains and not is_needed(one)]
    allowed = max(_ALWAYS_SECONDS, _SHARE_OF_SEARCH * search_seconds)
    while optional and pace * sum(one.utterances for one in (*made, optional[0])) <= allowed:
        made.append(optional.pop(0))
    return made, optional


class _Pass(NamedTuple):
    """What is planned, as a scorer takes it."""

    name: str | None
    candidate: Candidate
    subset: Subset


class FinalScoring:
    """Scores the winner and the baselines. This is the only place where test sets are decoded."""

    def __init__(self, workspace: Workspace, budget: Budget) -> None:
        self._workspace = workspace
        self._budget = budget
        self.notes: list[str] = []

    def work(self, winner: Candidate | None) -> int:
        """In utterances. Without a winner it is a rough count, which reads nothing of the test sets."""
        results, passes = self._workspace.results, self._planned(winner or self._workspace.results.base)[0]
        if not winner:
            return sum(len(one.subset.keys) for one in passes)
        due = set()
        for _, candidate, subset in passes:
            results.recall(candidate, subset)
            due |= {(candidate.fingerprint, subset.split, key) for key in results.missing(candidate, subset)}
        return len(due)

    def run(self, winner: Candidate) -> None:
        workspace, results = self._workspace, self._workspace.results
        passes, left_out = self._planned(winner)
        for who, split in (("the winner", "test"), ("the baselines", "test"), ("the baselines", "dev")):
            own = [one for one in passes if one.subset.split == split and (one.name is None) == (who == "the winner")]
            if own:
                workspace.monitor.activity = f"scoring {who} on {split}"
                plans = [(one.candidate, Whole(results, one.subset)) for one in own]
                workspace.scorer.complete_each(plans, winner if own[0].name else None)
        for _, candidate, subset in left_out:
            results.recall(candidate, subset)
        if unscored := [one for one in left_out if results.missing(one.candidate, one.subset)]:
            self.notes.append(_note(unscored, workspace.study))

    def _planned(self, winner: Candidate) -> tuple[list[_Pass], list[_Pass]]:
        study, pace = self._workspace.study, self._budget.estimate(1) or 0
        made, left_out = plan(study, self._workspace.writer.record.seconds, pace)

        def placed(one: Planned) -> _Pass:
            indices = {domain: list(range(len(study.data[one.split][domain]))) for domain in one.domains}
            return _Pass(one.name, study.baselines[one.name] if one.name else winner, Subset(one.split, indices))

        return list(map(placed, made)), list(map(placed, left_out))


def _note(passes: list[_Pass], study: LoadedStudy) -> str:
    by_split = {
        split: ", ".join(str(one.name) for one in passes if one.subset.split == split) for split in ("test", "dev")
    }
    unscored = ", or ".join(f"{names} on {split}" for split, names in by_split.items() if names)
    return (
        f"To keep it short, final scoring did not score {unscored}. "
        f"To score everything, add `baselines: [{', '.join(study.baseline_recipes)}]` to the study, and run it again."
    )
