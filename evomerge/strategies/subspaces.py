"""Methods that work on the singular vectors of each matrix. Other tensors get the mean of the task vectors.

Their authors took the task vectors to be independent and of full rank. Adapters are neither: they read nearly the same
random directions, and differ in the few that the audio fills, so stretching those differences ruins the model. For such
parents, and for those that are alike, a method is restrained: it stretches no direction, it leaves out the rounding of
the weights, and its result is no longer than the longest task vector.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from evomerge.strategies.parameters import LAMBDA, RESTRAIN, Parameter, SearchRange
from evomerge.strategies.parents import Parents
from evomerge.strategies.strategy import MergeStrategy, Settings
from evomerge.strategies.task_vectors import WEIGHT
from evomerge.tensors.spectra import (
    Triplets,
    leading,
    newton_schulz,
    polar,
    product,
    rounding_noise,
    shrunk,
    singular_values,
    with_spectrum,
)

_WEIGHT = replace(WEIGHT, default=1.0)
_UNSEARCHED_WEIGHT = replace(_WEIGHT, search=None)
"""Inside a sum that is decomposed, each new weight would cost new decompositions."""

_COMMON = (
    LAMBDA,
    Parameter("cutoff", "singular values below this share of the largest are noise", 1e-5, limits=(1e-7, 1)),
    RESTRAIN,
    Parameter("decompose", "switch it off, under a filter, to give some matrices the mean", True),
    Parameter("convolutions", "take a kernel as a matrix with a row for each output", False),
)
_RANK = Parameter(
    "rank",
    "directions kept of each model, in multiples of 1/N of the matrix's",
    1.0,
    limits=(0, 1e3),
    search=SearchRange(0.5, 1, 2, log=True, steps=2),
)

_AT_ONCE = 2
"""Task vectors that are decomposed side by side. Each is a whole matrix in memory."""

_ALIKE = 0.5
"""Above this cosine, two task vectors have more in common than either has of its own."""


@dataclass(frozen=True)
class _Form:
    """How one matrix is merged."""

    restrained: bool
    noise: tuple[float, ...]
    """For each model, the singular value up to which its task vector is rounding."""

    def noise_of_sum(self, weights: Sequence[float]) -> float:
        return sum(abs(weight) * noise for weight, noise in zip(weights, self.noise, strict=True))

    def levelled(self, values: Tensor, mean: Tensor | float) -> Tensor:
        return values.clamp(max=mean) if self.restrained else torch.ones_like(values) * mean


class SubspaceMethod(MergeStrategy):
    """A method that merges matrices by the singular values and vectors of their task vectors."""

    base_role = "origin"
    exact: ClassVar[bool] = True
    """Whether it orthogonalises by the polar factor, or by Newton-Schulz."""

    @abstractmethod
    def delta(self, parents: Parents, settings: Settings, form: _Form) -> Tensor | None:
        """As a matrix. None if it is too narrow for the method."""

    def merge(self, parents: Parents, settings: Settings) -> Tensor:
        axes, scale = len(parents.shape), settings.shared["lambda"]
        is_matrix = settings.shared["decompose"] and (axes == 2 or (axes > 2 and settings.shared["convolutions"]))
        form = _form(parents, settings) if is_matrix else None
        if form is None or (delta := self.delta(parents, settings, form)) is None:
            return parents.combined([scale * weight / len(parents) for weight in settings.each("weight")])
        shaped = delta.reshape(parents.shape)
        if form.restrained:
            scale /= max(1.0, _overshoot(shaped, parents, settings))
        return parents.map(lambda chunk: chunk.base + shaped[chunk.rows] * scale)


def _form(parents: Parents, settings: Settings) -> _Form | None:
    """None if some model's change is lost in its rounding, so that only the mean would keep it."""
    published = _Form(False, (0.0,) * len(parents))
    if not settings.shared.get("restrain"):
        return published
    cutoff = settings.shared["cutoff"]
    found = [
        parents.remember(("noise and rank", cutoff), partial(_noise_and_rank, parents, model, cutoff), model)
        for model in range(len(parents))
    ]
    noises, ranks = zip(*found, strict=True)
    products = parents.inner_products()
    norms = products.diag().sqrt()
    least = min((rank for norm, rank in zip(norms, ranks, strict=True) if norm > 0), default=0)
    if not least:
        return None
    is_low_rank = 2 * least < _full_rank(parents)
    are_alike = (products > _ALIKE * norms.outer(norms)).triu(1).any()
    return _Form(True, noises) if is_low_rank or are_alike else published


