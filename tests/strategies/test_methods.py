import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from evomerge import InputError, Recipe
from evomerge.checkpoints.loader import ModelLoader
from evomerge.merging.engine import MergeEngine
from tiny import merge_tensors


def noise(seed, shape=(40, 50), dtype=torch.float32):
    return {"w": torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)}


def row(*values):
    return {"w": torch.tensor(values, dtype=torch.float32)}


@pytest.mark.parametrize(
    "method", ["ties", "ties_global", "breadcrumbs", "dare", "dare_linear", "dare_ties", "ties_dare"]
)
@pytest.mark.parametrize("density", [0, 0.01])
def test_degenerate_densities_and_opposite_weights_stay_finite(method, density, tmp_path):
    parameters = {"density": density, "normalize": False}
    merged = merge_tensors(tmp_path, method, [row(2), row(5)], row(1), {"weight": [1, -1]}, parameters=parameters)["w"]
    assert merged.isfinite().all()
    assert density or merged.tolist() == [1]


def test_ties_trims_elects_and_averages(tmp_path):
    models = [row(4, -1, 2, 0.1, 3), row(2, 5, -3, 0.2, -3)]
    merged = merge_tensors(tmp_path, "ties", models, row(0, 0, 0, 0, 0), parameters={"weight": 1, "density": 0.8})
    assert merged["w"].tolist() == [3, 5, -3, 0, 3]


def test_ties_keeps_one_entry_of_a_small_tensor(tmp_path):
    merged = merge_tensors(tmp_path, "ties", [row(1, -3, 2)], row(0, 0, 0), parameters={"weight": 1, "density": 0.1})
    assert merged["w"].tolist() == [0, -3, 0]


def test_dare_divides_survivors_by_the_density(tmp_path):
    ones, zeros = ({"w": torch.full((200, 200), value)} for value in (1.0, 0.0))
    merged = merge_tensors(tmp_path, "dare", [ones], zeros, parameters={"weight": 1, "density": 0.25})["w"]
    assert merged.unique().tolist() == [0, 4]
    assert merged.mean() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("method", ["dare_linear", "dare_ties"])
def test_mergekits_dare_restores_the_l1_norm(method, tmp_path):
    tau = noise(1, (30,))
    merged = merge_tensors(tmp_path, method, [tau], {"w": torch.zeros(30)}, parameters={"weight": 1, "density": 0.4})[
        "w"
    ]
    assert 0 < merged.count_nonzero() < 30
    assert merged.abs().sum().item() == pytest.approx(tau["w"].abs().sum().item(), rel=1e-5)


def test_dare_ties_sums_only_what_agrees(tmp_path):
    merged = merge_tensors(tmp_path, "dare_ties", [row(3, 1), row(-1, 2)], row(0, 0), parameters={"weight": 1})
    assert merged["w"].tolist() == [3, 3]


def test_ties_dare_trims_first_and_is_ties_when_nothing_is_dropped(tmp_path):
    def merged(method, **more):
        parameters = {"weight": 1, "density": 0.3, **more}
        return merge_tensors(tmp_path, method, [noise(1)], {"w": torch.zeros(40, 50)}, parameters=parameters)["w"]

    ties, dropped = merged("ties"), merged("ties_dare", keep=0.5)
    assert torch.equal(merged("ties_dare"), ties)
    assert ((dropped == 0) | (dropped == 2 * ties)).all()
    assert dropped.count_nonzero() / ties.count_nonzero() == pytest.approx(0.5, abs=0.07)


def test_random_masks_follow_the_seed_and_differ_by_model_and_tensor(tmp_path):
    def merged(seed):
        ones, zeros = ({name: torch.full((500,), value) for name in "vw"} for value in (1.0, 0.0))
        return merge_tensors(tmp_path, "dare", [ones, ones], zeros, parameters={"weight": 1, "density": 0.5}, seed=seed)

    first = merged(1)
    assert torch.equal(first["w"], merged(1)["w"])
    assert not torch.equal(first["w"], merged(2)["w"])
    assert not torch.equal(first["w"], first["v"])
    assert first["w"].unique().tolist() == [0, 2, 4]


@given(t=st.floats(0, 1), angle=st.floats(0.1, 3))
def test_slerp_walks_the_arc_at_a_steady_rate(t, angle, tmp_path_factory):
    models = [row(1, 0), row(math.cos(angle), math.sin(angle))]
    merged = merge_tensors(tmp_path_factory.getbasetemp(), "slerp", models, parameters={"t": t})["w"]
    assert merged.tolist() == pytest.approx([math.cos(t * angle), math.sin(t * angle)], abs=1e-5)


@pytest.mark.parametrize("first", [(0, 0), (-2, -4), (1, 2)])
def test_slerp_is_linear_where_there_is_no_arc(first, tmp_path):
    merged = merge_tensors(tmp_path, "slerp", [row(*first), row(2, 4)], parameters={"t": 0.25})["w"]
    assert merged.tolist() == [0.75 * first[0] + 0.5, 0.75 * first[1] + 1]


