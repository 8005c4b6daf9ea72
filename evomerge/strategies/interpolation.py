"""Methods that blend whole weights and need no base."""

import math

from torch import Tensor

from evomerge.errors import InputError
from evomerge.strategies.parameters import Parameter, SearchRange
from evomerge.strategies.strategy import MergeStrategy, Parents, Settings
from evomerge.tensors.engine import TensorEngine

_NEGLIGIBLE = 1e-8
_COLLINEAR = 0.9995


class Linear(MergeStrategy):
    """Wortsman et al., arXiv 2203.05482."""

    name = "linear"
    aliases = ("lerp",)
    summary = "Weighted mean of the models (a model soup)."
    base_role = "none"
    parameters = (
        Parameter("weight", "the model's share", per_model=True, search=SearchRange(0, 1, 2)),
        Parameter("normalize", "divide by the sum of the weights", default=True),
    )

    def check(self, settings: Settings) -> None:
        if settings.shared["normalize"] and abs(sum(settings.each("weight"))) < _NEGLIGIBLE:
            raise InputError("the weights sum to zero. Change them, or set `normalize: false`.")

    def merge(self, parents: Parents, settings: Settings, engine: TensorEngine) -> Tensor:
        weights = settings.each("weight")
        total = sum(weights) if settings.shared["normalize"] else 1
        return engine.weighted_sum(parents.models, [weight / total for weight in weights])


class Slerp(MergeStrategy):
    """Shoemake, 1985, with each tensor taken as one vector."""

    name = "slerp"
    summary = "Interpolation between two models along the arc between them."
    base_role = "first"
    model_count = 2
    parameters = (
        Parameter("t", "0 gives the first model, 1 the second", limits=(0, 1), search=SearchRange(0, 0.5, 1)),
    )

    def merge(self, parents: Parents, settings: Settings, engine: TensorEngine) -> Tensor:
        a, b = parents.models
        t = settings.shared["t"]

        def cosine() -> float:
            norms = math.sqrt(engine.dot(a, a)), math.sqrt(engine.dot(b, b))
            return engine.dot(a, b) / math.prod(norms) if min(norms) > _NEGLIGIBLE else 1.0

        c = parents.remember("cosine", cosine)
        if abs(c) > _COLLINEAR:
            return engine.weighted_sum([a, b], [1 - t, t])
        omega = math.acos(c)
        return engine.weighted_sum([a, b], [math.sin(share * omega) / math.sin(omega) for share in (1 - t, t)])
