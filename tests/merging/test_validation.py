import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from evomerge.merging.validation import compare


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(
    "fault",
    [torch.zeros_like, torch.neg, torch.t, lambda t: t * 2, lambda t: t / 3, lambda t: t + 1],
    ids=["zeros", "negated", "transposed", "doubled", "shrunk", "shifted"],
)
def test_each_kind_of_damage_is_odd(fault):
    parents = [noise(0, 300, 300) + 0.03 * noise(seed, 300, 300) for seed in (1, 2)]
    assert not compare("w", parents[0].clone(), parents).is_odd
    assert compare("w", fault(parents[0]), parents).is_odd


def test_the_figures_are_those_of_the_tensors_whatever_their_dtypes_and_strides():
    a, b = (1 + noise(1, 20, 30)).half(), (1 + noise(2, 30, 20)).bfloat16().T
    merged = 3 * a.float()
    found = compare("w", merged, [a, b])
    size = max(float(parent.float().square().mean().sqrt()) for parent in (a, b))
    assert (found.mean, found.std) == pytest.approx((float(merged.mean()), float(merged.std(correction=0))))
    assert found.parent_means == pytest.approx([float(parent.float().mean()) for parent in (a, b)])
    assert found.distance == pytest.approx(float((merged - a).square().mean().sqrt()) / size)


@given(
    st.lists(st.floats(-2, 2), min_size=1, max_size=10),
    st.sampled_from([0, 1e-6, 0.02, 1]),
    st.sampled_from([1e-4, 1e-2, 1]),
    st.sampled_from([16, 384, 5000]),
)
def test_adding_or_subtracting_experts_is_never_odd_even_on_a_base_of_zeros(scales, base_size, step, entries):
    base = base_size * noise(0, entries)
    deltas = [step * noise(seed, entries) for seed in range(1, len(scales) + 1)]
    merged = base + sum(scale * delta for scale, delta in zip(scales, deltas, strict=True))
    comparison = compare("w", merged, [base, *(base + delta for delta in deltas)])
    assert not (comparison and (comparison.is_odd or comparison.is_rescaled))
