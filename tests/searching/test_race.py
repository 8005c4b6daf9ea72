"""Who wins a race, and who wins the search, given each utterance's errors."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from evomerge.evaluation.evaluator import Expected, Transcript
from evomerge.evaluation.paired import Difference
from evomerge.recipes.candidate import Candidate
from evomerge.scoring.proxies import contradicts, is_faithful
from evomerge.scoring.results import Results
from evomerge.scoring.subsets import Subset
from evomerge.searching.leaderboard import Leaderboard
from evomerge.searching.race import Race
from evomerge.store.cache import Cache
from evomerge.store.run_folder import RunFolder
from evomerge.study.loaded import LoadedStudy
from tiny import save_clips

SIZE, WORDS = 16, 10
SAMPLES = [Subset("dev", {"main": list(range(n)), "guard": list(range(n))}) for n in (4, 8, SIZE)]
PROXY = SimpleNamespace(name="quick")


@pytest.fixture(scope="module")
def loaded(family, tmp_path_factory):
    folder = tmp_path_factory.mktemp("evidence")
    save_clips(folder / "dev.jsonl", ["yes " * WORDS] * SIZE)
    (folder / "study.yaml").write_text(f"""\
base_model: {family}/base
models: {{a: {family}/a}}
domains:
  main: {{dev: dev.jsonl}}
  guard: {{dev: dev.jsonl, weight: 0, max_regression: 0.01}}
