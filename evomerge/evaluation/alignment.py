"""Which words or characters a hypothesis got wrong."""

from dataclasses import dataclass
from itertools import starmap, zip_longest

from evomerge.evaluation.counts import Metric, align


@dataclass(frozen=True)
class Pair:
    """A reference's word over a hypothesis's, under the keys of `evaluate --json`. A gap is empty."""

    said: str
    heard: str

    @property
    def mark(self) -> str:
        return "" if self.said == self.heard else "D" if not self.heard else "I" if not self.said else "S"


def aligned_pairs(reference: str, hypothesis: str, metric: Metric) -> list[Pair]:
    """The alignment of two normalised texts on which their errors are counted."""
    output = align(reference, hypothesis, metric)
    [references], [hypotheses], [chunks] = output.references, output.hypotheses, output.alignments
    pairs: list[Pair] = []
    for chunk in chunks:
        sides = references[chunk.ref_start_idx : chunk.ref_end_idx], hypotheses[chunk.hyp_start_idx : chunk.hyp_end_idx]
        pairs += starmap(Pair, zip_longest(*sides, fillvalue=""))
    return pairs
