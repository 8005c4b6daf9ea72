"""Results that depend on the parents alone, kept between candidates."""

import time
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from torch import Tensor

from evomerge.tensors.keeping import set_apart

_Result = TypeVar("_Result")

_SMALL = 2**17
_LARGE_SHARE = 0.9
"""Of the budget. The rest is for small results, such as histograms, which save the most for their size."""

_LEAST_SECONDS_PER_BYTE = 1e-8
"""What a large result must save to be worth the host's memory. A sort or a decomposition does; a product does not."""

_UPKEEP = 400
"""Bytes, for a key and its place in the table."""


class Memo:
    """Keeps what comes first, until `budget` bytes are spent.

    Candidates ask for the same things in the same order, so evicting the oldest would miss every time.
    """

    def __init__(self, budget: int, device: str = "cpu") -> None:
        self._budget = budget
        self._device = device
        self._spent = 0
        self._kept: dict[Hashable, Any] = {}

    def get(self, key: Hashable, compute: Callable[[], _Result]) -> _Result:
        if key in self._kept:
            return self._kept[key]
        started = time.perf_counter()
        result = compute()
        size = _UPKEEP + _size(result)
        # A GPU's work is not done when its call returns, so it cannot be timed.
        is_worth_it = size < _SMALL or self._device != "cpu"
        is_worth_it |= time.perf_counter() - started > _LEAST_SECONDS_PER_BYTE * size
        if is_worth_it and self._spent + size <= self._budget * (1 if size < _SMALL else _LARGE_SHARE):
            self._kept[key] = _apart(result)
            self._spent += size
        return result

    def on_device(self, key: Hashable, read: Callable[[], Tensor]) -> Tensor:
        """A file's tensor, which is sent to a GPU only once if there is room. The host has its file cache."""
        return read() if self._device == "cpu" else self.get(("on the device", key), lambda: read().to(self._device))


def _size(result: object) -> int:
    if isinstance(result, tuple | list | dict):
        return sum(map(_size, result.values() if isinstance(result, dict) else result))
    return getattr(result, "nbytes", 0)


def _apart(result: Any) -> Any:
    if type(result) is tuple:
        return tuple(map(_apart, result))
    return set_apart(result) if isinstance(result, Tensor) else result
