import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from evomerge.tensors.spectra import leading, newton_schulz, polar

MATRICES = st.builds(
    lambda rows, columns, seed: torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed)),
    st.integers(1, 30) | st.just(2100),
    st.integers(1, 30) | st.just(150),
    st.integers(0, 99),
)


@given(MATRICES, st.integers(1, 30))
def test_leading_triplets_and_the_polar_factor_are_the_svds(matrix, count):
    u, s, vh = torch.linalg.svd(matrix.double(), full_matrices=False)
    ours = leading(matrix, count, 1e-7)
    assert torch.allclose(ours.spectrum, s)
    assert torch.allclose((ours.u * ours.s) @ ours.v.T.double(), (u[:, :count] * s[:count]) @ vh[:count], atol=1e-5)
    assert torch.allclose(polar(matrix).double(), u @ vh, atol=1e-5)


@given(MATRICES)
def test_newton_schulz_equals_the_iteration_on_matrices(matrix):
    x = matrix.double() / (matrix.double().norm() + 1e-7)
    for a, b, c in [
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ]:
        gram = x.T @ x
        x = a * x + x @ (b * gram + c * gram @ gram)
    assert torch.allclose(newton_schulz(matrix).double(), x, atol=1e-5)


@pytest.mark.parametrize(("value", "expected"), [(1e-4, 0.0493), (1e-3, 0.4750), (0.01, 1.0180), (0.5, 0.9859)])
def test_newton_schulz_damps_what_is_hardly_spanned(value, expected):
    matrix = torch.tensor([value, (1 - value**2) ** 0.5]).diag()
    assert newton_schulz(matrix)[0, 0].item() == pytest.approx(expected, abs=1e-4)
