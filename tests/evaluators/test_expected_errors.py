import math
from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from evomerge_evaluators.pytorch.expected_errors import ErrorCounter, _likelihood

TOKENS = ["", "a", "b", "c", "A", ",", " b"]
"""The first is the blank."""


def sure_of(*tokens):
    return 30 * torch.eye(len(TOKENS))[list(tokens)]


@pytest.mark.parametrize(
    ("frames", "errors"),
    [((1, 1, 0, 2, 3), 0), ((4, 5, 6, 0, 3), 0), ((1, 0, 1, 0, 3), 1), ((1, 2, 1, 3, 0), 1), ((1, 2), 3)],
)
def test_a_sure_ctc_model_is_expected_to_make_its_errors_but_for_case_and_punctuation(frames, errors):
    assert ErrorCounter(TOKENS.__getitem__).ctc(sure_of(*frames), [1, 2, 3], 0) == pytest.approx(errors, abs=0.2)


@pytest.mark.parametrize(("reference", "errors"), [([1, 2], 0), ([1, 3], 1), ([1, 2, 3], 1)])
def test_a_sure_transducer_is_expected_to_make_its_errors(reference, errors):
    """It writes `A` at the first frame and `b` at the third."""
    lattice = sure_of(0).repeat(4, len(reference) + 1, 1)
    lattice[0, 0], lattice[2, 1] = sure_of(4, 2)
    counted = ErrorCounter(TOKENS.__getitem__).transducer(lambda at: (lattice[at], None), 4, reference, 0, None)
    assert counted == pytest.approx(errors, abs=0.2)


def test_a_model_without_small_letters_gets_its_reference_in_capitals():
    capitals = ["", "A", "B", "|"]
    counter = ErrorCounter(lambda token: capitals[token].strip("|"))
    encode = {"A": 1, "B": 2, " ": 3}
    assert counter.tokens_of("ab a", lambda text: [encode.get(sign, 0) for sign in text]) == [1, 2, 1]


@given(st.integers(1, 4), st.integers(0, 3), st.sampled_from([[0], [0, 1, 2], [1, 3]]), st.integers(0, 99))
def test_the_forward_algorithm_sums_every_path(frames, tokens, durations, seed):
    shape = 2, frames, tokens + 1, len(durations)
    blanks, writes = torch.rand(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    skips = [max(1, duration) for duration in durations]

    @cache
    def onwards(frame, written):
        if frame >= frames:
            return float(written == tokens)
        total = sum(blanks[frame, written, n] * onwards(frame + skip, written) for n, skip in enumerate(skips))
        if written < tokens:
            total += sum(writes[frame, written, n] * onwards(frame + d, written + 1) for n, d in enumerate(durations))
        return float(total)

    assert math.exp(_likelihood(blanks.log(), skips, writes.log(), durations)) == pytest.approx(onwards(0, 0))
