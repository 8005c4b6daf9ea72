"""A method that looks at what each model's layers receive: on its own audio, or as its task vector shows."""

from functools import partial

import torch
from torch import Tensor

from evomerge.checkpoints.family import family_of, matches
from evomerge.errors import InputError
from evomerge.strategies.parameters import Parameter, SearchRange
from evomerge.strategies.parents import Chunk, Parents
from evomerge.strategies.strategy import MergeStrategy, Settings
from evomerge.tensors.engine import TensorEngine
from evomerge.tensors.threads import fixed_order

_LEAST_TAIL = 0.01
"""The share of a task vector's energy that must lie outside its strongest quarter of directions. In whisper-tiny a full
fine-tune has 0.01 to 0.3 there, and an adapter under 0.007, even when it is merged and rounded to bfloat16."""


class RegMean(MergeStrategy):
    """After Jin et al., arXiv 2212.09849, on task vectors τᵢ and with a ridge ε.

    With Gᵢ the Gram matrix of model i's inputs to the layer, aᵢ its emphasis and Hᵢ = aᵢ(Gᵢ + εI/N):

        Δ = (Σ wᵢτᵢHᵢ)(Σ Hᵢ)⁻¹

    Directions that no audio reaches get the soup. A base that has audio adds its aG to the second sum alone.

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

        def summed(chunk: Chunk) -> Tensor:
            return engine.weighted_sum(map(chunk.tau, range(count)), scales)

        if all(gram is None for gram in parents.grams) and not (prior and _is_linear(parents)):
            return parents.map(lambda chunk: chunk.base + summed(chunk) * (scale / total))
        layer = parents.in_one()
        identity = partial(torch.eye, parents.shape[1], device=engine.device)

        def with_estimate(index: int) -> Tensor:
            tau, measured = layer.tau(index), parents.grams[index]
            estimate = engine.product(tau.T, tau)
            estimate = (estimate * (len(estimate) / float(estimate.trace()))).to(tau.dtype)
            return estimate + identity() / count if measured is None else measured + estimate * prior

        def gram(index: int) -> Tensor | None:
            """None for the identity."""
            if not prior or index == count:
                return parents.grams[index]
            if not parents.remember("has full rank", lambda: _has_full_rank(layer.tau(index), engine), index):
                return parents.grams[index]
            return parents.remember(("gram", prior, count), partial(with_estimate, index), index)

        ridge = settings.shared["ridge"] / count
        system, responses = None, []
        for index, emphasis in enumerate(emphases):
            own = gram(index)
            term = (identity() if own is None else own) * emphasis
            system = term if system is None else system + term
            if index < count:
                responses.append(_response(parents, layer, index, own, ("response", prior, count)))
        assert system is not None
        system = system.double()
        system.diagonal().add_(ridge * total)
        target = engine.weighted_sum(responses, scales).double() + summed(layer).double() * ridge
        return layer.base + (engine.solve(target, system) * scale).to(layer.base.dtype)


def _response(parents: Parents, layer: Chunk, index: int, gram: Tensor | None, key: tuple[object, ...]) -> Tensor:
    """τG."""
    if gram is None:
        return layer.tau(index)
    return parents.remember(key, lambda: parents.engine.product(layer.tau(index), gram).to(layer.base.dtype), index)


def _has_full_rank(tau: Tensor, engine: TensorEngine) -> bool:
    wide = tau if len(tau) <= tau.shape[1] else tau.T
    with fixed_order():
        energies = torch.linalg.eigvalsh(engine.product(wide, wide.T))
        return bool(energies[: len(energies) * 3 // 4].sum() > _LEAST_TAIL * energies.sum())


def _is_linear(parents: Parents) -> bool:
    """As far as a tensor's name and shape tell, where no statistics do."""
    common = family_of()
    is_table = matches((*common.roles["embedding"], *common.inputs), parents.name)
    is_table |= parents.name.rpartition(".")[0].endswith(common.token_layers)
    return len(parents.shape) == 2 and parents.name.endswith("weight") and not is_table
