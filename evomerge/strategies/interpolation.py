"""Methods that scale and add whole weights, and need no base."""

from torch import Tensor

from evomerge.errors import InputError
from evomerge.strategies.parameters import Parameter, SearchRange
from evomerge.strategies.parents import Parents
from evomerge.strategies.strategy import MergeStrategy, Settings

NEGLIGIBLE = 1e-8
SHARE = Parameter("weight", "the model's share", per_model=True, search=SearchRange(0, 1, 2))


def check_sum(settings: Settings, switch: str) -> None:
    if settings.shared[switch] and abs(sum(settings.each("weight"))) < NEGLIGIBLE:
        raise InputError(f"the weights sum to zero. Change them, or set `{switch}: false`.")


def shares(settings: Settings, switch: str) -> list[float]:
    """The weights, divided by their sum if the switch is on."""
    total = sum(settings.each("weight")) if settings.shared[switch] else 1
    return [weight / total for weight in settings.each("weight")]


class Linear(MergeStrategy):
    """Wortsman et al., arXiv 2203.05482."""

    name = "linear"
    aliases = ("lerp",)
    summary = "Weighted mean of the models (a model soup)."
    base_role = "none"
    parameters = (SHARE, Parameter("normalize", "divide by the sum of the weights", default=True))

    def check(self, settings: Settings) -> None:
        check_sum(settings, "normalize")

    def merge(self, parents: Parents, settings: Settings) -> Tensor:
        return parents.combined(shares(settings, "normalize"))


class Passthrough(MergeStrategy):
    name = "passthrough"
    summary = "Copy one model, as when splicing layers."
    base_role = "none"
    model_count = 1
    parameters = (Parameter("scale", "multiplies the tensor", 1.0, True, search=SearchRange(0.9, 1, 1.1)),)

    def merge(self, parents: Parents, settings: Settings) -> Tensor:
        return parents.combined(settings.each("scale"))
