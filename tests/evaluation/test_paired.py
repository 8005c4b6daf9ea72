import pytest

from evomerge.evaluation.counts import Edits
from evomerge.evaluation.paired import difference


def test_a_runaway_transcript_counts_in_full_towards_the_mean_but_only_up_to_chance_towards_its_error():
    base = [Edits(length=50), Edits(length=50)]
    merge = [Edits(insertions=40, length=50), Edits(length=50)]
    assert difference(merge, base).standard_error == pytest.approx(0.4)
    capped = difference(merge, base, chance=2)
    assert (capped.mean, capped.standard_error) == pytest.approx((0.4, 0.02))
