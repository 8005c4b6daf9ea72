"""A method that looks at what each model's layers receive: on its own audio, or as its task vector shows."""

from functools import partial

import torch
from torch import Tensor

from evomerge.calibration.statistics import is_linear
from evomerge.errors import InputError
from evomerge.strategies.operands import Adapted
from evomerge.strategies.parameters import Parameter, SearchRange
from evomerge.strategies.parents import Chunk, Parents
from evomerge.strategies.strategy import MergeStrategy, Settings
from evomerge.tensors.low_rank import Factors, with_changes
from evomerge.tensors.products import cross_product, linear
from evomerge.tensors.threads import fixed_order

_LEAST_TAIL = 0.01
"""The share of a task vector's energy that must lie outside its strongest quarter of directions. In whisper-tiny a full
fine-tune has 0.01 to 0.3 there, and an adapter under 0.007, even when it is merged and rounded to bfloat16."""


class RegMean(MergeStrategy):
    """After Jin et al., arXiv 2212.09849, on task vectors τᵢ and with a ridge ε.

    With Gᵢ the Gram matrix of model i's inputs to the layer, aᵢ its emphasis and Hᵢ = aᵢ(Gᵢ + εI/N):

        Δ = (Σ wᵢτᵢHᵢ)(Σ Hᵢ)⁻¹

    Inputs that no audio reaches get the soup. A base that has audio adds its aG to the second sum alone.
    For given emphases this is Σ wᵢDᵢ, so `merging/directions.py` can solve it once for all weights.

    Training moves a layer only within the span of its inputs, so Tᵢ = τᵢᵀτᵢ, scaled to a mean diagonal of 1, estimates
    Gᵢ from all the clips that the model was trained on. A measured Gᵢ gets `prior` times Tᵢ added. A model without
    audio has Tᵢ + I/N in its place. An adapter moves only within the directions that it was given at random, so a task
    vector of low rank has no estimate, and without audio its Gᵢ is the identity. So it is for all with no `prior`.
    """

    name = "regmean"
    summary = "Give each linear layer the weights that best reproduce every model on that model's own inputs."
    base_role = "origin"
    calibrated = True
    parameters = (
        Parameter("weight", "scale of the model's task vector", 1.0, True, search=SearchRange(0.5, 1, 1.5)),
        Parameter("emphasis", "how much the model's audio counts", 1.0, True, (0, 1e3), SearchRange(0, 1, 3)),
        Parameter(
            "ridge", "pull towards the soup", 0.03, limits=(1e-4, 1e9), search=SearchRange(0.001, 0.03, 1, log=True)
        ),
        Parameter("prior", "how much the inputs that a task vector shows count", 0.3, limits=(0, 1e3), since=2),
        Parameter("lambda", "scale of the merged task vector", 1.0, search=SearchRange(0.5, 1, 1.5)),
    )

    def check(self, settings: Settings) -> None:
        if not any(settings.each("emphasis")[: -1 if settings.anchored else None]):
            raise InputError("every model's emphasis is zero. Raise one.")

    def merge(self, parents: Parents, settings: Settings) -> Tensor:
        engine, count, scale = parents.engine, len(parents) - settings.anchored, settings.shared["lambda"]
        emphases = settings.each("emphasis")
        scales = [weight * emphasis for weight, emphasis in zip(settings.each("weight"), emphases, strict=True)][:count]
        total = sum(emphases[:count])
        prior = settings.shared.get("prior", 0)

        shares = [own * scale / total for own in scales] + [0.0] * settings.anchored
        if parents.directions:
            assert parents.base
            weights = [weight * scale for weight in settings.each("weight")]
            return with_changes(engine, parents.base.tensor, 1, parents.directions, weights)

        def summed(chunk: Chunk) -> Tensor:
            return engine.weighted_sum(map(chunk.tau, range(count)), scales)

        if all(gram is None for gram in parents.grams):
            if parents.origin and all(is_thin(one.factors) for one in parents.operands if isinstance(one, Adapted)):
                return parents.combined(shares)
            if not (prior and is_linear(parents.name, parents.shape)):
                return parents.map(lambda chunk: chunk.base + summed(chunk) * (scale / total))
        layer = parents.in_one()
        identity = partial(torch.eye, parents.shape[1], device=engine.device)

        def estimated(index: int) -> Tensor:
            return with_estimate(layer.tau(index), parents.grams[index], prior, count)

        def gram(index: int) -> Tensor | None:
            """None for the identity."""
            if not prior or index == count:
                return parents.grams[index]
            if not parents.remember("has full rank", lambda: has_full_rank(layer.tau(index)), index):
                return parents.grams[index]
            return parents.remember(("gram", prior, count), partial(estimated, index), index)

        ridge = settings.shared["ridge"] / count
        system, responses = None, []
        for index, emphasis in enumerate(emphases):
            own = gram(index)
            term = (identity() if own is None else own) * emphasis
            system = term if system is None else system + term
            if index < count:
                responses.append(_response(parents, layer, index, own, prior, count))
        assert system is not None
        system = system.double()
        system.diagonal().add_(ridge * total)
        target = engine.weighted_sum(responses, scales).double() + summed(layer).double() * ridge
        return layer.base + (engine.solve(target, system) * scale).to(layer.base.dtype)


def _response(parents: Parents, layer: Chunk, index: int, gram: Tensor | None, prior: float, count: int) -> Tensor:
    """τG. Without a prior it has the bits of format 1."""

    def multiply() -> Tensor:
        assert gram is not None
        if not prior:
            return parents.engine.product(layer.tau(index), gram).to(layer.base.dtype)
        with fixed_order():
            return linear(layer.tau(index), gram.to(layer.base.dtype))

    return layer.tau(index) if gram is None else parents.remember(("response", prior, count), multiply, index)


def with_estimate(tau: Tensor, measured: Tensor | None, prior: float, models: int) -> Tensor:
    """The Gram matrix that stands for a model whose task vector has full rank."""
    with fixed_order():
        estimate = cross_product(tau, tau)
        estimate *= len(estimate) / float(estimate.trace())
    if measured is None:
        estimate.diagonal().add_(1 / models)
        return estimate
    return estimate.mul_(prior).add_(measured)


def has_full_rank(tau: Tensor) -> bool:
    tall = tau.T if len(tau) <= tau.shape[1] else tau
    with fixed_order():
        energies = torch.linalg.eigvalsh(cross_product(tall, tall))
        return bool(energies[: len(energies) * 3 // 4].sum() > _LEAST_TAIL * energies.sum())


def is_thin(factors: Factors) -> bool:
    """Whether their product lacks full rank, whatever they hold."""
    return 4 * len(factors.down) <= min(len(factors.up), factors.down.shape[1])
