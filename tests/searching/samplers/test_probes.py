from evomerge import Opening
from evomerge.searching.race import Outcome
from evomerge.searching.samplers.cmaes import CmaEsSampler
from evomerge.searching.samplers.probes import combinations, retreats
from evomerge.searching.trials import Trial, best_trial
from evomerge.study.space import Continuous, SpaceOptions
from evomerge_search_spaces.per_module import PerModuleSpace


def test_gaining_probes_are_combined_from_the_best_down_and_a_parent_that_they_drop_stays_out():
    space = PerModuleSpace(SpaceOptions(methods=["task_arithmetic"]), list("abcd"))
    values = {"task arithmetic": 0.3, "without b": 0.25, "without d": 0.2, "stronger": 0.29}
    values |= {"the best 2 probes together": 0.1, "the best 3 probes together": 0.15}
    seen = {}

    def play(starts):
        seen.update({start.label: space.recipe(start.point).modules["encoder"] for start in starts})
        scores = [values.get(start.label, 0.4) for start in starts]
        return [Trial(0, s.point, None, Outcome(9, v, 0.3 - v, True)) for s, v in zip(starts, scores, strict=True)]

    origin = best_trial(starts := play(space.starts))
    gains = [trial for trial in play(space.probes(origin.point)) if trial.is_ahead(0)]
    best = best_trial(play(combinations(origin, gains))).point
    points = CmaEsSampler(space.dimensions, Opening(starts, starts, best), 0).ask()
    two, three = (seen[f"the best {count} probes together"] for count in (2, 3))
    assert [entry.model for entry in two.models] == [entry.model for entry in three.models] == ["a", "c"]
    assert three.parameters["lambda"] > two.parameters["lambda"] == 1
    for start in points:
        assert [entry.model for entry in space.recipe(start.point).modules["decoder"].models] == ["a", "c"]


def test_a_retreat_shrinks_the_decoder_and_the_encoder_in_turn_until_little_is_left():
    space = PerModuleSpace(SpaceOptions(methods=["regmean"]).keeping([], guarded=True), list("ab"))
    recipes = [space.recipe(step.point) for step in retreats(space.starts[0].point, space.dimensions)]
    scales = [tuple(one.modules[name].parameters["lambda"] for name in ("decoder", "encoder")) for one in recipes]
    assert scales == [(0.75, 1), (0.5, 1), (0.5, 0.75), (0.5, 0.5), (0.25, 0.5), (0.25, 0.25)]


def test_a_retreat_to_an_earlier_winner_shrinks_the_shares_of_the_new_models():
    owners = {"weight": "new", "slope": "new", "emphasis": "base"}
    dimensions = [Continuous(name, parameter=name, model=model) for name, model in owners.items()]
    steps = retreats(dict.fromkeys(owners, 0.5), dimensions, to_earlier=True)
    assert [list(step.point.values()) for step in steps] == [[share, 0.5, 0.5] for share in (0.375, 0.25, 0.125)]
