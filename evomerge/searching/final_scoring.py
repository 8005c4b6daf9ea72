"""Which models are scored on what, once the winner is fixed."""

from typing import NamedTuple

from evomerge.recipes.candidate import Candidate
from evomerge.scoring.results import Results
from evomerge.scoring.scorer import Whole
from evomerge.scoring.subsets import Subset
from evomerge.scoring.workspace import Workspace
from evomerge.searching.budget import Budget
from evomerge.study.space import BASE

_SHARE_OF_SEARCH = 0.25
_ALWAYS_SECONDS = 120
"""Final scoring may take this long, however short the search was."""

_NEEDED = (BASE, "soup")
"""With each parent on its own domains, these are what a user would have without a search."""


class _Pass(NamedTuple):
    """One model on some sets of one split."""

    name: str | None
    """The baseline's. None for the winner."""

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
            self.notes.append(_note(unscored))

    def _planned(self, winner: Candidate) -> tuple[list[_Pass], list[_Pass]]:
        """Those that are made, and those for which there is no time. A study's own `baselines` are all made."""
        study, results = self._workspace.study, self._workspace.results
        needed = [_Pass(None, winner, results.test)]
        optional: list[_Pass] = []
        main = results.test if results.test.keys else results.dev
        for subset in (results.test, results.dev):
            for name, candidate in study.baselines.items():
                own = study.own_domains.get(name)
                one = _Pass(name, candidate, subset.only([d for d in own if d in subset.indices]) if own else subset)
                is_needed = study.names_baselines or own or name == BASE or (name in _NEEDED and subset is main)
                (needed if is_needed else optional).append(one)
        needed, optional = ([one for one in passes if one.subset.keys] for passes in (needed, optional))
        allowed = max(_ALWAYS_SECONDS, _SHARE_OF_SEARCH * self._workspace.writer.record.seconds)
        while optional and (self._budget.estimate(_size([*needed, optional[0]], results)) or 0) <= allowed:
            needed.append(optional.pop(0))
        return needed, optional


def _size(passes: list[_Pass], results: Results) -> int:
    """The base's dev sets count with the search."""
    return sum(len(one.subset.keys) for one in passes if (one.name, one.subset) != (BASE, results.dev))


def _note(passes: list[_Pass]) -> str:
    by_split = {
        split: ", ".join(str(one.name) for one in passes if one.subset.split == split) for split in ("test", "dev")
    }
    unscored = ", or ".join(f"{names} on {split}" for split, names in by_split.items() if names)
    return (
        f"To keep it short, final scoring did not score {unscored}. "
        "To have them, list them in the study's `baselines`, and run the same command again."
    )
