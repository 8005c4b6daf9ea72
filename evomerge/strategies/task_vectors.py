"""Methods that add the models' differences from a base: sparsify, weight, elect a sign, merge."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from evomerge.errors import InputError
from evomerge.strategies.parameters import Parameter, SearchRange, Value
from evomerge.strategies.strategy import MergeStrategy, Parents, Settings
from evomerge.tensors.engine import TensorEngine

RandomKey = tuple[int | str, ...]

_WEIGHT = Parameter("weight", "scale of the model's task vector", per_model=True, search=SearchRange(0, 1, 2))
_SUMMED_WEIGHT = replace(_WEIGHT, search=SearchRange(0, 1, 2, shrinks=True))
_LAMBDA = Parameter("lambda", "scale of the merged task vector", 1.0, search=SearchRange(0.3, 1, 2))
_TRIM = Parameter("density", "share of entries kept, largest first", 1.0, True, (0, 1), SearchRange(0.05, 0.2, 1))
_DROP = Parameter("density", "probability of keeping an entry", 1.0, True, (0, 1), SearchRange(0.1, 0.7, 1))
_KEEP = Parameter("keep", "probability of keeping an entry after the trim", 1.0, True, (0, 1), SearchRange(0.3, 0.9, 1))
_SUM = Parameter("normalize", "divide each entry by the sum of the weights that contribute", False)
_MEAN = replace(_SUM, default=True)
_RESCALE = Parameter("rescale", "restore each task vector's L1 norm after sparsifying", False)
_INT8_MASK = Parameter("int8_mask", "accepted for mergekit's recipes; no effect", False)


def trim(tau: Tensor, density: float, engine: TensorEngine) -> Tensor:
    """Keep the ⌊density · n⌋ largest magnitudes, and at least one unless the density is zero."""
    if density >= 1:
        return tau
    return tau * engine.largest(tau, max(int(density * tau.numel()), int(density > 0)))


def drop(tau: Tensor, probability: float, key: RandomKey, engine: TensorEngine) -> Tensor:
    """Keep each entry with `probability`."""
    return tau if probability >= 1 else tau * engine.random_mask(tau.shape, probability, key)


def drop_and_rescale(tau: Tensor, probability: float, key: RandomKey, engine: TensorEngine) -> Tensor:
    """The expectation of the result is `tau`."""
    return drop(tau, probability, key, engine) / (probability or 1)


def restore_l1_norm(sparse: Tensor, tau: Tensor, engine: TensorEngine) -> Tensor:
    before, after = engine.l1_norm(tau), engine.l1_norm(sparse)
    return sparse * (before / after) if min(before, after) >= 1e-7 else sparse


def elect(votes: Sequence[Tensor]) -> list[Tensor]:
    """For each model, 1 where its sign is that of the sum and 0 elsewhere. A zero sum elects plus."""
    total = sum(votes[1:], votes[0])
    sign = (total >= 0).to(total.dtype) * 2 - 1
    return [(vote * sign > 0).to(vote.dtype) for vote in votes]


class TaskVectorMethod(MergeStrategy):
    base_role = "origin"
    elects: ClassVar[bool] = False

    def sparsify(self, tau: Tensor, model: Mapping[str, Value], key: RandomKey, engine: TensorEngine) -> Tensor:
        return tau

    def check(self, settings: Settings) -> None:
        if self.elects and settings.shared["normalize"] and min(settings.each("weight")) < 0:
            raise InputError("with `normalize`, a negative weight cancels its own sign. Set `normalize: false`.")

    def merge(self, parents: Parents, settings: Settings, engine: TensorEngine) -> Tensor:
        assert parents.base is not None
        weights, votes = settings.each("weight"), []
        for position, (theta, model) in enumerate(zip(parents.models, settings.models, strict=True)):
            tau = theta - parents.base
            sparse = self.sparsify(tau, model, (settings.seed, position, parents.name), engine)
            if settings.shared.get("rescale"):
                sparse = restore_l1_norm(sparse, tau, engine)
            votes.append(sparse * model["weight"])

        if self.elects:
            agrees = elect(votes)
            votes = [vote * mask for vote, mask in zip(votes, agrees, strict=True)]
        delta = sum(votes[1:], votes[0])

        if settings.shared["normalize"] and self.elects:
            divisor = engine.weighted_sum(agrees, weights)
            delta = delta / torch.where(divisor == 0, 1, divisor)
        elif settings.shared["normalize"] and abs(sum(weights)) >= 1e-8:
            delta = delta / sum(weights)
        return parents.base + delta * settings.shared["lambda"]


class TaskArithmetic(TaskVectorMethod):
    """Ilharco et al., arXiv 2212.04089."""

    name = "task_arithmetic"
    summary = "The base plus a weighted sum of task vectors."
    parameters = (_SUMMED_WEIGHT, _LAMBDA, _SUM, _INT8_MASK)


class Ties(TaskVectorMethod):
    """Yadav et al., arXiv 2306.01708, trimming each tensor by itself as mergekit does."""

    name = "ties"
    summary = "Trim each task vector, elect a sign for each entry, and average the entries that agree."
    parameters = (_WEIGHT, _TRIM, _LAMBDA, _MEAN, _RESCALE, _INT8_MASK)
    elects = True

    def sparsify(self, tau: Tensor, model: Mapping[str, Value], key: RandomKey, engine: TensorEngine) -> Tensor:
        return trim(tau, model["density"], engine)


class Dare(TaskVectorMethod):
    """Yu et al., arXiv 2311.03099, with the published rescaling."""

    name = "dare"
    summary = "Drop entries at random, divide the rest by the density, and sum."
    parameters = (_SUMMED_WEIGHT, _DROP, _LAMBDA, _SUM, _INT8_MASK)
    random = True

    def sparsify(self, tau: Tensor, model: Mapping[str, Value], key: RandomKey, engine: TensorEngine) -> Tensor:
        return drop_and_rescale(tau, model["density"], key, engine)


class DareLinear(TaskVectorMethod):
    """DARE with mergekit's rescaling."""

    name = "dare_linear"
    summary = "Drop entries at random, restore each L1 norm, and sum."
    parameters = (_SUMMED_WEIGHT, _DROP, _LAMBDA, _SUM, replace(_RESCALE, default=True), _INT8_MASK)
    random = True

    def sparsify(self, tau: Tensor, model: Mapping[str, Value], key: RandomKey, engine: TensorEngine) -> Tensor:
        return drop(tau, model["density"], key, engine)


class DareTies(DareLinear):
    name = "dare_ties"
    summary = "Drop entries at random, restore each L1 norm, elect signs, and sum the entries that agree."
    elects = True


class TiesDare(TaskVectorMethod):
    name = "ties_dare"
    summary = "Trim as TIES does, drop and rescale as DARE does, then elect signs and average."
    parameters = (_WEIGHT, _TRIM, _KEEP, _LAMBDA, _MEAN, _INT8_MASK)
    random = True
    elects = True

    def sparsify(self, tau: Tensor, model: Mapping[str, Value], key: RandomKey, engine: TensorEngine) -> Tensor:
        return drop_and_rescale(trim(tau, model["density"], engine), model["keep"], key, engine)