def _noise_and_rank(parents: Parents, model: int, cutoff: float) -> tuple[float, int]:
    noise = rounding_noise(parents.map(lambda chunk: chunk.model(model)).flatten(1))
    values = singular_values(parents.map(lambda chunk: chunk.tau(model)).flatten(1))
    return noise, int((values > max(noise, cutoff * float(values[0]))).sum())


def _overshoot(delta: Tensor, parents: Parents, settings: Settings) -> float:
    """The norm of `delta`, as a multiple of the longest weighted task vector's."""
    squares = zip(settings.each("weight"), parents.inner_products().diag().tolist(), strict=True)
    longest = max(weight**2 * square for weight, square in squares)
    own = float(parents.total(lambda chunk: delta[chunk.rows].square().sum(dtype=torch.float64)))
    return math.sqrt(own / longest) if longest else 0.0


def _summed(parents: Parents, settings: Settings) -> Tensor:
    return parents.map(lambda chunk: parents.engine.weighted_sum(chunk.taus, settings.each("weight"))).flatten(1)


def _full_rank(parents: Parents) -> int:
    return min(parents.shape[0], parents.shape[1:].numel())


def _decompose_each(parents: Parents, decompose: Callable[[Tensor, int], Triplets]) -> list[Triplets]:
    def one(model: int) -> Triplets:
        return decompose(parents.map(lambda chunk: chunk.tau(model)).flatten(1), model)

    turns = (range(first, min(first + _AT_ONCE, len(parents))) for first in range(0, len(parents), _AT_ONCE))
    return [triplets for turn in turns for triplets in parents.engine.spread(one, turn)]


def _joined(parts: Sequence[Triplets], exact: bool, form: _Form, parents: Parents) -> list[Tensor]:
    """All the left vectors and all the right ones, each set made orthogonal."""
    orthogonalise = shrunk if form.restrained else polar if exact else newton_schulz
    sides = [part.u for part in parts], [part.v for part in parts]
    return parents.engine.spread(lambda side: orthogonalise(torch.cat(side, dim=1)).contiguous(), sides)


class IsoC(SubspaceMethod):
    """Marczak et al., arXiv 2502.04959."""

    name = "iso_c"
    summary = "The sum of the task vectors, with every singular value set to their mean."
    parameters = (_UNSEARCHED_WEIGHT, *_COMMON)

    def delta(self, parents: Parents, settings: Settings, form: _Form) -> Tensor:
        def level(s: Tensor) -> Tensor:
            kept = (s > settings.shared["cutoff"] * s[0]) & (s > form.noise_of_sum(settings.each("weight")))
            return kept * form.levelled(s, (s * kept).sum() / kept.sum().clamp(min=1))

        key = self.name, form, settings.shared["cutoff"], *settings.each("weight")
        return parents.remember(key, lambda: with_spectrum(_summed(parents, settings), level))


