"""The bootstrap, on a study's sets."""

import numpy as np
from numpy.typing import NDArray

from evomerge.evaluation.bootstrap import Resampled, resample, units
from evomerge.evaluation.counts import Edits
from evomerge.evaluation.evaluator import Shortcut
from evomerge.searching.problem import Candidate, Problem
from evomerge.searching.results import Results
from evomerge.searching.samples import Selection
from evomerge.store.summary import Change, SetSize, Split, Unit


def as_change(resampled: Resampled) -> Change:
    return Change(mean=resampled.mean, interval=list(ends) if (ends := resampled.interval) else None)


class Intervals:
    def __init__(self, problem: Problem, results: Results, shortcut: Shortcut | None = None) -> None:
        self._problem, self._results, self._shortcut = problem, results, shortcut

    def sizes(self, scored: Candidate, selection: Selection) -> dict[str, SetSize]:
        sizes = {}
        for name, edits in self._results.edits(scored, selection, self._shortcut).items():
            unit, unit_of = self._units(selection.split, name)
            length = sum(one.length for one in edits)
            sizes[name] = SetSize(utterances=len(edits), length=length, resampled=unit, units=int(unit_of.max()) + 1)
        return sizes

    def resampled(self, first: Candidate, second: Candidate | None, selection: Selection) -> dict[str, Resampled]:
        """By domain, the first's rate less the second's. Without a second, its own."""
        ours = self._results.edits(first, selection, self._shortcut)
        flawless = {name: [Edits()] * len(edits) for name, edits in ours.items()}
        theirs = self._results.edits(second, selection, self._shortcut) if second else flawless
        return {name: resample(ours[name], theirs[name], self._units(selection.split, name)[1], name) for name in ours}

    def _units(self, split: Split, domain: str) -> tuple[Unit, NDArray[np.intp]]:
        return units([utterance.speaker for utterance in self._problem.data[split][domain].utterances])
