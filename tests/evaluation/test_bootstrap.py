import numpy as np
import pytest

from evomerge.evaluation.bootstrap import resample, units, weighted
from evomerge.evaluation.counts import Edits

RATES = np.array([0.20, 0.23])


def simulated(generator, speakers, each):
    """Two models' errors, and the speakers. An utterance's difficulty is shared; a speaker suits one model better."""
    speaker = np.repeat(np.arange(speakers), each)
    lengths = generator.integers(2, 15, len(speaker))
    suits = generator.uniform(0.5, 1.5, (speakers, 2))[speaker]
    chances = RATES * suits * generator.uniform(0, 2, (len(speaker), 1))
    errors = generator.binomial(lengths[:, None], chances)
    first, second = ([Edits(int(e), 0, 0, int(n)) for e, n in zip(own, lengths, strict=True)] for own in errors.T)
    return first, second, list(map(str, speaker))


def coverage(speakers, each, known, sets):
    generator, covered = np.random.default_rng(0), 0
    for number in range(sets):
        first, second, names = simulated(generator, speakers, each)
        low, high = resample(first, second, units(names if known else [None] * len(names))[1], str(number)).interval
        covered += low <= RATES[0] - RATES[1] <= high
    return covered / sets


@pytest.mark.parametrize(("speakers", "each", "known"), [(64, 1, False), (30, 12, True)])
def test_an_interval_covers_the_true_difference_95_times_in_100(speakers, each, known):
    assert 0.92 <= coverage(speakers, each, known, 2000) <= 0.97


def test_utterances_alone_would_not_do_for_those_speakers():
    assert coverage(30, 12, False, 150) < 0.9


def test_speakers_are_resampled_from_twenty_on_if_all_are_known():
    names = [str(number // 2) for number in range(40)]
    assert [units(some)[0] for some in (names, names[2:], [*names, None])] == ["speakers", "utterances", "utterances"]


def test_a_mean_of_two_like_sets_is_narrower_by_the_root_of_two_and_one_utterance_has_no_interval():
    first, second, _ = simulated(np.random.default_rng(1), 200, 1)
    sets = {name: resample(first, second, np.arange(200), name) for name in "ab"}
    both = weighted(sets, {"a": 2, "b": 2})
    assert both.mean == pytest.approx(sets["a"].mean)
    assert np.ptp(both.interval) == pytest.approx(np.ptp(sets["a"].interval) / 2**0.5, rel=0.1)
    sets["c"] = resample(first[:1], second[:1], np.arange(1), "c")
    assert weighted(sets, {"a": 1, "c": 1}).interval is None
    assert weighted(sets, {"a": 1}).interval == sets["a"].interval


@pytest.mark.parametrize(("count", "errors", "interval"), [(3, 1, None), (3, 0, (0, 0)), (6, 1, (0.25, 0.25))])
def test_a_few_utterances_that_differ_alike_are_not_taken_for_certainty(count, errors, interval):
    first, second = [Edits(substitutions=errors, length=4)] * count, [Edits(length=4)] * count
    assert resample(first, second, np.arange(count), "a").interval == interval
