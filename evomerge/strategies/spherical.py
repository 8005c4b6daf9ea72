"""Methods that go by the angles between the models. Most need only their inner products, then a weighted sum."""

import math
from dataclasses import replace
from itertools import combinations

import torch
from torch import Tensor

from evomerge.errors import InputError
from evomerge.strategies.interpolation import NEGLIGIBLE, SHARE, check_sum, shares
from evomerge.strategies.parameters import LAMBDA, RESTRAIN, Parameter, SearchRange
from evomerge.strategies.parents import Chunk, Parents
from evomerge.strategies.strategy import MergeStrategy, Settings

_COLLINEAR = 0.9995
_BACKWARDS = -0.5
"""Independent task vectors give Model Stock a ratio near 0. Below this one they conflict, and it has no bound."""

_T = Parameter("t", "0 gives the first model, 1 the second", limits=(0, 1), search=SearchRange(0, 0.5, 1))


def arc(cosine: Tensor, t: float, straight: Tensor) -> tuple[Tensor, Tensor]:
    """The factors of a and b at `t` along the arc between them, or along the chord where `straight`."""
    omega = cosine.clamp(-1, 1).acos()
    first, second = (torch.where(straight, share, (share * omega).sin() / omega.sin()) for share in (1 - t, t))
    return first, second


def slerp_factors(aa: Tensor, ab: Tensor, bb: Tensor, t: float) -> tuple[Tensor, Tensor]:
    """From the inner products of a and b."""
    cosine = ab / (aa.sqrt() * bb.sqrt())
    return arc(cosine, t, (torch.minimum(aa, bb) <= NEGLIGIBLE**2) | (cosine.abs() > _COLLINEAR))


def along(a: Tensor, b: Tensor, axis: int) -> Tensor:
    """Inner products in float64, added in one order whatever the other axes hold.

    `sum` promises that on no device, and `cumsum` only on the CPU.
    """
    products = a.double() * b.double()
    return products.cpu().cumsum(axis).narrow(axis, -1, 1).to(products.device)


class Slerp(MergeStrategy):
    """Shoemake, 1985, with each tensor taken as one vector."""

    name = "slerp"
    summary = "Interpolation between two models along the arc between them."
    base_role = "first"
    model_count = 2
    parameters = (_T,)

    def merge(self, parents: Parents, settings: Settings) -> Tensor:
        (aa, ab), (_, bb) = parents.inner_products()
        return parents.combined([float(factor) for factor in slerp_factors(aa, ab, bb, settings.shared["t"])])


class QuaternionSlerp(Slerp):
    """Unlike rotation code, it never negates b: q and -q are one rotation, but not the same weights."""

    name = "slerp_quaternion"
    summary = "SLERP on each group of four consecutive entries."

    def merge(self, parents: Parents, settings: Settings) -> Tensor:
        t, engine, whole = settings.shared["t"], parents.engine, parents.shape.numel() // 4 * 4
        merged = parents.combined([1 - t, t])
        first, second, groups = (tensor.reshape(-1)[:whole].view(-1, 4) for tensor in (*parents.stored, merged))

        def turn(rows: slice) -> None:
            a, b = engine.widen(first[rows]), engine.widen(second[rows])
            of_a, of_b = slerp_factors(along(a, a, 1), along(a, b, 1), along(b, b, 1), t)
            groups[rows] = a * of_a + b * of_b

        engine.in_chunks(turn, groups.shape)
        return merged


class NuSlerp(MergeStrategy):
    name = "nuslerp"
    summary = "SLERP between two models by their weights, on task vectors if there is a base."
    base_role = "optional"
    model_count = 2
    parameters = (
        SHARE,
        Parameter("nuslerp_flatten", "one angle for the tensor, not one for each vector of its last axis", True),
        Parameter("nuslerp_row_wise", "unflattened, take the vectors of the first axis instead", False),
    )

    def merge(self, parents: Parents, settings: Settings) -> Tensor:
        first, second = settings.each("weight")
        t = second / (first + second) if abs(first + second) >= 1e-6 else 0.5

        def factors(aa: Tensor, ab: Tensor, bb: Tensor) -> tuple[Tensor, Tensor]:
            cosine = ab / (aa.sqrt().clamp(min=1e-7) * bb.sqrt().clamp(min=1e-7))
            return arc(cosine, t, (cosine > 1 - 1e-12) | (cosine < -_COLLINEAR))

        def products(chunk: Chunk, axis: int) -> Tensor:
            a, b = chunk.taus
            return torch.stack([along(a, a, axis), along(a, b, axis), along(b, b, axis)])

        def blend(chunk: Chunk, of_a: Tensor, of_b: Tensor) -> Tensor:
            return chunk.base + (chunk.tau(0) * of_a + chunk.tau(1) * of_b)

        if settings.shared["nuslerp_flatten"] or len(parents.shape) == 1:
            (aa, ab), (_, bb) = parents.inner_products()
            return parents.combined([float(factor) for factor in factors(aa, ab, bb)])
        if not settings.shared["nuslerp_row_wise"]:
            return parents.map(lambda chunk: blend(chunk, *factors(*products(chunk, -1))))
        columns = parents.remember("column products", lambda: parents.total(lambda chunk: products(chunk, 0)))
        of_columns = factors(*columns.to(parents.engine.device))
        return parents.map(lambda chunk: blend(chunk, *of_columns))


