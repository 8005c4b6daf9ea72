"""The bootstrap, on a study's sets."""

import numpy as np
from numpy.typing import NDArray

from evomerge.evaluation.bootstrap import Resampled, resample, units
from evomerge.evaluation.counts import Edits
from evomerge.evaluation.evaluator import Proxy
from evomerge.recipes.candidate import Candidate
from evomerge.scoring.results import Results
from evomerge.scoring.subsets import Subset
from evomerge.store.summary import Change, SetSize, Split, Unit
from evomerge.study.loaded import LoadedStudy


def as_change(resampled: Resampled) -> Change:
    return Change(mean=resampled.mean, interval=list(ends) if (ends := resampled.interval) else None)


class Intervals:
    """Resamples candidates' results, by speaker where a set has enough of them."""

    def __init__(self, study: LoadedStudy, results: Results, proxy: Proxy | None = None) -> None:
        self._study = study
        self._results = results
        self._proxy = proxy

    def sizes(self, scored: Candidate, subset: Subset) -> dict[str, SetSize]:
        sizes, parts = {}, self._results.parts(subset)
        for name, edits in self._results.edits(scored, subset, self._proxy).items():
            unit, unit_of = self._units(subset.split, parts[name][0])
            length = sum(one.length for one in edits)
            sizes[name] = SetSize(utterances=len(edits), length=length, resampled=unit, units=int(unit_of.max()) + 1)
        return sizes

    def resampled(self, first: Candidate, second: Candidate | None, subset: Subset) -> dict[str, Resampled]:
        """By domain, the first's rate less the second's. Without a second, its own."""
        ours = self._results.edits(first, subset, self._proxy)
        flawless = {name: [Edits()] * len(edits) for name, edits in ours.items()}
        theirs = self._results.edits(second, subset, self._proxy) if second else flawless
        return {  # A domain and its terms get the same draws.
            name: resample(ours[name], theirs[name], self._units(subset.split, domain)[1], domain)
            for name, (domain, _) in self._results.parts(subset).items()
        }

    def _units(self, split: Split, domain: str) -> tuple[Unit, NDArray[np.intp]]:
        return units([utterance.speaker for utterance in self._study.data[split][domain].utterances])