""")
    return LoadedStudy(folder / "study.yaml", {})


@pytest.fixture
def results(loaded, tmp_path):
    results = Results(loaded, RunFolder(tmp_path), Cache())
    results.rival_rates = {"guard": 0}
    return results


@pytest.fixture
def model(results):
    def with_errors(name, main, guard=(0,) * SIZE, proxy=None):
        candidate = results.base if name == "base" else Candidate(name, None, name)
        transcripts = {
            (domain, index): Transcript("no " * wrong + "yes " * (WORDS - wrong), ())
            for domain, errors in {"main": main, "guard": guard}.items()
            for index, wrong in enumerate(errors)
        }
        results.add(candidate, "dev", proxy, transcripts.items())
        return candidate

    return with_errors


@pytest.fixture
def race(results, model):
    return Race(results, model("incumbent", [3] * SIZE), SAMPLES, None, 0.25)


def test_a_loser_stops_at_the_first_sample_and_still_has_a_value(race, model):
    outcome = race.outcome(model("loser", [5] * 4, [0] * 4))
    assert (outcome.utterances, outcome.finished) == (8, False)
    assert (outcome.value, outcome.lead) == pytest.approx((0.5, -2))


def test_a_race_asks_for_the_next_sample_only_while_the_candidate_keeps_up(race, model):
    assert race.next_request(model("new", [], [])).subset is SAMPLES[0]
    request = race.next_request(model("level", [3] * 4, [0] * 4))
    assert (request.subset, request.likely_next) == (SAMPLES[1], SAMPLES[2])
    assert race.next_request(model("loser", [5] * 4, [0] * 4)) is None


def test_a_lucky_start_is_found_out_on_a_larger_sample(race, model):
    assert race.outcome(model("lucky", [2] * 4 + [9] * 12)).utterances == 16


def test_a_better_candidate_runs_the_whole_race(race, model):
    outcome = race.outcome(model("better", [2] * SIZE))
    assert outcome.finished
    assert (outcome.value, outcome.lead) == pytest.approx((0.2, 4))


def test_no_gain_makes_up_for_a_broken_guard(race, model):
    assert race.outcome(model("forgetful", [0] * SIZE, [1] * SIZE)).lead <= 0


@pytest.mark.parametrize(("penalty", "is_ahead"), [(0, False), (2, True)])
def test_against_an_incumbent_that_breaks_a_guard_a_step_towards_it_is_worth_some_errors(
    penalty, is_ahead, results, model
):
    race = Race(results, model("incumbent", [3] * SIZE, [3] * SIZE), SAMPLES, None, 9, penalty=penalty)
    outcome = race.outcome(model("careful", [4] * SIZE, [1] * SIZE))
    assert outcome.value == pytest.approx(0.4 + penalty * (0.1 - 0.01))
    assert (outcome.lead > 0) == is_ahead


def test_a_margin_makes_a_guard_that_barely_holds_count(race, model):
    near = model("near", [3] * SIZE, [1] + [0] * (SIZE - 1))
    plain = replace(race, slack=9)
    assert plain.outcome(near).value == pytest.approx(0.3)
    assert replace(plain, margins={"guard": 0.005}).outcome(near).value == pytest.approx(0.3 + 1 / 160 - 0.005)


def test_expected_errors_are_compared_as_errors_are_and_survive_being_stored(results, loaded, tmp_path):
    pair, signal = [Candidate(name, None, name) for name in "ab"], Expected(PROXY)
    for candidate, errors in zip(pair, (0.25, 1.5), strict=True):
        results.add(candidate, "dev", signal, [(key, errors) for key in SAMPLES[0].keys])
    gap = Results(loaded, RunFolder(tmp_path), Cache()).differences(*pair, SAMPLES[0], signal)["main"]
    assert (gap.mean, gap.standard_error) == pytest.approx((-0.125, 0.0625))


@pytest.mark.parametrize(
    ("expected", "decoded", "refuted"),
    [(-2, 3, True), (2, -3, True), (-2, 1.5, False), (-0.5, 3, False), (2, 3, False)],
)
def test_only_a_clear_contradiction_refutes_expected_errors(expected, decoded, refuted):
    assert contradicts(Difference(expected, 1), Difference(decoded, 1)) == refuted


@pytest.mark.parametrize(
    ("errors", "guard", "winner"),
    [
        ([2] * 3 + [5] * 13, 0, 0),
        ([0] + [5] * 15, 0, 0),
        ([4] * 4 + [5] * 12, 0, 7),
        ([0] * SIZE, 1, 0),
    ],
    ids=["three utterances", "one lucky utterance", "four utterances", "a broken guard"],
)
def test_only_paired_evidence_displaces_the_best_start(errors, guard, winner, results, model):
    base = model("base", [9] * SIZE)
    leaderboard = Leaderboard(results, starts=5)
    leaderboard.admit(None, base)
    leaderboard.admit(0, model("start", [5] * SIZE))
    leaderboard.admit(7, model("later", errors, [guard] * SIZE))
    assert leaderboard.ranking[0].trial == winner


@pytest.mark.parametrize(
    ("errors", "guard", "favours", "refitted"),
    [
        ([6, 6, 4] + [5] * 13, 0, True, True),
        ([6, 6] + [5] * 14, 0, True, False),
        ([6, 6, 4] + [5] * 13, 1, True, False),
        ([6, 6, 4] + [5] * 13, 0, False, False),
    ],
    ids=["behind by chance", "a standard error behind", "a broken guard", "an earlier run"],
)
@pytest.mark.parametrize("trial", [0, 7])
def test_a_trial_beats_its_own_refit_only_by_a_standard_error(trial, errors, guard, favours, refitted, results, model):
    leaderboard = Leaderboard(results, starts=5, favours_refits=favours)
    leaderboard.admit(None, model("base", [9] * SIZE))
    leaderboard.admit(trial, model("plain", [5] * SIZE))
    leaderboard.admit(trial, model("refit", errors, [guard] * SIZE), refitted=True)
    assert (leaderboard.ranking[0].trial, leaderboard.ranking[0].refitted) == (trial, refitted)


def test_a_refit_inherits_the_lead_of_its_trial(results, model):
    leaderboard = Leaderboard(results, starts=5)
    leaderboard.admit(None, model("base", [9] * SIZE))
    leaderboard.admit(0, model("start", [5] * SIZE))
    leaderboard.admit(7, model("plain", [4] * 4 + [5] * 12))
    leaderboard.admit(7, model("refit", [4] * 5 + [6] * 2 + [5] * 9), refitted=True)
    assert (leaderboard.ranking[0].trial, leaderboard.ranking[0].refitted) == (7, True)


@pytest.mark.parametrize(("by_proxy", "faithful"), [([1, 2, 1, 2], True), ([5] * 4, False), ([9, 0, 9, 0], False)])
def test_a_proxy_that_erases_or_drowns_a_difference_is_unfaithful(by_proxy, faithful, results, model):
    pair = model("tuned", [1] * 4), model("base", [5] * 4)
    model("tuned", by_proxy, proxy=PROXY)
    model("base", [5] * 4, proxy=PROXY)
    assert is_faithful(results, *pair, SAMPLES[0], PROXY) == faithful


@pytest.mark.parametrize(("by_proxy", "faithful"), [([2, 1, 1, 1], True), ([2, 2, 1, 1], False)])
def test_between_like_models_a_single_error_convicts_no_proxy(by_proxy, faithful, results, model):
    pair = model("tuned", [1] * 4), model("base", [1] * 4)
    model("tuned", by_proxy, proxy=PROXY)
    model("base", [1] * 4, proxy=PROXY)
    assert is_faithful(results, *pair, SAMPLES[0], PROXY) == faithful


def test_beside_a_beam_search_a_proxy_need_only_match_greedy_decoding(results, model):
    pair, greedy = (model("tuned", [1] * 4), model("base", [2] * 4)), SimpleNamespace(name="greedy")
    for way in (greedy, PROXY):
        model("tuned", [4, 1, 4, 1], proxy=way)
        model("base", [2, 6, 2, 6], proxy=way)
    assert not is_faithful(results, *pair, SAMPLES[0], PROXY)
    assert is_faithful(results, *pair, SAMPLES[0], PROXY, greedy)


@pytest.mark.parametrize(("base_by_proxy", "faithful"), [([9, 1, 9, 1], True), ([1] * 4, False)])
def test_a_base_may_waver_under_a_proxy_if_the_difference_survives(base_by_proxy, faithful, results, model):
    pair = model("tuned", [1] * 4), model("base", [5] * 4)
    model("tuned", [1] * 4, proxy=PROXY)
    model("base", base_by_proxy, proxy=PROXY)
    assert is_faithful(results, *pair, SAMPLES[0], PROXY) == faithful
