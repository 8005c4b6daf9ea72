"""What a merge method is given, and what it must provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

from torch import Tensor

from evomerge.strategies.parameters import Parameter, Value
from evomerge.tensors.engine import TensorEngine


@dataclass(frozen=True)
class Settings:
    """The parameters for one tensor, with filters, gradients and defaults resolved."""

    shared: Mapping[str, Value]
    models: Sequence[Mapping[str, Value]]
    seed: int = 0

    def each(self, name: str) -> list[Value]:
        return [model[name] for model in self.models]


@dataclass(frozen=True)
class Parents:
    """One tensor as each input holds it, in float32 or wider. A method must not change them."""

    name: str
    models: Sequence[Tensor]
    base: Tensor | None
    statistics: dict[str, float]

    def remember(self, key: str, compute: Callable[[], float]) -> float:
        """A number that depends on the parents alone, and is therefore kept between candidates."""
        if key not in self.statistics:
            self.statistics[key] = compute()
        return self.statistics[key]


class MergeStrategy(ABC):
    name: ClassVar[str]
    summary: ClassVar[str]
    parameters: ClassVar[tuple[Parameter, ...]]
    aliases: ClassVar[tuple[str, ...]] = ()

    base_role: ClassVar[Literal["none", "origin", "first"]]
    """What `base_model` is to the method: nothing unless listed, the origin of task vectors, or the first model."""

    model_count: ClassVar[int | None] = None
    """The number of models that it merges, if that is fixed."""

    def check(self, settings: Settings) -> None:  # noqa: B027 (most methods have no such rule)
        """Raise InputError for values that are each legal, but not together."""

    @abstractmethod
    def merge(self, parents: Parents, settings: Settings, engine: TensorEngine) -> Tensor: ...
