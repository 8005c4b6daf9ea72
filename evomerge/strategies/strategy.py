"""What a merge method is given, and what it must provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, TypeVar

from torch import Tensor

from evomerge.strategies.parameters import Parameter, Value
from evomerge.tensors.engine import TensorEngine
from evomerge.tensors.memo import Memo

_Result = TypeVar("_Result", float, Tensor)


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


@dataclass(frozen=True)
class Parents:
    """One tensor as each input holds it, in float32 or wider. A method must not change them."""

    name: str
    models: Sequence[Tensor]
    base: Tensor | None
    grams: Sequence[Tensor | None]
    """For each model, the Gram matrix of its inputs to this weight, if it was calibrated and the layer is linear."""

    identities: Sequence[str]
    """For each model, a key for its tensor, its Gram matrix and the base."""

    memo: Memo

    def remember(self, key: str, compute: Callable[[], _Result], model: int | None = None) -> _Result:
        """What depends on the parents alone, or on one of them and the base, and is kept between candidates."""
        return self.memo.get((key, *(self.identities if model is None else [self.identities[model]])), compute)


class MergeStrategy(ABC):
    name: ClassVar[str]
    summary: ClassVar[str]
    parameters: ClassVar[tuple[Parameter, ...]]
    aliases: ClassVar[tuple[str, ...]] = ()

    base_role: ClassVar[Literal["none", "origin", "optional", "first"]]
    """What `base_model` is to the method: nothing unless listed, the origin of task vectors, that origin if there is
    one, or the first model."""

    model_count: ClassVar[int | None] = None
    """The number of models that it merges, if that is fixed."""

    fewest_models: ClassVar[int] = 0

    calibrated: ClassVar[bool] = False
    """Whether it uses the models' calibration statistics."""

    random: ClassVar[bool] = False
    """Whether the seed has a say. If not, merges under different seeds are known to be the same model."""

    def check(self, settings: Settings) -> None:  # noqa: B027 (most methods have no such rule)
        """Raise InputError for values that are each legal, but not together."""

    @abstractmethod
    def merge(self, parents: Parents, settings: Settings, engine: TensorEngine) -> Tensor: ...