def test_lerp_is_linear_in_any_letter_case(tmp_path):
    assert merge_tensors(tmp_path, "LERP", [row(0), row(4)], per_model={"weight": [3, 1]})["w"].tolist() == [1]


@pytest.mark.parametrize(("method", "cause"), [("linear", "sum to zero"), ("ties", "negative weight")])
def test_weights_that_cannot_be_normalised_are_refused(method, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        merge_tensors(tmp_path, method, [row(1), row(2)], row(0), {"weight": [1, -1]})


SEEDS = st.integers(0, 999)


@pytest.mark.parametrize("method", ["slerp", "slerp_quaternion"])
@given(seed=SEEDS, t=st.floats(0, 0.99))
def test_slerp_keeps_its_end_points_and_the_norm_and_is_smooth(method, seed, t, tmp_path_factory):
    def at(t):
        return merge_tensors(tmp_path_factory.getbasetemp(), method, [{"w": a}, {"w": b}], parameters={"t": t})["w"]

    a, b = (torch.nn.functional.normalize(noise(seed + n, (5, 4))["w"], dim=1) for n in (0, 1))
    assert torch.allclose(at(round(t)), b if round(t) else a, atol=1e-6)
    assert at(t).norm().item() == pytest.approx(a.norm().item(), rel=1e-5)
    assert (at(t + 0.01) - at(t)).norm() <= 0.01 * math.pi * a.norm()


def test_quaternion_slerp_turns_each_group_by_itself_and_never_negates(tmp_path):
    models = [row(1, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 2), row(0, 1, 0, 0, -0.6, 0.8, 0, 0, 4, 0, 0, 0, 6)]
    merged = merge_tensors(tmp_path, "slerp_quaternion", models, parameters={"t": 0.5})["w"]
    assert merged.tolist() == pytest.approx([0.5**0.5, 0.5**0.5, 0, 0, 0.2**0.5, 0.8**0.5, 0, 0, 2, 0, 0, 0, 4])


@pytest.mark.parametrize("method", ["dare", "ties_dare"])
@given(seed=SEEDS, density=st.floats(0.1, 1))
def test_dare_keeps_the_expectation(method, seed, density, tmp_path_factory):
    values, draws = noise(seed, (1, 5))["w"], 4000
    parameters = {"weight": 1, "density" if method == "dare" else "keep": density}
    models, base = [{"w": values.repeat(draws, 1)}], {"w": torch.zeros(draws, 5)}
    merged = merge_tensors(tmp_path_factory.getbasetemp(), method, models, base, parameters=parameters, seed=seed)["w"]
    error = math.sqrt((1 - density) / density / draws)
    assert ((merged.mean(0) / values - 1).abs() <= 5 * error + 1e-5).all()


@given(
    seed=SEEDS,
    weights=st.lists(st.floats(-1, 2), min_size=3, max_size=3),
    densities=st.lists(st.floats(0, 1), min_size=3, max_size=3),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    method=st.sampled_from(["ties", "ties_global"]),
)
def test_fused_ties_equals_the_plain_one(seed, weights, densities, dtype, method, tmp_path_factory):
    def merged():
        own, shared = {"weight": weights, "density": densities}, {"normalize": min(weights) >= 0, "lambda": 0.7}
        folder = tmp_path_factory.getbasetemp()
        return merge_tensors(folder, method, models, base, own, parameters=shared, out_dtype="float32")["w"]

    base, *models = (noise(seed + n, (301, 229), dtype) for n in range(4))
    fused = merged()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("evomerge.strategies.parents._WORTH_COMPILING", math.inf)
        assert torch.equal(fused, merged())


def test_whole_model_ties_has_one_threshold_and_counts_frozen_tensors(tmp_path):
    model = {"a": torch.tensor([9.0, 8, 7, 1]), "b": torch.tensor([2.0, -6]), "frozen": torch.zeros(4)}
    base = {name: torch.zeros_like(tensor) for name, tensor in model.items()}
    merged = merge_tensors(tmp_path, "ties_global", [model], base, parameters={"density": 0.3})
    assert (merged["a"].tolist(), merged["b"].tolist()) == ([9, 8, 7, 0], [0, -6])


def test_a_whole_model_method_knows_that_a_tensor_depends_on_the_others(tmp_path):
    def identity(other):
        """`a` lies in one shard throughout."""
        save_file({"b": torch.tensor([other])}, tmp_path / "model" / "b.safetensors")
        recipe = {"merge_method": "ties_global", "base_model": str(base), "models": [str(tmp_path / "model")]}
        return MergeEngine(ModelLoader()).build(Recipe.parse(recipe)).identity("a")

    save_file({"a": torch.zeros(1), "b": torch.zeros(1)}, base := tmp_path / "base.safetensors")
    (tmp_path / "model").mkdir()
    save_file({"a": torch.ones(1)}, tmp_path / "model" / "a.safetensors")
    index = {"weight_map": {name: f"{name}.safetensors" for name in "ab"}}
    (tmp_path / "model" / "model.safetensors.index.json").write_text(json.dumps(index))
    assert identity(0.5) == identity(0.5) != identity(2.0)


@pytest.mark.parametrize(("gamma", "expected"), [(0, [0, 0, 3, -4]), (0.25, [0, 2, 3, 0]), (1, [1, 2, 0, 0])])
def test_breadcrumbs_keeps_a_band(gamma, expected, tmp_path):
    parameters = {"weight": 1, "density": 0.5, "gamma": gamma}
    merged = merge_tensors(tmp_path, "breadcrumbs", [row(1, 2, 3, -4)], row(0, 0, 0, 0), parameters=parameters)
    assert merged["w"].tolist() == expected


@pytest.mark.parametrize(("values", "kept"), [([2.0, -3, 1], [0.5, 0.8, 0.2]), ([2.0], [0.5])])
def test_della_keeps_the_large_entries_of_a_row_more_often(values, kept, tmp_path):
    tau = torch.tensor(values).repeat(5000, 1)
    parameters = {"weight": 1, "density": 0.5, "epsilon": 0.3}
    merged = merge_tensors(tmp_path, "della_linear", [{"w": tau}], {"w": tau * 0}, parameters=parameters)["w"]
    assert (merged != 0).float().mean(0).tolist() == pytest.approx(kept, abs=0.03)
    assert merged.abs().sum().item() == pytest.approx(tau.abs().sum().item(), rel=1e-4)


def test_della_refuses_probabilities_outside_zero_and_one(tmp_path):
    with pytest.raises(InputError, match="Lower `epsilon`"):
        merge_tensors(tmp_path, "della", [row(1)], row(0), parameters={"weight": 1, "density": 0.9})


@pytest.mark.parametrize("share", [0, 1e-9])
def test_sce_with_an_empty_selection_gives_the_base(share, tmp_path):
    merged = merge_tensors(tmp_path, "sce", [noise(1), noise(2)], noise(0), parameters={"select_topk": share})
    assert torch.equal(merged["w"], noise(0)["w"])


@pytest.mark.parametrize(("parameters", "expected"), [({}, 2e-4), ({"floor": 0}, 2.8e-4)])
def test_sce_weights_gentle_fine_tunes_only_without_the_floor(parameters, expected, tmp_path):
    merged = merge_tensors(tmp_path, "sce", [row(1e-4), row(3e-4)], row(0), parameters=parameters)
    assert merged["w"].item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("cosine", "recipe", "ratio"),
    [
        (-0.6, {}, 0),
        (-0.6, {"parameters": {"filter_wise": True}}, 0),
        (-0.6, {"parameters": {"restrain": False}}, -3),
        (-0.6, {"format": 1}, -3),
        (-0.04, {}, -1 / 12),
        (-0.04, {"parameters": {"clip": True}}, 0),
    ],
)
def test_model_stock_keeps_the_base_where_the_task_vectors_conflict(cosine, recipe, ratio, tmp_path):
    models = [row(1, 0), row(cosine, math.sqrt(1 - cosine**2))]
    merged = merge_tensors(tmp_path, "model_stock", models, row(0, 0), **recipe)
    assert torch.allclose(merged["w"], ratio * (models[0]["w"] + models[1]["w"]) / 2, atol=1e-6)


