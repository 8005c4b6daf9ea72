import pytest
from hypothesis import given
from hypothesis import strategies as st

import evomerge
from evomerge.study.space import Continuous, SpaceOptions
from evomerge_search_spaces.layer_curves import LayerCurvesSpace
from evomerge_search_spaces.per_module import PerModuleSpace


def test_weights_densities_lambda_and_the_method_are_searched_in_each_module():
    dimensions = {d.name: d for d in PerModuleSpace(SpaceOptions(), ["fr", "it"], ["fr"]).dimensions}
    for module in ("encoder", "decoder"):
        names = ["weight/fr", "weight/it", "density/fr", "density/it", "lambda"]
        assert {f"{module}/{name}" for name in names} <= dimensions.keys()
        assert {"regmean", "linear", "ties", "dare"} <= set(dimensions[f"{module}/method"].choices)


def test_every_method_can_be_searched_and_each_unusual_one_is_a_start():
    spaces = [PerModuleSpace(SpaceOptions(methods=["all"]), parents, ["fr"]) for parents in (["fr"], ["fr", "it"])]
    assert {name for space in spaces for name in space.dimensions[0].choices} == {m.name for m in evomerge.methods()}
    assert {"tsv_m", "karcher", "pcb"} <= {start.label for start in spaces[1].starts}


@pytest.mark.parametrize("kind", [PerModuleSpace, LayerCurvesSpace])
@given(parents=st.integers(1, 4), calibrated=st.sets(st.sampled_from(["w", "x", "base"])), data=st.data())
def test_every_point_is_a_legal_recipe(kind, parents, calibrated, data):
    space = kind(SpaceOptions(methods=["all"]), list("wxyz"[:parents]), calibrated)
    coordinate = st.sampled_from([0.0, 1.0]) | st.floats(0, 1)
    point = {
        d.name: data.draw(coordinate if isinstance(d, Continuous) else st.sampled_from(d.choices))
        for d in space.dimensions
    }
    blocks = space.recipe(point).blocks()
    assert list(blocks) == ["encoder", "decoder"]
    for block in blocks.values():
        assert len(block.settings("w", data.draw(coordinate), seed=0).models) == len(block.models) > 0


@pytest.mark.parametrize(
    ("calibrated", "estimates", "first"), [([], False, "soup"), ([], True, "regmean"), (["x"], False, "regmean")]
)
def test_regmean_comes_first_where_it_has_statistics(calibrated, estimates, first):
    space = LayerCurvesSpace(SpaceOptions().keeping([], estimates), ["x", "y"], calibrated)
    assert (space.starts[0].label, space.calibrates) == (first, bool(calibrated))


def test_a_probe_leaves_a_parent_out_altogether():
    space = LayerCurvesSpace(SpaceOptions(), ["x", "y"], ["x", "y"])
    probes = {probe.label: space.recipe(probe.point) for probe in space.probes(space.starts[0].point)}
    assert list(probes) == ["without x", "without y", "weaker", "stronger"]
    assert [block.models for block in probes["without x"].blocks().values()] == [("y",), ("y",)]


def test_curves_are_flat_at_the_start_and_tilt_one_model_in_one_module():
    space, flat = (kind(SpaceOptions(), ["x", "y"], ["x"]) for kind in (LayerCurvesSpace, PerModuleSpace))
    start = space.starts[0].point
    assert space.recipe(start) == flat.recipe(flat.starts[0].point)
    blocks = space.recipe({**start, "decoder/slope/x": 1.0}).blocks()

    def weights(module):
        return [blocks[module].settings("w", depth, seed=0).each("weight") for depth in (0, 1)]

    assert weights("decoder") == [[0.4, 1], [1.6, 1]]
    assert weights("encoder") == [[1, 1], [1, 1]]


def test_starts_stay_inside_a_narrowed_space():
    space = PerModuleSpace(SpaceOptions(modules="decoder.mlp", methods=["DARE"]), ["x", "y"])
    [start] = space.starts
    assert {name: entry.merge_method for name, entry in space.recipe(start.point).modules.items()} == {
        "decoder.mlp": "dare"
    }


def test_slerp_is_refused_for_three_parents():
    with pytest.raises(evomerge.InputError, match="slerp merges 2 models"):
        PerModuleSpace(SpaceOptions(methods=["slerp"]), ["x", "y", "z"])
