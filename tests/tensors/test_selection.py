import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from evomerge.tensors.engine import TensorEngine
from evomerge.tensors.fused import Fused
from evomerge.tensors.selection import cut_largest, ranked


def forget(_, compute):
    return compute()


@given(st.lists(st.integers(-3, 3), min_size=1, max_size=40), st.sampled_from([1, 300]), st.data())
def test_a_cut_equals_a_stable_sort_even_among_equal_magnitudes(values, repeats, data):
    values = values * repeats
    count, split = (data.draw(st.integers(0, len(values))) for _ in range(2))
    expected = sorted(sorted(range(len(values)), key=lambda index: -abs(values[index]))[:count])
    cut = cut_largest(tensor := torch.tensor(values).float(), count)
    kept = torch.cat([cut.keeps(tensor[:split]), cut.keeps(tensor[split:], split)])
    assert kept.nonzero().flatten().tolist() == expected


@given(
    share=st.floats(0, 1),
    scale=st.sampled_from([1e-40, 1e-4, 1.0]),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    frozen=st.integers(0, 300),
)
def test_the_compiled_cut_equals_the_plain_one(share, scale, dtype, frozen):
    base, change = torch.randn(2, 301, 229, generator=torch.Generator().manual_seed(frozen))
    change[:frozen] = 0
    theta, base, count = ((base + change) * scale).to(dtype), (base * scale).to(dtype), int(share * base.numel())
    [fast] = Fused(base, [theta], TensorEngine(chunk=9000)).cuts({0: count}, forget)
    assert fast == cut_largest(theta.float() - base.float(), count)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("evomerge.tensors.fused._MOST_FOUND", 0)
        assert Fused(base, [theta], TensorEngine(chunk=9000)).cuts({0: count}, forget) == [fast]


@given(st.lists(st.floats(width=32, allow_nan=False) | st.sampled_from([0.0, -0.0, 1.0, -1.0]), min_size=1), st.data())
def test_streamed_ranks_equal_a_sort(values, data):
    ranks = data.draw(st.lists(st.integers(0, len(values) - 1), min_size=1, max_size=3))

    def stream(add):
        for piece in torch.tensor(values).split(3):
            add([piece, -piece])

    expected = [[sorted(sign * value for value in values)[rank] for rank in ranks] for sign in (1, -1)]
    assert ranked(stream, [ranks, ranks], forget) == expected
