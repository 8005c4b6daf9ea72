from evomerge.searching.race import Outcome
from evomerge.searching.samplers.probes import propose
from evomerge.searching.trials import Trial
from evomerge.study.space import SpaceOptions
from evomerge_search_spaces.per_module import PerModuleSpace


def test_gaining_probes_are_combined_from_the_best_down_and_the_sampler_starts_from_the_best():
    space = PerModuleSpace(SpaceOptions(methods=["task_arithmetic"]), list("abcd"))
    values = {"task arithmetic": 0.3, "without b": 0.25, "without d": 0.2, "stronger": 0.29}
    values |= {"the best 2 probes together": 0.1, "the best 3 probes together": 0.15}
    rounds = propose(space, space.starts, "cmaes", 0)
    points, seen = next(rounds), {}
    while not points or points[0].label != "CMA-ES":
        seen |= {start.label: space.recipe(start.point).modules["encoder"] for start in points}
        scores = [values.get(start.label, 0.4) for start in points]
        points = rounds.send(
            [Trial(0, p.point, None, Outcome(9, v, 0.3 - v, True)) for p, v in zip(points, scores, strict=True)]
        )
    two, three = (seen[f"the best {count} probes together"] for count in (2, 3))
    assert [entry.model for entry in two.models] == [entry.model for entry in three.models] == ["a", "c"]
    assert three.parameters["lambda"] > two.parameters["lambda"] == 1
    assert space.recipe(points[0].point).modules["encoder"] == two
    for start in points:
        assert [entry.model for entry in space.recipe(start.point).modules["decoder"].models] == ["a", "c"]
