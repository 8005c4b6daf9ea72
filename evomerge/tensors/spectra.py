"""Singular values and vectors, from the Gram matrix of a matrix's shorter side.

For an embedding that is many times quicker than an SVD, and needs no second copy. The Gram matrix squares the condition
number, so it is float64, which resolves singular values down to 1e-7 of the largest: all that float32 weights hold.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from evomerge.tensors.threads import fixed_order, spread

_ROWS, _PANEL = 1024, 128

_QUINTIC = (
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)
"""The five Newton-Schulz steps of modded-nanogpt's schedule."""


class Triplets(NamedTuple):
    """U diag(s) Vᵀ, largest first."""

    u: Tensor
    s: Tensor
    v: Tensor
    spectrum: Tensor
    """All the singular values, whether kept or not."""


def product(a: Tensor, b: Tensor) -> Tensor:
    """AB in A's dtype, computed in B's."""
    result = a.new_empty(len(a), b.shape[1])

    def fill(start: int) -> None:
        with fixed_order():
            result[start : start + _ROWS] = a[start : start + _ROWS].to(b.dtype) @ b

    spread(fill, range(0, len(a), _ROWS))
    return result


def leading(matrix: Tensor, count: int, cutoff: float, scale: float | None = None, noise: float = 0.0) -> Triplets:
    """At most `count`, without the arbitrary directions.

    Those are no longer than `noise`, or than `cutoff` times `scale`, which by default is the longest.
    """
    if len(matrix) < matrix.shape[1]:
        v, s, u, spectrum = leading(matrix.T, count, cutoff, scale, noise)
        return Triplets(u, s, v, spectrum)
    spectrum, v = _right_side(matrix)
    kept = min(count, int(((spectrum > cutoff * (scale or spectrum[0])) & (spectrum > noise)).sum()))
    s, v = spectrum[:kept], v[:, :kept]
    return Triplets(product(matrix, v / s), s, v.to(matrix.dtype).contiguous(), spectrum)


def leading_span(times: Callable[[Tensor], Tensor], size: int, count: int, device: torch.device, passes: int) -> Tensor:
    """Orthonormal rows that nearly span the leading eigenvectors of a symmetric matrix, by which `times` multiplies.

    It is subspace iteration from a fixed random start (Halko et al., arXiv 0909.4061).
    """
    rows = torch.randn(min(count, size), size, generator=torch.Generator().manual_seed(0)).to(device)
    for _ in range(passes):
        rows = torch.linalg.qr(times(rows).T).Q.T
    return rows


def with_spectrum(matrix: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """U diag(change(s)) Vᵀ. Zero must stay zero."""
    if not matrix.numel():
        return matrix
    if len(matrix) < matrix.shape[1]:
        return with_spectrum(matrix.T, change).T
    s, v = _right_side(matrix)
    with fixed_order():
        factor = (v * torch.where(s > 0, change(s) / s, 0)) @ v.T
    return product(matrix, factor)


def polar(matrix: Tensor) -> Tensor:
    """UVᵀ, the nearest matrix with orthonormal columns or rows. Directions that it does not span stay zero."""
    return with_spectrum(matrix, lambda s: (s > 1e-6 * s[0]).to(s.dtype))


def shrunk(matrix: Tensor) -> Tensor:
    """Like `polar` in the directions that several unit columns share. Those in which they differ are not stretched."""
    return with_spectrum(matrix, lambda s: s.clamp(max=1))


def newton_schulz(matrix: Tensor) -> Tensor:
    """Near `polar`, but damps directions that the matrix hardly spans.

    A step X ← aX + (bG + cG²)X, with G = XXᵀ, takes each singular value x to ax + bx³ + cx⁵, which is how it is done.
    """

    def iterate(s: Tensor) -> Tensor:
        x = s / (s.norm() + 1e-7)
        for a, b, c in _QUINTIC:
            x = a * x + b * x**3 + c * x**5
        return x

    return with_spectrum(matrix, iterate)


def singular_values(matrix: Tensor) -> Tensor:
    """Largest first, in float64."""
    gram = _gram(matrix.T if len(matrix) < matrix.shape[1] else matrix)
    with fixed_order():
        return torch.linalg.eigvalsh(gram).flip(0).clamp(min=0).sqrt()


def rounding_noise(weights: Tensor, precision: torch.dtype | None = None) -> float:
    """A bound on the singular values of the error that storing this matrix has made.

    By default the precision is read from the values, since weights that were saved in 16 bits are often widened. An
    entry's error has a deviation of a fifth of eps times its size, and a third allows for two roundings. Independent
    errors have a spectral norm near that of their longest row plus that of their longest column.
    """
    exact_in = (half for half in (torch.bfloat16, torch.float16) if torch.equal(weights.to(half).to(weights), weights))
    eps = torch.finfo(precision or next(exact_in, weights.dtype)).eps
    with fixed_order():
        longest = [torch.linalg.vector_norm(weights, dim=axis).max() for axis in (0, 1)]
    return eps / 3 * float(sum(longest))


def _right_side(tall: Tensor) -> tuple[Tensor, Tensor]:
    """s and V, in float64."""
    gram = _gram(tall)
    with fixed_order():
        values, vectors = torch.linalg.eigh(gram)
    return values.flip(0).clamp(min=0).sqrt(), vectors.flip(1)


def _gram(tall: Tensor) -> Tensor:
    gram = tall.new_zeros((tall.shape[1],) * 2, dtype=torch.float64)
    with fixed_order():
        for rows in tall.split(_ROWS):
            wide = rows.double()
            for first in range(0, len(gram), _PANEL):  # The lower triangle is all that `eigh` reads.
                gram[first:, first : first + _PANEL].addmm_(wide[:, first:].T, wide[:, first : first + _PANEL])
    return gram
