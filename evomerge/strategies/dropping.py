"""Task-vector methods that drop entries at random. The numbers follow the seed, the model's place and the tensor."""

from dataclasses import replace

import torch
from torch import Tensor

from evomerge.errors import InputError
from evomerge.strategies.parameters import LAMBDA, Parameter, SearchRange
from evomerge.strategies.parents import Chunk, Parents
from evomerge.strategies.strategy import Settings
from evomerge.strategies.task_vectors import (
    INT8_MASK,
    MEAN,
    RESCALE,
    SUM,
    SUMMED_WEIGHT,
    TRIM,
    WEIGHT,
    Sparsifier,
    TaskVectorMethod,
    keep,
    trim,
)
from evomerge.tensors.selection import Cut

_DROP = Parameter("density", "probability of keeping an entry", 1.0, True, (0, 1), SearchRange(0.1, 0.7, 1))
_KEEP = Parameter("keep", "probability of keeping an entry after the trim", 1.0, True, (0, 1), SearchRange(0.3, 0.9, 1))
_RESTORE = replace(RESCALE, default=True)
_BY_RANK = (
    replace(_DROP, meaning="mean probability of keeping an entry", search=SearchRange(0.2, 0.6, 0.8)),
    Parameter("epsilon", "how far it departs from the mean", 0.15, True, (0, 0.5), SearchRange(0, 0.1, 0.19)),
)


def drop(probability: float, parents: Parents, settings: Settings, model: int) -> Sparsifier:
    """Keeps each entry with `probability`."""
    if probability >= 1:
        return lambda tau, _: tau
    key = settings.seed, model, parents.name
    masks: dict[tuple[int, int], Tensor] = {}

    def dropped(tau: Tensor, chunk: Chunk) -> Tensor:
        """A method that restores norms passes over the tensor twice, and the second pass gets the first one's mask."""
        mask = masks.pop(rows := (chunk.rows.start, chunk.rows.stop), None)
        if mask is None:
            mask = parents.engine.uniform(tau.shape, key, chunk.start) < probability
            if settings.shared.get("rescale"):
                masks[rows] = mask
        return tau * mask

    return dropped


def drop_and_rescale(probability: float, parents: Parents, settings: Settings, model: int) -> Sparsifier:
    """The expectation of the result is the task vector."""
    dropped = drop(probability, parents, settings, model)
    return lambda tau, chunk: dropped(tau, chunk) / (probability or 1)


class Dare(TaskVectorMethod):
    """Yu et al., arXiv 2311.03099, with the published rescaling."""

    name = "dare"
    summary = "Drop entries at random, divide the rest by the density, and sum."
    parameters = (SUMMED_WEIGHT, _DROP, LAMBDA, SUM, INT8_MASK)
    random = True

    def sparsifier(self, parents: Parents, settings: Settings, model: int) -> Sparsifier:
        return drop_and_rescale(settings.models[model]["density"], parents, settings, model)


class DareLinear(TaskVectorMethod):
    """DARE with mergekit's rescaling."""

    name = "dare_linear"
    summary = "Drop entries at random, restore each L1 norm, and sum."
    parameters = (SUMMED_WEIGHT, _DROP, LAMBDA, SUM, _RESTORE, INT8_MASK)
    random = True

    def sparsifier(self, parents: Parents, settings: Settings, model: int) -> Sparsifier:
        return drop(settings.models[model]["density"], parents, settings, model)


class DareTies(DareLinear):
    name = "dare_ties"
    summary = "Drop entries at random, restore each L1 norm, elect signs, and sum the entries that agree."
    elects = True


class TiesDare(TaskVectorMethod):
    name = "ties_dare"
    summary = "Trim as TIES does, drop and rescale as DARE does, then elect signs and average."
    parameters = (WEIGHT, TRIM, _KEEP, LAMBDA, MEAN, INT8_MASK)
    random = True
    elects = True

    def sparsifiers(self, parents: Parents, settings: Settings) -> list[Sparsifier]:
        def trimmed_and_dropped(model: int, cut: Cut) -> Sparsifier:
            dropped = drop_and_rescale(settings.models[model]["keep"], parents, settings, model)
            return lambda tau, chunk: dropped(keep(cut, tau, chunk), chunk)

        return [trimmed_and_dropped(*one) for one in enumerate(trim(parents, settings.each("density")))]


class DellaLinear(TaskVectorMethod):
    """Deep et al., arXiv 2406.11617, with mergekit's rescaling."""

    name = "della_linear"
    summary = "Drop entries at random, the small ones of each row more often, restore each L1 norm, and sum."
    parameters = (SUMMED_WEIGHT, *_BY_RANK, LAMBDA, SUM, _RESTORE, INT8_MASK)
    random = True

    def check(self, settings: Settings) -> None:
        super().check(settings)
        for density, epsilon in zip(settings.each("density"), settings.each("epsilon"), strict=True):
            if 0 < density < 1 and not epsilon < min(density, 1 - density):
                raise InputError(f"density {density} ± epsilon {epsilon} must lie between 0 and 1. Lower `epsilon`.")

    def sparsifier(self, parents: Parents, settings: Settings, model: int) -> Sparsifier:
        density, epsilon = (settings.models[model][name] for name in ("density", "epsilon"))
        axis = min(1, len(parents.shape) - 1)
        length = parents.shape[axis]
        if length == 1 or not 0 < density < 1:
            return drop(density, parents, settings, model)

        def rank(chunk: Chunk) -> Tensor:
            order = chunk.tau(model).abs().argsort(dim=axis, descending=True, stable=True)
            falling = torch.arange(length - 1, -1, -1, device=order.device).view(-1, *[1] * (order.ndim - axis - 1))
            return torch.empty_like(order).scatter_(axis, order, falling.expand_as(order))

        def survives(chunk: Chunk) -> Tensor:
            probability = ranks[chunk.rows] * (2 * epsilon / (length - 1)) + (density - epsilon)
            key = settings.seed, model, parents.name
            return parents.engine.uniform(probability.shape, key, chunk.start) < probability

        dtype = torch.int16 if length <= 2**15 else torch.int32
        ranks = parents.remember("ranks in rows", lambda: parents.map(rank, dtype), model)
        mask = parents.map(survives, torch.bool)
        return lambda tau, chunk: tau * mask[chunk.rows]


class Della(DellaLinear):
    name = "della"
    summary = "Drop entries as della_linear does, elect signs, and average the entries that agree."
    parameters = (WEIGHT, *_BY_RANK, LAMBDA, MEAN, _RESTORE, INT8_MASK)
    elects = True