class MultiSlerp(MergeStrategy):
    """The tangent step of mergekit's definition is always zero, which leaves the mean direction at the mean length."""

    name = "multislerp"
    summary = "The models' weighted mean direction, at their weighted mean norm; of task vectors if there is a base."
    base_role = "optional"
    parameters = (
        SHARE,
        Parameter("normalize_weights", "divide the weights by their sum", True),
        Parameter("eps", "a shorter vector has no direction", 1e-8, limits=(0, 1)),
    )

    def check(self, settings: Settings) -> None:
        check_sum(settings, "normalize_weights")

    def merge(self, parents: Parents, settings: Settings) -> Tensor:
        if len(parents) == 1:
            return parents.in_one().model(0)
        products, eps = parents.inner_products(), settings.shared["eps"]
        weights, norms = (
            torch.tensor(shares(settings, "normalize_weights"), dtype=torch.float64),
            products.diag().sqrt(),
        )
        mean = torch.where(norms > 0, weights / (norms + eps), 0)
        length = _length(mean, products)
        # Inner products in float64 resolve a length down to 1e-8 only.
        has_direction = length > max(eps, 1e-7)
        return parents.combined((mean * (weights @ norms) / length if has_direction else weights).tolist())


class Karcher(MergeStrategy):
    """The mean stays in the span of the models, so the iteration runs on their N coefficients."""

    name = "karcher"
    summary = "The point of the sphere that is nearest to all the models, at their mean norm."
    base_role = "first"
    parameters = (
        replace(SHARE, default=1.0, limits=(0, math.inf)),
        Parameter("max_iter", "the most steps", 10, limits=(0, 10_000)),
        Parameter("tol", "a shorter step ends the iteration", 1e-5, limits=(1e-7, 1)),
    )

    def check(self, settings: Settings) -> None:
        if not any(settings.each("weight")):
            raise InputError("every weight is zero. Raise one.")

    def merge(self, parents: Parents, settings: Settings) -> Tensor:
        products, tol = parents.inner_products(), settings.shared["tol"]
        alpha, norms = torch.tensor(settings.each("weight"), dtype=torch.float64), products.diag().sqrt()
        alpha /= alpha.sum()
        a = alpha * (norms > tol)
        if len(parents) == 1 or not a.any():
            return parents.combined(alpha.tolist())
        a, inverse = a / a.sum(), torch.where(norms > tol, 1 / norms, 0)
        cosines = products * inverse * inverse[:, None]
        u = (
            a / _length(a, cosines)
            if _length(a, cosines) >= tol
            else torch.eye(len(a)).double()[(a > 0).int().argmax()]
        )
        for _ in range(int(settings.shared["max_iter"])):
            c = (cosines * u).sum(1).clamp(-1, 1)
            phi = c.acos()
            pull = torch.where((phi >= tol) & (phi <= math.pi - max(tol, 1e-6)), a * phi / phi.sin(), 0)
            g = pull - (pull @ c) * u
            if (step := _length(g, cosines)) < tol:
                break
            u = math.cos(step) * u + math.sin(step) / step * g
            u /= _length(u, cosines)
        return parents.combined((u * inverse * (alpha @ norms)).tolist())


class ModelStock(MergeStrategy):
    """Jang et al., arXiv 2403.19522. Beyond two models, the cosine is the mean over the pairs, as in mergekit."""

    name = "model_stock"
    summary = "Go from the base towards the soup, the further the more the task vectors agree."
    base_role = "origin"
    fewest_models = 2
    parameters = (
        Parameter("filter_wise", "one ratio for each vector of the last axis", False),
        Parameter("clip", "never go backwards where the task vectors oppose each other", False, in_search=True),
        RESTRAIN,
        replace(LAMBDA, search=SearchRange(0.5, 1, 2)),
    )

    def merge(self, parents: Parents, settings: Settings) -> Tensor:
        count = len(parents)
        pairs = list(combinations(range(count), 2))

        def factor(own: list[Tensor], mixed: list[Tensor]) -> Tensor:
            """Of the sum of the task vectors."""
            scales = ((own[i].sqrt() * own[j].sqrt()).clamp(min=1e-6) for i, j in pairs)
            cosines = [(product / scale).clamp(-1, 1) for product, scale in zip(mixed, scales, strict=True)]
            c = sum(cosines[1:], cosines[0]) / len(pairs)
            t = torch.where((divisor := 1 + (count - 1) * c).abs() >= 1e-6, count * c / divisor, 0)
            t = torch.where(t < _BACKWARDS, 0, t) if settings.shared.get("restrain") else t
            return (t.clamp(0, 1) if settings.shared["clip"] else t) * settings.shared["lambda"] / count

        def by_vector(chunk: Chunk) -> Tensor:
            taus = chunk.taus
            own, mixed = [along(tau, tau, -1) for tau in taus], [along(taus[i], taus[j], -1) for i, j in pairs]
            return chunk.base + sum(taus[1:], taus[0]) * factor(own, mixed)

        if settings.shared["filter_wise"]:
            return parents.map(by_vector)
        products = parents.inner_products()
        return parents.combined([float(factor(list(products.diag()), [products[pair] for pair in pairs]))] * count)


def _length(coefficients: Tensor, products: Tensor) -> float:
    """Of a combination of vectors that have these inner products."""
    return math.sqrt(max(0.0, float((products * coefficients * coefficients[:, None]).sum())))
