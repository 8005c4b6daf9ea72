import pytest
import torch

from tiny import merge_tensors

METHODS = ["iso_c", "iso_cts", "iso_cts_ns", "tsv_m", "tsv_m_ns", "boosted_tsv_m"]


def matrix(seed, rows=12, columns=12, rank=12):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(rows, rank, generator=generator) @ torch.randn(rank, columns, generator=generator) / rank


def delta(folder, method, taus, per_model=None, **parameters):
    base = {"w": torch.ones_like(taus[0])}
    models = [{"w": base["w"] + tau} for tau in taus]
    return merge_tensors(folder, method, models, base, per_model, parameters=parameters)["w"] - 1


def outside(merged, taus):
    """The share of a merge's norm that lies in directions which no task vector has."""
    u, s, _ = torch.linalg.svd(torch.cat(taus, dim=1))
    span = u[:, : int((s > 1e-4 * s[0]).sum())]
    return (merged - span @ span.T @ merged).norm() / merged.norm()


def adapters():
    """As from one seed: they read nearly the same directions."""
    return [matrix(seed, 48, 4, 4) @ (matrix(0, 4, 40, 4) + 0.05 * matrix(seed + 9, 4, 40, 4)) for seed in (1, 2, 3)]


def runs_on_one_task():
    return [matrix(0, 48, 40, 40) + 0.2 * matrix(seed, 48, 40, 40) for seed in (1, 2, 3)]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("parents", [adapters, runs_on_one_task])
def test_parents_that_share_directions_are_not_overshot(method, parents, tmp_path):
    taus = parents()
    merged, mean = delta(tmp_path, method, taus), sum(taus) / 3
    assert merged.norm() <= 1.001 * max(tau.norm() for tau in taus)
    assert torch.cosine_similarity(merged.flatten(), mean.flatten(), dim=0) > 0.65
    assert delta(tmp_path, method, taus, restrain=False).norm() > 1.1 * merged.norm()


@pytest.mark.parametrize("method", METHODS)
def test_independent_parents_of_full_rank_get_the_published_rule(method, tmp_path):
    taus = [matrix(seed, 48, 40, 40) for seed in (1, 2, 3)]
    assert torch.equal(delta(tmp_path, method, taus), delta(tmp_path, method, taus, restrain=False))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_the_rounding_of_adapters_that_were_saved_in_16_bits_is_left_out(method, half, tmp_path):
    base, taus = matrix(7, 48, 40, 40).to(half).float(), [tau / 4 for tau in adapters()]
    models = [{"w": (base + tau).to(half).float()} for tau in taus]
    merged = merge_tensors(tmp_path, method, models, {"w": base})["w"] - base
    assert outside(merged, taus) < 0.05
    assert merged.norm() > sum(taus).norm() / 9


def test_a_change_that_is_lost_in_its_rounding_still_gets_the_mean(tmp_path):
    base = matrix(7, 48, 40, 40).bfloat16()
    models = [{"w": (base + 1e-4 * matrix(seed, 48, 40, 40)).bfloat16()} for seed in (1, 2)]
    merged = merge_tensors(tmp_path, "tsv_m", models, {"w": base}, out_dtype="float32")["w"]
    assert not torch.equal(merged, base.float())
    assert torch.allclose(merged, (models[0]["w"].float() + models[1]["w"].float()) / 2, atol=1e-7, rtol=0)


@pytest.mark.parametrize("method", METHODS)
def test_low_rank_parents_bring_in_no_arbitrary_directions(method, tmp_path):
    taus = [matrix(seed, 30, 20, rank=2) for seed in (1, 2)]
    merged = delta(tmp_path, method, taus)
    span = torch.linalg.svd(torch.cat(taus, dim=1)).U[:, :4]
    assert torch.allclose(span @ span.T @ merged, merged, atol=1e-4)
    assert 0.3 < merged.norm() / sum(taus).norm() < 2


def test_tsv_m_at_full_rank_is_the_mean_and_is_linear_in_the_weights(tmp_path):
    taus = [matrix(seed) + torch.eye(12) * 2 for seed in (1, 2, 3)]
    assert torch.allclose(delta(tmp_path, "tsv_m", taus, rank=3, restrain=False), sum(taus) / 3, atol=1e-5)
    weights = [1, 0, 0], [0, 1, 1], [2, 3, 3]
    parts = [delta(tmp_path, "tsv_m", taus, {"weight": own}, restrain=False) for own in weights]
    assert torch.allclose(2 * parts[0] + 3 * parts[1], parts[2], atol=1e-5)


def test_what_is_not_decomposed_gets_the_mean(tmp_path):
    for taus, parameters in [
        ([matrix(seed, 5, 2) for seed in (1, 2, 3)], {}),
        ([matrix(seed).view(12, 4, 3) for seed in (1, 2, 3)], {}),
        ([matrix(seed) for seed in (1, 2, 3)], {"decompose": [{"filter": "w", "value": False}]}),
    ]:
        assert torch.allclose(delta(tmp_path, "tsv_m", taus, **parameters), sum(taus) / 3, atol=1e-6)


def test_a_kernel_can_be_taken_as_a_matrix(tmp_path):
    taus = [matrix(seed) for seed in (1, 2)]
    kernels = delta(tmp_path, "iso_c", [tau.view(12, 4, 3) for tau in taus], convolutions=True)
    assert torch.equal(kernels.view(12, 12), delta(tmp_path, "iso_c", taus))


def test_iso_cts_without_own_directions_is_iso_c(tmp_path):
    taus = [matrix(seed, 20, 8) for seed in (1, 2)]
    common = delta(tmp_path, "iso_cts", taus, common_space_fraction=1)
    assert torch.allclose(common, delta(tmp_path, "iso_c", taus), atol=1e-5)


@pytest.mark.parametrize(
    ("parameters", "values"),
    [
        ({"beta": 0.3}, [4, 4, 4, 4]),
        ({"beta": 0.5}, [4, 3, 3, 3]),
        ({"beta": 1}, [4, 3, 2, 1]),
        ({"beta": 0.5, "squared": True}, [4, 4, 4, 4]),
        ({"beta": 0.5, "rank": 0.5}, [4, 4, 0, 0]),
        ({"beta": 0.5, "rank": 0.5, "all_values": True}, [4, 3, 0, 0]),
    ],
)
def test_boosting_raises_the_small_singular_values(parameters, values, tmp_path):
    merged = delta(tmp_path, "boosted_tsv_m", [torch.tensor([4.0, 3, 2, 1]).diag()], **parameters)
    assert merged.diag().tolist() == pytest.approx(values, rel=0.07, abs=1e-6)  # Newton-Schulz is that exact.
