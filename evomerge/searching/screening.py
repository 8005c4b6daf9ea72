"""The choice of a shortcut for races."""

from collections.abc import Callable

from evomerge.evaluation.evaluator import Shortcut
from evomerge.searching.problem import Candidate
from evomerge.searching.racing import is_faithful
from evomerge.searching.results import Results
from evomerge.searching.samples import Selection
from evomerge.searching.scorer import Scorer, Tick


class Screening:
    def __init__(self, results: Results, scorer: Scorer, sample: Selection) -> None:
        self._results, self._scorer, self._sample = results, scorer, sample
        self._shortcuts = list(scorer.shortcuts(sample))

    @property
    def shortcut(self) -> Shortcut | None:
        """The fastest that has passed every check so far."""
        return next(iter(self._shortcuts), None)

    def check(self, merge: Candidate, base: Candidate, tick: Tick, announce: Callable[[str], None]) -> None:
        """Drop those that do not tell the two apart as full decoding does."""
        results, sample = self._results, self._sample
        yardstick = next((way for way in self._shortcuts if getattr(way, "is_yardstick", False)), None)
        while (shortcut := self.shortcut) and shortcut is not yardstick:
            for way in filter(None, (yardstick, shortcut)):
                if unheard := [one for one in (merge, base) if results.missing(one, sample, way)]:
                    announce(f"checking the shortcut {shortcut.name}")
                    self._scorer.complete(unheard, sample, way, None, tick)
            if is_faithful(results, merge, base, sample, shortcut, yardstick):
                return
            del self._shortcuts[0]