def test_karcher_of_two_is_slerp_by_their_weights(tmp_path):
    merged = merge_tensors(tmp_path, "karcher", [row(1, 0), row(0, 1)], per_model={"weight": [2, 1]})["w"]
    assert merged.tolist() == pytest.approx([math.cos(math.pi / 6), 0.5], abs=1e-5)


@pytest.mark.parametrize(("method", "models"), [("nuslerp", 3), ("nearswap", 2), ("model_stock", 1)])
def test_a_wrong_number_of_models_is_refused(method, models, tmp_path):
    with pytest.raises(InputError, match=f"beside `base_model`, not {models}"):
        merge_tensors(tmp_path, method, [row(n + 1) for n in range(models)], row(0))


def test_pcbs_pairwise_form_equals_its_definition(tmp_path):
    taus = torch.stack([noise(seed, (200,))["w"] for seed in (1, 2, 3)]).double()
    ordered = taus.abs().sort().values
    low, high = ordered[:, [2]], ordered[:, [197]]
    a = taus.abs().clamp(low, high)
    y = taus.sign() * (a - low) / (high - low)
    scores = (3 * y**2).exp() * (y[:, None] * y[None]).tanh().sum(1)
    least = scores.sort().values[:, [150]]
    shares = (scores - least).clamp(min=0) / (scores.max(1, keepdim=True).values - least)
    expected = (shares * taus.sign() * a * torch.tensor([[1], [2], [0.5]])).sum(0) / shares.sum(0).clamp(min=1e-12)

    models, parameters = [{"w": tau.float()} for tau in taus], {"ratio": 0.25, "clip": 0.01, "pairwise": True}
    merged = merge_tensors(tmp_path, "pcb", models, row(*[0] * 200), {"weight": [1, 2, 0.5]}, parameters=parameters)
    assert torch.allclose(merged["w"].double(), expected, atol=1e-4)
