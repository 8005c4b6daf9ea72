"""What a merge method is given, and what it must provide."""

import inspect
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, get_args

from torch import Tensor

from evomerge.config.plugins import STRATEGIES, Plugin
from evomerge.strategies.parameters import Parameter, Value
from evomerge.strategies.parents import Parents

BaseRole = Literal["none", "origin", "optional", "first"]


@dataclass(frozen=True)
class Settings:
    """The parameters for one tensor, with filters, gradients and defaults resolved."""

    shared: Mapping[str, Value]
    models: Sequence[Mapping[str, Value]]
    seed: int = 0
    anchored: bool = False
    """The last of the models is the base itself, which has calibration audio on which it is to stay as it is."""

    def each(self, name: str) -> list[Value]:
        return [model[name] for model in self.models]


class MergeStrategy(Plugin):
    """A merge method: how the parents' versions of one tensor become one."""

    plugin_group = STRATEGIES

    summary: ClassVar[str]
    parameters: tuple[Parameter, ...]

    base_role: ClassVar[BaseRole]
    """What `base_model` is to the method: nothing unless listed, the origin of task vectors, that origin if there is
    one, or the first model."""

    model_count: ClassVar[int | None] = None
    """The number of models that it merges, if that is fixed."""

    fewest_models: ClassVar[int] = 0

    calibrated: ClassVar[bool] = False
    """Whether it uses the models' calibration statistics."""

    whole_model: ClassVar[bool] = False
    """Whether it uses `parents.whole`, so that each tensor depends on all the others."""

    random: ClassVar[bool] = False
    """Whether the seed has a say. If not, merges under different seeds are known to be the same model."""

    version = ""
    """Tells a plug-in from an earlier one of its name, whose scores must not be taken for its own."""

    @classmethod
    def unmet_needs(cls) -> Iterator[str]:
        yield from super().unmet_needs()
        if not isinstance(getattr(cls, "summary", None), str):
            yield "a `summary`"
        if getattr(cls, "base_role", None) not in get_args(BaseRole):
            yield f"a `base_role`, one of {', '.join(get_args(BaseRole))}"
        parameters = getattr(cls, "parameters", None)
        if not (isinstance(parameters, tuple | list) and all(isinstance(one, Parameter) for one in parameters)):
            yield "`parameters`, a tuple of Parameter"
        if len(inspect.signature(cls.merge).parameters) != 3:
            yield "a method `merge(self, parents, settings)`"

    def check(self, settings: Settings) -> None:
        """Raise InputError for values that are each legal, but not together."""

    @abstractmethod
    def merge(self, parents: Parents, settings: Settings) -> Tensor:
        """One tensor, of the parents' shape. It is not called for a tensor that all the inputs agree on."""
