import torch
from hypothesis import given
from hypothesis import strategies as st

from evomerge.tensors.engine import TensorEngine

engine = TensorEngine()


@given(st.lists(st.integers(-3, 3), min_size=1, max_size=40), st.data())
def test_largest_equals_a_stable_sort_even_among_equal_magnitudes(values, data):
    count = data.draw(st.integers(0, len(values)))
    expected = sorted(sorted(range(len(values)), key=lambda index: -abs(values[index]))[:count])
    assert engine.largest(torch.tensor(values).float(), count).nonzero().flatten().tolist() == expected


def test_random_masks_are_nested_and_follow_their_key():
    shape = torch.Size([100, 100])
    small, large = (engine.random_mask(shape, probability, (0, "w")) for probability in (0.3, 0.6))
    assert (large | ~small).all()
    assert abs(small.float().mean() - 0.3) < 0.02
    assert not torch.equal(small, engine.random_mask(shape, 0.3, (1, "w")))


def test_a_single_bad_entry_is_found():
    for bad in (torch.nan, torch.inf, -torch.inf):
        for dtype in (torch.float16, torch.bfloat16, torch.float32):
            tensor = torch.zeros(1000, dtype=dtype)
            assert engine.is_finite(tensor)
            tensor[617] = bad
            assert not engine.is_finite(tensor)
