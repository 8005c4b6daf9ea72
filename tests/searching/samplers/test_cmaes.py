import numpy as np
import pytest

from evomerge.searching.race import Outcome
from evomerge.searching.samplers.cmaes import POPULATION, CmaEs, CmaEsSampler
from evomerge.searching.samplers.sampler import Opening
from evomerge.searching.trials import Trial
from evomerge.study.space import Categorical, Continuous

METHODS = tuple("abcdefg")
DIMENSIONS = [Categorical("method", METHODS), *(Continuous(name, "group") for name in "xyz")]
START = {"method": "a", "x": 0.5, "y": 0.5, "z": 0.5}


def toy(point, noise):
    """Method `e` is the best, and the start is not at it."""
    return (point["method"] != "e") * 0.1 + (point["x"] - 0.8) ** 2 + (point["y"] - 0.3) ** 2 + noise.normal(0, 0.01)


def generations(seed, count):
    sampler, noise, drawn = CmaEs(DIMENSIONS, START, seed), np.random.default_rng(seed), []
    for _ in range(count):
        points = sampler.ask()
        sampler.tell([toy(point, noise) for point in points])
        drawn.append(points)
    return drawn


def test_the_share_of_the_best_method_rises():
    shares = np.mean([[[p["method"] == "e" for p in g] for g in generations(seed, 12)] for seed in range(20)], (0, 2))
    assert shares[0] < 0.2
    assert shares[0] < shares[3] < shares[-1]
    assert shares[-1] > 0.6


def test_continuous_coordinates_converge():
    last = generations(0, 30)[-1]
    assert np.mean([[point["x"], point["y"]] for point in last], axis=0) == pytest.approx([0.8, 0.3], abs=0.12)


def test_with_two_stages_the_next_generation_is_known_early_and_both_converge():
    dimensions = [Continuous("x", stage="decoder"), Continuous("y", stage="encoder")]
    start, noise = {"x": 0.5, "y": 0.5}, np.random.default_rng(0)

    def played(point):
        return Trial(0, point, None, Outcome(1, toy({**point, "method": "e"}, noise), 0.0, True))

    sampler = CmaEsSampler(dimensions, Opening([played(start)], [played(start)], start), 0)
    asked = sampler.ask()
    for _ in range(30):
        upcoming = sampler.upcoming()
        sampler.tell([played(one.point) for one in asked])
        asked = sampler.ask()
        assert asked == upcoming
    assert asked[0].point == pytest.approx({"x": 0.8, "y": 0.3}, abs=0.1)


def test_the_seed_and_the_values_decide_everything():
    assert generations(1, 4) == generations(1, 4) != generations(2, 4)


@pytest.mark.parametrize("values", [[0.3] * POPULATION, [None] * (POPULATION - 1) + [0.3]])
@pytest.mark.parametrize("dimensions", [DIMENSIONS, DIMENSIONS[1:], [Categorical("method", ("a",)), Continuous("x")]])
def test_draws_and_failures_leave_it_sound(dimensions, values):
    sampler = CmaEs(dimensions, START, 0)
    for _ in range(30):
        points = sampler.ask()
        assert all(0 <= point["x"] <= 1 and point.get("method", "a") in METHODS for point in points)
        sampler.tell(values)
