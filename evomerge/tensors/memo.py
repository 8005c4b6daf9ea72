"""Results that depend on the parents alone, kept between candidates."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from torch import Tensor

from evomerge.tensors.keeping import set_apart

_Result = TypeVar("_Result")

_SMALL = 2**17
_LARGE_SHARE = 0.9
"""Of the budget. The rest is for small results, such as histograms, which save the most for their size."""

_UPKEEP = 400
"""Bytes, for a key and its place in the table."""


class Memo:
    """Keeps what comes first, until `budget` bytes are spent.

    Candidates ask for the same things in the same order, so evicting the oldest would miss every time.
    """

    def __init__(self, budget: int) -> None:
        self._budget, self._spent = budget, 0
        self._kept: dict[Hashable, Any] = {}

    def get(self, key: Hashable, compute: Callable[[], _Result]) -> _Result:
        """The result is a number, a tensor, an array, or a plain tuple of these."""
        if key in self._kept:
            return self._kept[key]
        result = compute()
        parts = result if isinstance(result, tuple) else (result,)
        size = _UPKEEP + sum(getattr(part, "nbytes", 0) for part in parts)
        if self._spent + size <= self._budget * (1 if size < _SMALL else _LARGE_SHARE):
            kept = tuple(set_apart(part) if isinstance(part, Tensor) else part for part in parts)
            self._kept[key] = kept if isinstance(result, tuple) else kept[0]
            self._spent += size
        return result
