"""The encoder's latest outputs, which candidates that differ only after the encoder share."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar

from cachetools import LRUCache
from torch import Tensor

from evomerge.tensors.keeping import set_apart

_KEPT_BYTES = {"cpu": 256 * 2**20, "cuda": 2 * 2**30}


class _Hashed(Protocol):
    @property
    def digest(self) -> str: ...


_Clip = TypeVar("_Clip", bound=_Hashed)
_Output = TypeVar("_Output")


class Encodings:
    def __init__(self, device: str) -> None:
        self._device = device
        self._kept: LRUCache[tuple[str, str], Any] = LRUCache(_KEPT_BYTES[device], getsizeof=_size)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts empty."""
        return type(self), (self._device,)

    def fetch(
        self, way: str, clips: Sequence[_Clip], encode: Callable[[list[_Clip]], Iterable[_Output]]
    ) -> list[_Output]:
        """An output for each clip, which the caller must not change. `encode` gets the clips that are not kept, if any.

        `way` is a key for the encoder's weights and precision. An output is a tensor, or nested tuples or lists of
        them, or else an object that states its `nbytes` and has `set_apart` its own tensors.
        """
        keys = [(way, clip.digest) for clip in clips]
        found = {key: self._kept[key] for key in keys if key in self._kept}
        missing = {key: clip for key, clip in zip(keys, clips, strict=True) if key not in found}
        for key, output in zip(missing, encode(list(missing.values())) if missing else (), strict=True):
            found[key] = _set_apart(output)
            if _size(output) <= self._kept.maxsize:
                self._kept[key] = found[key]
        return [found[key] for key in keys]


def _size(output: Any) -> int:
    return sum(map(_size, output)) if type(output) in (tuple, list) else getattr(output, "nbytes", 0)


def _set_apart(output: Any) -> Any:
    if type(output) in (tuple, list):
        return type(output)(map(_set_apart, output))
    return set_apart(output) if isinstance(output, Tensor) else output