class IsoCts(SubspaceMethod):
    """Marczak et al., arXiv 2502.04959."""

    name = "iso_cts"
    summary = "Iso-C on a common subspace, joined with directions that are each model's own."
    parameters = (
        _UNSEARCHED_WEIGHT,
        Parameter(
            "common_space_fraction",
            "share of the directions that come from the sum",
            0.8,
            limits=(0, 1),
            search=SearchRange(0.6, 0.8, 1, steps=4),
        ),
        *_COMMON,
    )

    def delta(self, parents: Parents, settings: Settings, form: _Form) -> Tensor:
        r, count, cutoff = _full_rank(parents), len(parents), settings.shared["cutoff"]
        q = min(round((r - int(settings.shared["common_space_fraction"] * r)) / count), r // count)
        weights = settings.each("weight")

        def compute() -> Tensor:
            noise = form.noise_of_sum(weights)
            common = leading(_summed(parents, settings), r - count * q, cutoff, noise=noise)

            def own(tau: Tensor, model: int) -> Triplets:
                tau -= product(common.u, product(common.u.T, tau))
                # Measured against the sum: all that is left of a model that the common space holds is rounding.
                return leading(tau.mul_(weights[model]), q, cutoff, float(common.spectrum[0]), noise)

            parts = [*(_decompose_each(parents, own) if q else ()), common]
            values = torch.cat([part.s for part in parts])
            mean = sum(values.tolist()) / max(1, len(values))
            u, v = _joined(parts, self.exact, form, parents)
            return product(u, v.T * form.levelled(values, mean).to(v)[:, None])

        return parents.remember((self.name, form, q, cutoff, *weights), compute)


class IsoCtsNewtonSchulz(IsoCts):
    name = "iso_cts_ns"
    summary = "Iso-CTS, orthogonalised by five Newton-Schulz steps."
    exact = False


class TsvM(SubspaceMethod):
    """Gargiulo et al., arXiv 2412.00081."""

    name = "tsv_m"
    summary = "Keep each task vector's leading singular directions, and make those of all the models orthogonal."
    parameters: tuple[Parameter, ...] = (_WEIGHT, _RANK, *_COMMON)

    def values(self, kept: Tensor, spectrum: Tensor, settings: Settings) -> Tensor:
        """The singular values with which one model enters."""
        return kept

    def delta(self, parents: Parents, settings: Settings, form: _Form) -> Tensor | None:
        r, cutoff = _full_rank(parents), settings.shared["cutoff"]
        if not (k := min(r, int(r * settings.shared["rank"] / len(parents)))):
            return None

        def factors() -> tuple[Tensor, ...]:
            """None of this depends on the weights or the boost, so a candidate costs one product."""
            parts = _decompose_each(parents, lambda tau, model: leading(tau, k, cutoff, noise=form.noise[model]))
            counts = torch.tensor([len(part.s) for part in parts])
            spectra = torch.stack([part.spectrum for part in parts]).cpu()
            return *_joined(parts, self.exact, form, parents), counts, spectra

        u, v, counts, spectra = parents.remember(("singular vectors", self.exact, form, k, cutoff), factors)
        own = zip(settings.each("weight"), counts.tolist(), spectra, strict=True)
        s = torch.cat([weight * self.values(spectrum[:count], spectrum, settings) for weight, count, spectrum in own])
        return product(u, (v * s.to(v)).T)


class TsvMNewtonSchulz(TsvM):
    """After Carvalho et al., arXiv 2603.05354."""

    name = "tsv_m_ns"
    summary = "TSV-M, orthogonalised by five Newton-Schulz steps, which stays stable at higher ranks."
    exact = False


class BoostedTsvM(TsvMNewtonSchulz):
    """After Carvalho et al., arXiv 2603.05354, with the rule of Skorobogat et al., arXiv 2506.16506."""

    name = "boosted_tsv_m"
    summary = "TSV-M with Newton-Schulz, with each model's small singular values raised."
    parameters = (
        _WEIGHT,
        _RANK,
        Parameter("beta", "share of the energy whose values stay", 0.3, False, (0, 1), SearchRange(0.05, 0.3, 1)),
        Parameter("squared", "energy is the sum of the squares of the values, not of the values", False),
        Parameter("all_values", "the total energy includes the directions that are not kept", False),
        *_COMMON,
    )

    def values(self, kept: Tensor, spectrum: Tensor, settings: Settings) -> Tensor:
        if not len(kept):
            return kept
        energy = (spectrum if settings.shared["all_values"] else kept).pow(2 if settings.shared["squared"] else 1)
        running = energy.cumsum(0)
        short = int((running / running[-1] < settings.shared["beta"]).sum())
        return kept.clamp(min=float(kept[min(short, len(kept) - 1)]))
