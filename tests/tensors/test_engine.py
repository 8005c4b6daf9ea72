import torch
from hypothesis import given
from hypothesis import strategies as st

from evomerge.tensors.engine import TensorEngine

engine = TensorEngine()


@given(start=st.integers(0, 9000))
def test_random_numbers_follow_their_key_from_any_place(start):
    whole = engine.uniform(torch.Size([10_000]), (0, "w"))
    assert abs((whole < 0.3).float().mean() - 0.3) < 0.02
    assert torch.equal(engine.uniform(torch.Size([7]), (0, "w"), start), whole[start : start + 7])
    assert not torch.equal(whole, engine.uniform(whole.shape, (1, "w")))


def test_large_finite_values_are_not_taken_for_infinity():
    assert engine.is_finite(torch.full((1000,), 6e4, dtype=torch.float16))


def test_a_single_bad_entry_is_found():
    for bad in (torch.nan, torch.inf, -torch.inf):
        for dtype in (torch.float16, torch.bfloat16, torch.float32):
            tensor = torch.zeros(1000, dtype=dtype)
            assert engine.is_finite(tensor)
            tensor[617] = bad
            assert not engine.is_finite(tensor)


def test_a_total_over_several_runs_of_rows_covers_each_row_once():
    values = torch.arange(1001 * 701, dtype=torch.float64).view(1001, 701)
    assert engine.total(lambda rows: values[rows].sum(), values.shape) == values.sum()
    assert engine.total(lambda _: torch.tensor(1), values.shape) == 3
