import pytest
import torch

from evomerge.tensors.keeping import set_apart
from evomerge.tensors.memo import Memo


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(1, 1), (0, 3), (7, 300)])
def test_a_tensor_set_apart_has_the_same_values_in_memory_of_its_own(shape, dtype):
    original = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype).T
    expected, kept = original.clone(), set_apart(original)
    original.zero_()
    assert kept.dtype == dtype
    assert torch.equal(kept, expected)


@pytest.mark.parametrize(("budget", "computed"), [(0, "abab"), (5000, "abb"), (10000, "ab")])
def test_the_memo_keeps_what_comes_first_within_its_budget(budget, computed):
    memo, calls = Memo(budget), []

    def compute(key):
        calls.append(key)
        return torch.full((1000,), float(ord(key)))

    for key in "abab":
        assert memo.get(key, lambda key=key: compute(key)).tolist() == [ord(key)] * 1000
    assert "".join(calls) == computed
