from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from evomerge.scoring.subsets import Samples

LENGTHS = st.lists(st.integers(0, 50), min_size=1, max_size=80).filter(any)


@given(st.dictionaries(st.text(max_size=2), LENGTHS, min_size=1, max_size=8), st.integers(1, 64), st.integers(0, 9))
def test_samples_grow_and_have_words_from_every_domain(lengths, size, seed):
    samples = Samples(lengths, size, seed)
    screening, finals = samples.for_round(3), samples.for_finalists
    assert screening == Samples(lengths, size, seed).for_round(3)
    assert screening[-1] == samples.pool == finals[0]
    assert len(set(finals[-1].keys)) == sum(map(len, lengths.values()))
    assert all(set(smaller.keys) <= set(larger.keys) for smaller, larger in pairwise(screening + finals))
    for domain, sizes in lengths.items():
        assert len(screening[0].indices[domain]) <= size
        assert sum(sizes[index] for index in screening[0].indices[domain]) > 0


def test_each_round_draws_anew_from_a_pool_that_does_not_grow_with_dev():
    samples = Samples({"a": [5] * 5000, "b": [5] * 5000}, 32, 0)
    assert [len(sample.keys) for sample in samples.for_round(0)] == [32, 64, 128, 256]
    assert samples.for_round(0)[0] != samples.for_round(1)[0]
