import pytest
from hypothesis import given
from hypothesis import strategies as st

from evomerge.searching.objective import Objective, draw_sample
from evomerge.searching.pool import fit_workers
from evomerge.searching.study import Domain

OBJECTIVE = Objective(
    {
        "a": Domain(dev="x"),
        "b": Domain(dev="x", weight=3),
        "guard": Domain(dev="x", weight=0, max_regression=0.01),
        "unseen": Domain(test="x"),
    }
)


def test_only_weighted_domains_with_a_dev_set_enter_the_mean():
    assert OBJECTIVE.mean({"a": 0.1, "b": 0.5, "guard": 0.9, "unseen": 0.9}) == pytest.approx(0.4)
    assert OBJECTIVE.mean({"unseen": 0.9}) is None


def test_a_guard_holds_up_to_its_limit_and_costs_beyond_it():
    base = {"a": 0.2, "b": 0.2, "guard": 0.06}
    at_limit, beyond = ({**base, "guard": rate} for rate in (0.07, 0.08))
    assert OBJECTIVE.broken_guards(at_limit, base) == {}
    assert OBJECTIVE.broken_guards(beyond, base) == {"guard": pytest.approx(0.01)}
    assert OBJECTIVE.penalised(beyond, base) > OBJECTIVE.penalised(at_limit, base)


LENGTHS = st.lists(st.integers(0, 50), min_size=1, max_size=40).filter(any)


@given(st.dictionaries(st.text(max_size=2), LENGTHS, min_size=1, max_size=8), st.integers(1, 64), st.integers(0, 9))
def test_the_sample_is_fixed_and_has_words_from_every_domain(lengths, size, seed):
    sample = draw_sample(lengths, size, seed)
    assert sample == draw_sample(lengths, size, seed)
    for domain, sizes in lengths.items():
        assert len(set(sample[domain])) == len(sample[domain]) <= size
        assert sum(sizes[index] for index in sample[domain]) > 0


@pytest.mark.parametrize(
    ("cores", "gib", "model_gib", "wanted", "expected"),
    [
        (2, 16, 0.15, None, (2, 1)),
        (16, 30, 6, None, (2, 8)),
        (64, 500, 0.15, None, (16, 4)),
        (2, 1, 6, None, (1, 2)),
        (2, 16, 0.15, 3, (3, 1)),
    ],
)
def test_workers_and_threads_fit_the_machine(cores, gib, model_gib, wanted, expected):
    assert fit_workers(cores, gib * 2**30, model_gib * 2**30, wanted) == expected
