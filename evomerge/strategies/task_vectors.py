"""Methods that add the models' differences from a base: sparsify, weight, elect a sign, merge."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from evomerge.errors import InputError
from evomerge.strategies.parameters import LAMBDA, Parameter, SearchRange
from evomerge.strategies.parents import Chunk, Parents
from evomerge.strategies.strategy import MergeStrategy, Settings
from evomerge.tensors.selection import NOTHING, Cut

Sparsifier = Callable[[Tensor, Chunk], Tensor]
"""Takes a chunk's part of one model's task vector."""

WEIGHT = Parameter("weight", "scale of the model's task vector", per_model=True, search=SearchRange(0, 1, 2))
SUMMED_WEIGHT = replace(WEIGHT, search=SearchRange(0, 1, 2, shrinks=True))
TRIM = Parameter("density", "share of entries kept, largest first", 1.0, True, (0, 1), SearchRange(0.05, 0.2, 1))
SUM = Parameter("normalize", "divide each entry by the sum of the weights that contribute", False)
MEAN = replace(SUM, default=True)
RESCALE = Parameter("rescale", "restore each task vector's L1 norm after sparsifying", False)
INT8_MASK = Parameter("int8_mask", "accepted for mergekit's recipes; no effect", False)


def trim(parents: Parents, densities: Sequence[float]) -> list[Cut]:
    """Keeps the ⌊density · n⌋ largest magnitudes, and at least one unless the density is zero."""
    size = parents.shape.numel()
    return parents.largest({model: max(int(d * size), int(d > 0)) for model, d in enumerate(densities)})


def keep(cut: Cut, tau: Tensor, chunk: Chunk) -> Tensor:
    return tau * cut.keeps(tau, chunk.start)


def elect(votes: Sequence[Tensor]) -> list[Tensor]:
    """For each model, 1 where its sign is that of the sum and 0 elsewhere. A zero sum elects plus."""
    total = sum(votes[1:], votes[0])
    sign = (total >= 0).to(total.dtype) * 2 - 1
    return [(vote * sign > 0).to(vote.dtype) for vote in votes]


def restoring_l1_norm(sparsify: Sparsifier, parents: Parents, model: int) -> Sparsifier:
    def norms(chunk: Chunk) -> Tensor:
        tau = chunk.tau(model)
        return torch.stack([part.abs().sum(dtype=torch.float64) for part in (tau, sparsify(tau, chunk))])

    before, after = parents.total(norms).tolist()
    return (lambda tau, chunk: sparsify(tau, chunk) * (before / after)) if min(before, after) >= 1e-7 else sparsify


class TaskVectorMethod(MergeStrategy):
    """A method that sparsifies each task vector, may elect signs, and adds their weighted sum to the base."""

    base_role = "origin"
    elects: ClassVar[bool] = False

    def sparsifier(self, parents: Parents, settings: Settings, model: int) -> Sparsifier:
        return lambda tau, _: tau

    def sparsifiers(self, parents: Parents, settings: Settings) -> list[Sparsifier]:
        return [self.sparsifier(parents, settings, model) for model in range(len(parents))]

    def check(self, settings: Settings) -> None:
        if self.elects and settings.shared["normalize"] and min(settings.each("weight"), default=0) < 0:
            raise InputError("with `normalize`, a negative weight cancels its own sign. Set `normalize: false`.")

    def merge(self, parents: Parents, settings: Settings) -> Tensor:
        weights, normalize = settings.each("weight"), settings.shared["normalize"]
        sparsifiers = self.sparsifiers(parents, settings)
        if settings.shared.get("rescale"):
            sparsifiers = [restoring_l1_norm(sparsify, parents, model) for model, sparsify in enumerate(sparsifiers)]

        def merge_chunk(chunk: Chunk) -> Tensor:
            votes = [sparsify(chunk.tau(model), chunk) * weights[model] for model, sparsify in enumerate(sparsifiers)]
            if self.elects:
                agrees = elect(votes)
                votes = [vote * mask for vote, mask in zip(votes, agrees, strict=True)]
            delta = sum(votes[1:], votes[0])

            if normalize and self.elects:
                divisor = parents.engine.weighted_sum(agrees, weights)
                delta = delta / torch.where(divisor == 0, 1, divisor)
            elif normalize and abs(sum(weights)) >= 1e-8:
                delta = delta / sum(weights)
            return chunk.base + delta * settings.shared["lambda"]

        return parents.map(merge_chunk)


class TaskArithmetic(TaskVectorMethod):
    """Ilharco et al., arXiv 2212.04089."""

    name = "task_arithmetic"
    summary = "The base plus a weighted sum of task vectors."
    parameters = (SUMMED_WEIGHT, LAMBDA, SUM, INT8_MASK)

    def merge(self, parents: Parents, settings: Settings) -> Tensor:
        if not parents.origin:
            return super().merge(parents, settings)
        weights, scale = settings.each("weight"), settings.shared["lambda"]
        if settings.shared["normalize"] and abs(sum(weights)) >= 1e-8:
            scale /= sum(weights)
        return parents.combined([weight * scale for weight in weights])


class Ties(TaskVectorMethod):
    """Yadav et al., arXiv 2306.01708, trimming each tensor by itself as mergekit does."""

    name = "ties"
    summary = "Trim each task vector, elect a sign for each entry, and average the entries that agree."
    parameters: tuple[Parameter, ...] = (WEIGHT, TRIM, LAMBDA, MEAN, RESCALE, INT8_MASK)
    elects = True

    def cuts(self, parents: Parents, densities: Sequence[float]) -> list[Cut]:
        return trim(parents, densities)

    def sparsifiers(self, parents: Parents, settings: Settings) -> list[Sparsifier]:
        return [partial(keep, cut) for cut in self.cuts(parents, settings.each("density"))]

    def merge(self, parents: Parents, settings: Settings) -> Tensor:
        shared = settings.shared
        if shared["rescale"] or not parents.fused:
            return super().merge(parents, settings)
        cuts = self.cuts(parents, settings.each("density"))
        return parents.fused.ties(cuts, settings.each("weight"), bool(shared["normalize"]), shared["lambda"])


class WholeModelTies(Ties):
    """As the authors' code trims: everything at or above the (D - ⌊dD⌋)-th smallest of the model's D magnitudes."""

    name = "ties_global"
    summary = "TIES with one threshold for the whole model, as in the paper."
    parameters = (replace(WEIGHT, default=1.0), replace(TRIM, default=0.2), LAMBDA, MEAN, RESCALE)
    whole_model = True

    def cuts(self, parents: Parents, densities: Sequence[float]) -> list[Cut]:
        size = parents.whole.size()
        ranks = [[max(0, size - int(density * size) - 1)] for density in densities]
        found = parents.whole.ranked("magnitudes", magnitudes, ranks)
        return [Cut(least) if density else NOTHING for density, [least] in zip(densities, found, strict=True)]


def magnitudes(chunk: Chunk) -> list[Tensor]:
    return [tau.abs() for tau in chunk.taus]


class Breadcrumbs(TaskVectorMethod):
    """Davari and Belilovsky, arXiv 2312.06795."""

    name = "breadcrumbs"
    summary = "Drop each task vector's few largest entries and its small ones, and sum."
    parameters = (
        SUMMED_WEIGHT,
        replace(TRIM, meaning="share of entries kept", search=SearchRange(0.05, 0.5, 0.95)),
        Parameter("gamma", "share of entries dropped as outliers", 0.01, True, (0, 1), SearchRange(0, 0.01, 0.05)),
        LAMBDA,
        SUM,
        RESCALE,
        INT8_MASK,
    )

    def sparsifier(self, parents: Parents, settings: Settings, model: int) -> Sparsifier:
        size, own = parents.shape.numel(), settings.models[model]
        kept = int(own["density"] * size)
        dropped = min(int(own["gamma"] * size), size - kept)
        [outliers], [both] = (parents.largest({model: count}) for count in (dropped, dropped + kept))
        return lambda tau, chunk: tau * (both.keeps(tau, chunk.start) & ~outliers.keeps(tau, chunk.start))


class BreadcrumbsTies(Breadcrumbs):
    name = "breadcrumbs_ties"
    summary = "Breadcrumbs, summing only the entries that agree with the elected sign."
    elects = True
