import pytest
from hypothesis import given
from hypothesis import strategies as st

import evomerge
from evomerge.searching.space import Continuous, SpaceOptions
from evomerge_search_spaces.per_module import PerModuleSpace


def test_weights_densities_lambda_and_the_method_are_searched_in_each_module():
    dimensions = {d.name: d for d in PerModuleSpace(SpaceOptions(), ["fr", "it"]).dimensions}
    for module in ("encoder", "decoder"):
        names = ["weight/fr", "weight/it", "density/fr", "density/it", "lambda"]
        assert {f"{module}/{name}" for name in names} <= dimensions.keys()
        assert set(dimensions[f"{module}/method"].choices) == {method.name for method in evomerge.methods()}


@given(parents=st.integers(1, 4), data=st.data())
def test_every_point_is_a_legal_recipe(parents, data):
    space = PerModuleSpace(SpaceOptions(), list("wxyz"[:parents]))
    coordinate = st.sampled_from([0.0, 1.0]) | st.floats(0, 1)
    point = {
        d.name: data.draw(coordinate if isinstance(d, Continuous) else st.sampled_from(d.choices))
        for d in space.dimensions
    }
    blocks = space.recipe(point).blocks()
    assert list(blocks) == ["encoder", "decoder"]
    for block in blocks.values():
        assert len(block.settings("w", 0, seed=0).models) == len(block.models) > 0


def test_starts_stay_inside_a_narrowed_space():
    space = PerModuleSpace(SpaceOptions(modules="decoder.mlp", methods=["DARE"]), ["x", "y"])
    [start] = space.starts
    assert {name: entry.merge_method for name, entry in space.recipe(start.point).modules.items()} == {
        "decoder.mlp": "dare"
    }


def test_slerp_is_refused_for_three_parents():
    with pytest.raises(evomerge.InputError, match="slerp merges 2 models"):
        PerModuleSpace(SpaceOptions(methods=["slerp"]), ["x", "y", "z"])
