"""A method that looks at data: what each model's layers receive on its own audio."""

from functools import partial

import torch
from torch import Tensor

from evomerge.errors import InputError
from evomerge.strategies.parameters import Parameter, SearchRange
from evomerge.strategies.parents import Chunk, Parents
from evomerge.strategies.strategy import MergeStrategy, Settings


class RegMean(MergeStrategy):
    """After Jin et al., arXiv 2212.09849, on task vectors τᵢ and with a ridge ε.

    With Gᵢ the Gram matrix of model i's inputs to the layer, aᵢ its emphasis and Hᵢ = aᵢ(Gᵢ + εI/N):

        Δ = (Σ wᵢτᵢHᵢ)(Σ Hᵢ)⁻¹

    Directions that no audio reaches get the soup. A base that has audio adds its aG to the second sum alone.
    """

    name = "regmean"
    summary = "Give each linear layer the weights that best reproduce every model on its own calibration audio."
    base_role = "origin"
    calibrated = True
    parameters = (
        Parameter("weight", "scale of the model's task vector", 1.0, True, search=SearchRange(0.5, 1, 1.5)),
        Parameter("emphasis", "how much the model's audio counts", 1.0, True, (0, 1e3), SearchRange(0, 1, 3)),
        Parameter(
            "ridge", "pull towards the soup", 0.03, limits=(1e-4, 1e9), search=SearchRange(0.001, 0.03, 1, log=True)
        ),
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

        def summed(chunk: Chunk) -> Tensor:
            return engine.weighted_sum(map(chunk.tau, range(count)), scales)

        if all(gram is None for gram in parents.grams):
            return parents.map(lambda chunk: chunk.base + summed(chunk) * (scale / total))
        layer = parents.in_one()

        def response(index: int) -> Tensor:
            """τG."""
            if (gram := parents.grams[index]) is None:
                return layer.tau(index)
            return parents.remember(
                "response", lambda: engine.product(layer.tau(index), gram).to(layer.base.dtype), index
            )

        ridge = settings.shared["ridge"] / count
        target = engine.weighted_sum(map(response, range(count)), scales).double() + summed(layer).double() * ridge
        identity = partial(torch.eye, parents.shape[1], device=engine.device)
        system = engine.weighted_sum(
            (identity() if gram is None else gram for gram in parents.grams), emphases
        ).double()
        system.diagonal().add_(ridge * total)
        return layer.base + (engine.solve(target, system) * scale).to(layer.base.dtype)
