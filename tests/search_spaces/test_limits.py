import numpy as np
import pytest

from evomerge import InputError, Recipe
from evomerge.recipes.rules import general
from evomerge.study.space import Continuous, SpaceOptions
from evomerge_search_spaces.layer_curves import LayerCurvesSpace
from evomerge_search_spaces.per_module import PerModuleSpace

SPACES = pytest.mark.parametrize("kind", [PerModuleSpace, LayerCurvesSpace])


def recipes(space):
    """Of the starts, their probes, and points all over the space, its corners too."""
    generator = np.random.default_rng(0)
    points = [one.point for start in space.starts for one in (start, *space.probes(start.point))]
    for _ in range(30):
        points.append(
            {
                d.name: generator.choice([0, generator.random(), 1] if isinstance(d, Continuous) else d.choices).item()
                for d in space.dimensions
            }
        )
    return map(space.recipe, points)


@SPACES
def test_no_recipe_leaves_the_limits_and_the_most_specific_key_wins(kind):
    fix = {"Encoder/Method": "TIES", "density": 0.3, "decoder/density/b": 0.9, "decoder/weight/a": 0.75}
    bounds = {"lambda": [0.8, 1.1], "decoder/method": ["ties", "dare_ties"], "encoder/weight": [0.2, 0.4]}
    scales, methods = [], set()
    for recipe in recipes(kind(SpaceOptions.parse({"fix": fix, "bounds": bounds}), "ab", ())):
        for module, block in recipe.blocks().items():
            own = dict(zip(block.models, block.model_rules, strict=True))
            methods.add((module, block.strategy.name))
            scales += general(block.shared_rules["lambda"]).knots
            for model, rules in own.items():
                assert set(general(rules["density"]).knots) == {0.9 if (module, model) == ("decoder", "b") else 0.3}
                assert module == "decoder" or all(0.2 <= knot <= 0.4 for knot in general(rules["weight"]).knots)
            assert set(general(own["a"]["weight"]).knots) == {0.75} or module == "encoder"
    assert (min(scales), max(scales)) == (0.8, 1.1)
    assert methods == {("encoder", "ties"), ("decoder", "ties"), ("decoder", "dare_ties")}


@SPACES
def test_a_recipe_of_the_space_is_found_again(kind):
    space = kind(SpaceOptions(methods=["ties"]), "abc", ())
    point = {d.name: 0.5 if isinstance(d, Continuous) else "ties" for d in space.dimensions}
    point |= {"encoder/weight/a": 0.8, "decoder/density/b": 0.3, "decoder/lambda": 0.65}
    [found] = space.near("mine", space.recipe(point))
    assert found.point == pytest.approx(point, abs=1e-3)


@SPACES
def test_weights_beyond_the_search_range_keep_their_ratio(kind):
    models = [{"model": name, "parameters": {"weight": weight}} for name, weight in {"a": 7, "b": 3.5}.items()]
    space = kind(SpaceOptions(), "ab", ())
    [found] = space.near("mine", Recipe.parse({"merge_method": "linear", "models": models}))
    first, second = (rules["weight"][0].knots[0] for rules in space.recipe(found.point).blocks()["encoder"].model_rules)
    assert first == pytest.approx(2 * second, abs=1e-3)


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"fix": {"encoder/densty": 0.2}}, "no such dimension.*encoder/density"),
        ({"fix": {"weight/c": 1}}, "no such dimension"),
        ({"fix": {"density": 1.5}}, "between 0"),
        ({"fix": {"density": "high"}}, "write a number"),
        ({"fix": {"method": "tise"}}, "`fix` of `method`: unknown merge method 'tise'"),
        ({"fix": {"method": "tsv_m"}}, "not among the space's methods"),
        ({"bounds": {"density": [0.6, 0.2]}}, r"write \[LOW, HIGH\]"),
        ({"fix": {"density": 0.2}, "bounds": {"Density": [0.1, 0.3]}}, "twice"),
    ],
)
def test_a_mistake_is_named(limits, message):
    with pytest.raises(InputError, match=message):
        PerModuleSpace(SpaceOptions.parse(limits), "ab")
