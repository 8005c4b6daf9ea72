"""Which words or characters a hypothesis got wrong."""

from dataclasses import dataclass
from itertools import zip_longest

from evomerge.evaluation.counts import Metric, align


@dataclass(frozen=True)
class Pair:
    """A deletion has no `heard`, and an insertion no `said`."""

    said: str
    heard: str

    @property
    def mark(self) -> str:
        return "" if self.said == self.heard else "D" if not self.heard else "I" if not self.said else "S"


def aligned_pairs(reference: str, hypothesis: str, metric: Metric) -> list[Pair]:
    """Of normalised texts. It is the alignment that the errors are counted on."""
    output = align(reference, hypothesis, metric)
    [said], [heard], [chunks] = output.references, output.hypotheses, output.alignments
    return [
        Pair(*pair)
        for chunk in chunks
        for pair in zip_longest(
            said[chunk.ref_start_idx : chunk.ref_end_idx], heard[chunk.hyp_start_idx : chunk.hyp_end_idx], fillvalue=""
        )
    ]
