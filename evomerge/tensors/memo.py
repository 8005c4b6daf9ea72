"""Results that depend on the parents alone, kept between candidates."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from torch import Tensor

from evomerge.tensors.keeping import set_apart

_Result = TypeVar("_Result", float, Tensor)


class Memo:
    """Keeps what comes first, until `budget` bytes are spent.

    Candidates ask for the same things in the same order, so evicting the oldest would miss every time.
    """

    def __init__(self, budget: int) -> None:
        self._room = budget
        self._kept: dict[Hashable, Any] = {}

    def get(self, key: Hashable, compute: Callable[[], _Result]) -> _Result:
        if key in self._kept:
            return self._kept[key]
        result = compute()
        size = result.nbytes if isinstance(result, Tensor) else 0
        if size <= self._room:
            self._kept[key] = set_apart(result) if isinstance(result, Tensor) else result
            self._room -= size
        return result
