"""The difference between two models' error rates on the same utterances."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from evomerge.evaluation.counts import Edits


@dataclass(frozen=True)
class Difference:
    """A difference between two error rates, negative if the first is lower."""

    mean: float
    standard_error: float
    """The spread of `mean` if each utterance were as likely to favour either model.

    However many words one utterance gains, it moves the mean by one standard error at most.
    """

    def is_below(self, standard_errors: float) -> bool:
        """Whether the first model is ahead, by at least so many."""
        return self.mean < 0 and self.mean <= -standard_errors * self.standard_error * (1 - 1e-9)


def difference(first: Sequence[Edits], second: Sequence[Edits], chance: float = math.inf) -> Difference:
    """Of an utterance's difference in errors, at most `chance` counts towards the standard error."""
    gaps = [a.errors - b.errors for a, b in zip(first, second, strict=True)]
    length = max(1, sum(edits.length for edits in first))
    return Difference(sum(gaps) / length, math.hypot(*(min(abs(gap), chance) for gap in gaps)) / length)


def weighted(differences: Mapping[str, Difference], weights: Mapping[str, float]) -> Difference:
    """Of a weighted mean over independent sets."""
    total = sum(weights.values())
    return Difference(
        sum(differences[name].mean * weight for name, weight in weights.items()) / total,
        math.hypot(*(differences[name].standard_error * weight for name, weight in weights.items())) / total,
    )
