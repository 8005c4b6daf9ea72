import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evomerge import Opening, Trial
from evomerge.searching.leaderboard import Finalist, pareto_front
from evomerge.searching.pareto import best_spread, clearance, dominates, fronts
from evomerge.searching.race import Outcome
from evomerge.searching.samplers.nsga2 import Nsga2Sampler
from evomerge.study.space import Continuous

VECTORS = st.lists(st.tuples(*[st.integers(0, 4)] * 3), min_size=1, max_size=12)


@given(VECTORS)
def test_each_front_is_dominated_by_the_last_and_by_no_later_one(values):
    layers = list(fronts(values))
    assert sorted(index for layer in layers for index in layer) == list(range(len(values)))
    for depth, layer in enumerate(layers):
        for index in layer:
            assert not any(dominates(values[other], values[index]) for later in layers[depth:] for other in later)
            assert not depth or any(dominates(values[other], values[index]) for other in layers[depth - 1])


@given(VECTORS)
def test_clearance_is_positive_only_where_no_rival_matches_in_everything(values):
    own, *rivals = [(2, 2, 2), *values]
    is_matched = any(rival == own or dominates(rival, own) for rival in rivals)
    assert (clearance(own, (1, 2, 3), rivals) > 0) != is_matched


def test_the_front_lacks_ties_breakers_of_guards_and_what_the_base_dominates():
    values = {None: (1, 5), 0: (2, 6), 1: (3, 2), 2: (3, 2), 3: (0, 0), 4: (0, 9)}
    finalists = [Finalist(trial, False, None, sum(own), trial != 3, own) for trial, own in values.items()]
    assert [one.trial for one in pareto_front(finalists)] == [1, 4]


def test_clearance_counts_in_each_objective_s_own_spread():
    assert clearance((0.2, 0.5), (0.01, 0.1), [(0.23, 0.1), (0.1, 0.7)]) == pytest.approx(2)


def test_the_ends_of_a_front_survive_first_and_the_crowded_last():
    assert best_spread([(5, 5), (0, 10), (1, 9), (1.5, 8.5), (10, 0), (9, 9)]) == [1, 4, 0, 3, 2, 5]


@pytest.mark.parametrize("seed", range(3))
def test_breeding_comes_far_nearer_to_the_front_than_random_draws(seed):
    dimensions, ends = [Continuous(str(n)) for n in range(10)], np.array([[0.2] * 10, [0.2] * 5 + [0.8] * 5])

    def values(point):
        return list(np.square(np.array(list(point.values())) - ends).sum(axis=1))

    def residual(points):
        """From the best that each of three trade-offs allows."""
        shares = np.array([[0.2, 0.8], [0.5, 0.5], [0.8, 0.2]])
        return ((shares @ np.array(list(map(values, points))).T).min(axis=1) - 1.8 * shares.prod(axis=1)).mean()

    def scored(point):
        return Trial(0, point, None, Outcome(1, 0, 0, True, values(point)))

    bred = [{d.name: 0.5 for d in dimensions}]
    sampler = Nsga2Sampler(dimensions, Opening([], [scored(bred[0])], bred[0]), seed)
    for _ in range(13):
        bred += [start.point for start in sampler.ask()]
        sampler.tell(list(map(scored, bred[-8:])))
    drawn = [dict(enumerate(row)) for row in np.random.default_rng(seed).random((len(bred), 10))]
    assert residual(bred) < 0.6 * residual(drawn)
