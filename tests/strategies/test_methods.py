import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import evomerge
from evomerge import InputError
from tiny import merge_tensors

METHODS = [method.name for method in evomerge.methods()]


def noise(seed, shape=(40, 50), dtype=torch.float32):
    return {"w": torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)}


def row(*values):
    return {"w": torch.tensor(values, dtype=torch.float32)}


def merge_by(method, folder, base, models, **recipe):
    """With middling values for whichever parameters the method has."""
    declared = next(m for m in evomerge.methods() if m.name == method).parameters
    values = {"weight": 0.4, "density": 0.6, "keep": 0.7, "t": 0.3}
    parameters = {p.name: values[p.name] for p in declared if p.name in values}
    return merge_tensors(folder, method, models, None if method == "slerp" else base, parameters=parameters, **recipe)[
        "w"
    ]


@pytest.mark.parametrize("method", METHODS)
class TestEveryMethod:
    @pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
    @pytest.mark.parametrize("key", ["dtype", "out_dtype"])
    def test_stores_the_dtype_asked_for(self, method, key, dtype, tmp_path):
        merged = merge_by(method, tmp_path, noise(0), [noise(1), noise(2)], **{key: dtype})
        assert (merged.dtype, merged.shape) == (getattr(torch, dtype), (40, 50))

    def test_keeps_the_dtype_of_its_inputs(self, method, tmp_path):
        base, *models = (noise(seed, dtype=torch.float16) for seed in range(3))
        assert merge_by(method, tmp_path, base, models).dtype == torch.float16

    def test_returns_identical_parents_unchanged(self, method, tmp_path):
        assert torch.equal(merge_by(method, tmp_path, noise(0), [noise(0), noise(0)]), noise(0)["w"])

    def test_depends_on_the_seed_only_if_it_drops_at_random(self, method, tmp_path):
        first, second = (merge_by(method, tmp_path, noise(0), [noise(1), noise(2)], seed=seed) for seed in (1, 2))
        assert torch.equal(first, second) == ("dare" not in method)

    def test_gives_the_same_bits_on_any_number_of_threads(self, method, tmp_path):
        base, *models = (noise(seed, (517, 331)) for seed in range(3))
        threads, results = torch.get_num_threads(), []
        try:
            for count in (1, 3):
                torch.set_num_threads(count)
                results.append(merge_by(method, tmp_path, base, models))
        finally:
            torch.set_num_threads(threads)
        assert torch.equal(*results)


@pytest.mark.parametrize("method", ["ties", "dare", "dare_linear", "dare_ties", "ties_dare"])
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
