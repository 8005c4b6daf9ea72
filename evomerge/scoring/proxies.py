"""The choice of a proxy for races: a faster way to decode, which must rank models as full decoding does."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from evomerge.evaluation.counts import Edits
from evomerge.evaluation.evaluator import Expected, Proxy, SupportsExpectedErrors
from evomerge.evaluation.paired import Difference
from evomerge.evaluation.pieces import pieces_of
from evomerge.recipes.candidate import Candidate
from evomerge.scoring.results import Results
from evomerge.scoring.scorer import Whole
from evomerge.scoring.subsets import Subset
from evomerge.scoring.workspace import Workspace

_MOST_NOISE = 0.5
"""What a proxy may add to two models' differences, as a share of their sum of squares."""

_ONE_WORD = 1
"""Where two models hardly differ on the sample, a single error convicts no proxy."""

_LEAST_KEPT = 0.5
"""The share of those differences that must survive it, as the slope of the screened ones on the exact ones."""


class ProxySelector:
    """Holds the evaluator's proxies, the fastest first, and drops those that fail a check."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._is_refuted = False

    @property
    def proxy(self) -> Proxy | None:
        """The fastest that has passed every check so far."""
        return next(iter(self._proxies), None)

    @property
    def signal(self) -> Proxy | None:
        """What races go by: expected errors, if the evaluator has them and decoding has not refuted them."""
        return Expected(self.proxy) if self._can_expect and not self._is_refuted else self.proxy

    def check_signal(self, first: Candidate, second: Candidate, sample: Subset) -> None:
        """Give up expected errors if they prefer one of these models, and decoding clearly prefers the other."""
        if not isinstance(signal := self.signal, Expected):
            return
        results, gaps = self._workspace.results, []
        for way in (signal, self.proxy):
            self._workspace.scorer.complete([first, second], Whole(results, sample, way), second)
            gaps.append(results.objective.difference(results.differences(first, second, sample, way)))
        self._is_refuted = contradicts(*gaps)

    def check(self, merge: Candidate) -> Proxy | None:
        """The fastest that also tells this merge from the base as full decoding does."""
        workspace, results, sample = self._workspace, self._workspace.results, self._workspace.samples.check
        trusted = next((way for way in self._proxies if way.is_trusted), None)
        while (proxy := self.proxy) and proxy is not trusted:
            for way in (trusted, proxy):
                if due := [one for one in (merge, results.base) if results.missing(one, sample, way)]:
                    workspace.monitor.activity = f"checking the proxy {proxy.name}"
                    workspace.scorer.complete(due, Whole(results, sample, way))
            if is_faithful(results, merge, results.base, sample, proxy, trusted):
                break
            del self._proxies[0]
        return self.proxy

    @cached_property
    def _can_expect(self) -> bool:
        """Not for a clip in several pieces, since nothing tells which words belong to which. They know no terms."""
        study, pool = self._workspace.study, self._workspace.samples.pool
        if study.options.screening == "exact" or not isinstance(study.evaluator, SupportsExpectedErrors):
            return False
        if study.objective.steered_by_terms:
            return False
        return all(len(pieces_of(self._workspace.scorer.prepared(pool.split, *key))) == 1 for key in pool.keys)

    @cached_property
    def _proxies(self) -> list[Proxy]:
        workspace, sample = self._workspace, self._workspace.samples.check
        return workspace.study.proxies(workspace.scorer.prepared(sample.split, *key) for key in sample.keys)


def contradicts(expected: Difference, decoded: Difference) -> bool:
    """Whether they are of opposite signs, the first by a standard error and the second by two."""
    flipped = [Difference(-one.mean, one.standard_error) for one in (expected, decoded)]
    return (expected.is_below(1) and flipped[1].is_below(2)) or (flipped[0].is_below(1) and decoded.is_below(2))


def is_faithful(
    results: Results,
    first: Candidate,
    second: Candidate,
    sample: Subset,
    proxy: Proxy,
    trusted: Proxy | None = None,
) -> bool:
    """Whether a proxy tells two models apart, utterance by utterance, as a trusted one or else full decoding does.

    One that erases their differences fails, and so does one whose own noise would drown them. Races are run between
    models like the first, so noise that is the second's alone is forgiven: an untuned base wavers far more.
    """
    (ours, theirs), (ours_screened, theirs_screened) = (
        [_capped(results.edits(candidate, sample, way)) for candidate in (first, second)] for way in (trusted, proxy)
    )
    exact, screened = ours - theirs, ours_screened - theirs_screened
    signal, noise = exact @ exact, np.square(exact - screened).sum()
    if exact @ screened >= _LEAST_KEPT * signal:
        noise = min(noise, 2 * np.square(ours - ours_screened).sum())
    return bool(noise <= max(_MOST_NOISE * signal, _ONE_WORD))


def _capped(edits: Mapping[str, Sequence[Edits]]) -> NDArray[np.int64]:
    """So that one runaway transcript does not decide the matter."""
    return np.array([min(one.errors, one.length) for domain in edits.values() for one in domain])
