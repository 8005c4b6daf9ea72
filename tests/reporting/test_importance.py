import numpy as np

from evomerge.recipes.candidate import Candidate
from evomerge.reporting.importance import importances
from evomerge.searching.race import Outcome
from evomerge.searching.trials import Trial


def run(seed, value, label="CMA-ES"):
    """Ten generations of eight. Every coordinate drifts upwards as the error rate falls."""
    generator, trials = np.random.default_rng(seed), []
    for number in range(80):
        point = {f"x{n}": number // 8 / 20 + 0.1 * generator.normal() for n in range(12)}
        point["method"] = str(generator.choice(["ties", "linear", "dare"]))
        outcome = Outcome(32, value(point) - number // 8 + 0.1 * generator.normal(), 0.0, True)
        trials.append(Trial(number, point, Candidate(label, None, ""), outcome, round=number // 8))
    return trials


def test_what_matters_is_found_with_its_direction():
    found = importances(run(0, lambda point: 2 * point["x3"] - 0.4 * (point["method"] == "ties")))
    assert {(one.name, one.correlation > 0) for one in found[:2]} == {("x3", True), ("method = ties", False)}
    assert [one.is_clear for one in found[:2]] == [True, True]


def test_drift_and_noise_are_seldom_taken_for_an_effect():
    assert sum(any(one.is_clear for one in importances(run(seed, lambda _: 0))) for seed in range(100)) <= 10


def test_nothing_is_called_beyond_chance_among_bred_trials():
    found = importances(run(0, lambda point: 2 * point["x3"], "NSGA-II"))
    assert (found[0].name, any(one.is_clear for one in found)) == ("x3", False)
