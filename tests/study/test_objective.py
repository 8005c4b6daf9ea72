import pytest

from evomerge.study.domains import Domain
from evomerge.study.objective import Objective

OBJECTIVE = Objective(
    {
        "a": Domain(dev="x"),
        "b": Domain(dev="x", weight=3),
        "guard": Domain(dev="x", weight=0, max_regression=0.01),
        "unseen": Domain(test="x"),
    },
    groups={},
    aims=None,
)


def test_only_weighted_domains_with_a_dev_set_enter_the_mean():
    assert OBJECTIVE.mean({"a": 0.1, "b": 0.5, "guard": 0.9, "unseen": 0.9}) == pytest.approx(0.4)
    assert OBJECTIVE.mean({"unseen": 0.9}) is None


def test_a_guard_holds_up_to_its_limit():
    base = {"a": 0.2, "b": 0.2, "guard": 0.06}
    at_limit, beyond = ({**base, "guard": rate} for rate in (0.07, 0.08))
    assert OBJECTIVE.broken_guards(at_limit, base) == {}
    assert OBJECTIVE.broken_guards(beyond, base) == {"guard": pytest.approx(0.01)}
