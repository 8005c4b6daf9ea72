import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from evomerge.tensors.randomness import counted

COUNT = 200_000
NOISE = 4.5 / COUNT**0.5


def correlation(a, b):
    return abs(float(torch.corrcoef(torch.stack([a, b]))[0, 1]))


@given(seed=st.integers(0, 2**32), start=st.sampled_from([0, 1, 2**31 - 5, 2**32 - 5]), skipped=st.integers(0, 9))
def test_a_number_depends_on_its_place_and_not_on_its_chunk(seed, start, skipped):
    whole = counted(10, (seed, "w"), start, "cpu")
    assert torch.equal(counted(10 - skipped, (seed, "w"), start + skipped, "cpu"), whole[skipped:])
    assert 0 <= whole.min() <= whole.max() < 1


@pytest.mark.parametrize("seed", range(4))
def test_they_are_uniform_and_independent_of_their_neighbours_and_of_other_keys(seed):
    numbers = counted(COUNT + 5120, (seed, 0, "w"), 0, "cpu")
    own = numbers[:COUNT]
    assert (own.sort().values - torch.linspace(0, 1, COUNT)).abs().max() < NOISE / 2
    assert all(correlation(own, numbers[lag : lag + COUNT]) < NOISE for lag in (1, 2, 256, 1280, 5120))
    others = [(seed + 1, 0, "w"), (seed, 1, "w"), (seed, 0, "v")]
    assert all(correlation(own, counted(COUNT, key, 0, "cpu")) < NOISE for key in others)


def test_they_are_what_whole_numbers_of_any_width_give():
    """Stored recipes depend on these bits, and int32 must wrap for them."""
    from evomerge.files import hash_values

    digest, expected = int(hash_values(7, "w"), 16), []
    for x in range(2**31 - 3, 2**31 + 3):
        for index, (shift, multiplier) in enumerate(((16, 0x7FEB352D), (15, 0x846CA68B), (16, 0x31848BAB))):
            x ^= (digest >> 32 * index) % 2**32
            x = (x ^ x >> shift) * multiplier % 2**32
        expected.append((x >> 8) / 2**24)
    assert counted(6, (7, "w"), 2**31 - 3, "cpu").tolist() == expected
