import pytest

from evomerge.evaluation.paired import Difference
from evomerge.study.domains import Domain
from evomerge.study.objective import Objective

DOMAINS = {
    "a": Domain(dev="x"),
    "b": Domain(dev="x", weight=3),
    "guard": Domain(dev="x", weight=0, max_regression=0.01),
    "unseen": Domain(test="x"),
}
OBJECTIVE = Objective(DOMAINS, groups={}, aims=None, strict=False)


def test_only_weighted_domains_with_a_dev_set_enter_the_mean():
    assert OBJECTIVE.mean({"a": 0.1, "b": 0.5, "guard": 0.9, "unseen": 0.9}) == pytest.approx(0.4)
    assert OBJECTIVE.mean({"unseen": 0.9}) is None


def test_a_guard_holds_up_to_its_limit():
    base = {"a": 0.2, "b": 0.2, "guard": 0.06}
    at_limit, beyond = ({**base, "guard": rate} for rate in (0.07, 0.08))
    assert OBJECTIVE.broken_guards(at_limit, base) == {}
    assert OBJECTIVE.broken_guards(beyond, base) == {"guard": pytest.approx(0.01)}


@pytest.mark.parametrize(
    ("loss", "standard_error", "strict", "broken", "in_doubt"),
    [
        (0.01, 0.02, False, [], []),
        (0.03, 0.02, False, ["guard"], ["guard"]),
        (0.03, 0.02, True, ["guard"], []),
        (0.03, 0.01, False, ["guard"], []),
        (0.011, 0.004, False, ["guard"], []),
        (0.05, 0.04, False, ["guard"], []),
    ],
    ids=[
        "at the limit",
        "a few words",
        "strict",
        "more than chance",
        "just over on a large set",
        "far over on a tiny set",
    ],
)
def test_a_guard_is_in_doubt_only_if_the_set_cannot_tell_a_small_loss_from_chance(
    loss, standard_error, strict, broken, in_doubt
):
    objective = Objective(DOMAINS, groups={}, aims=None, strict=strict)
    verdict = objective.judge({"guard": 0.06 + loss}, {"guard": 0.06}, {"guard": Difference(loss, standard_error)})
    assert verdict == (broken, in_doubt)


def test_a_guard_that_allows_no_loss_is_never_in_doubt():
    objective = Objective({"guard": Domain(dev="x", max_regression=0)}, groups={}, aims=None, strict=False)
    assert objective.judge({"guard": 0.061}, {"guard": 0.06}, {"guard": Difference(0.001, 0.02)}) == (["guard"], [])
