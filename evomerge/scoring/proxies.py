"""The choice of a proxy for races."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from evomerge.evaluation.counts import Edits
from evomerge.evaluation.evaluator import Proxy
from evomerge.recipes.candidate import Candidate
from evomerge.scoring.results import Results
from evomerge.scoring.scorer import Scorer, Tick
from evomerge.scoring.subsets import Subset


class Screening:
    def __init__(self, results: Results, scorer: Scorer, sample: Subset) -> None:
        self._results, self._scorer, self._sample = results, scorer, sample
        self._proxies = list(scorer.proxies(sample))

    @property
    def proxy(self) -> Proxy | None:
        """The fastest that has passed every check so far."""
        return next(iter(self._proxies), None)

    def check(self, merge: Candidate, base: Candidate, tick: Tick, announce: Callable[[str], None]) -> None:
        """Drop those that do not tell the two apart as full decoding does."""
        results, sample = self._results, self._sample
        yardstick = next((way for way in self._proxies if way.is_trusted), None)
        while (proxy := self.proxy) and proxy is not yardstick:
            for way in filter(None, (yardstick, proxy)):
                if unheard := [one for one in (merge, base) if results.missing(one, sample, way)]:
                    announce(f"checking the proxy {proxy.name}")
                    self._scorer.complete(unheard, sample, way, None, tick)
            if is_faithful(results, merge, base, sample, proxy, yardstick):
                return
            del self._proxies[0]


_MOST_NOISE = 0.5
"""What a proxy may add to two models' differences, as a share of their sum of squares."""


_LEAST_KEPT = 0.5
"""The share of those differences that must survive it, as the slope of the screened ones on the exact ones."""


def is_faithful(
    results: Results,
    first: Candidate,
    second: Candidate,
    sample: Subset,
    proxy: Proxy,
    yardstick: Proxy | None = None,
) -> bool:
    """Whether a proxy tells two models apart, utterance by utterance, as the yardstick or else full decoding does.

    One that erases their differences fails, and so does one whose own noise would drown them. Races are run between
    models like the first, so noise that is the second's alone is forgiven: an untuned base wavers far more.
    """
    (ours, theirs), (ours_screened, theirs_screened) = (
        [_capped(results.edits(candidate, sample, way)) for candidate in (first, second)] for way in (yardstick, proxy)
    )
    exact, screened = ours - theirs, ours_screened - theirs_screened
    signal, noise = exact @ exact, np.square(exact - screened).sum()
    if exact @ screened >= _LEAST_KEPT * signal:
        noise = min(noise, 2 * np.square(ours - ours_screened).sum())
    return bool(noise <= _MOST_NOISE * signal)


def _capped(edits: Mapping[str, Sequence[Edits]]) -> NDArray[np.int64]:
    """So that one runaway transcript does not decide the matter."""
    return np.array([min(one.errors, one.length) for domain in edits.values() for one in domain])
