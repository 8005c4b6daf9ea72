"""The encoder's latest outputs, which candidates that differ only after the encoder share."""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any, Protocol, TypeVar

from cachetools import LRUCache
from torch import Tensor

from evomerge.tensors.keeping import set_apart

_KEPT_BYTES = {"cpu": 96 * 2**20, "cuda": 2**30}


class _Hashed(Protocol):
    """A clip with a hash of its content."""

    @property
    def digest(self) -> str: ...


_Clip = TypeVar("_Clip", bound=_Hashed)
_Output = TypeVar("_Output")


class Encodings:
    """A cache of an encoder's outputs, by its weights and the clip."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._kept: LRUCache[tuple[str, str], Any] = LRUCache(_KEPT_BYTES[device], getsizeof=attrgetter("nbytes"))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts empty."""
        return type(self), (self._device,)

    def clear(self) -> None:
        self._kept.clear()

    def fetch(
        self, encoder: str, clips: Sequence[_Clip], encode: Callable[[list[_Clip]], Iterable[_Output]]
    ) -> list[_Output]:
        """An output for each clip, which the caller must not change. `encode` gets the clips that are not kept, if any.

        `encoder` is a key for the encoder's weights and precision. An output is a tensor, or else an object that
        states its `nbytes` and has `set_apart` its own tensors.
        """
        keys = [(encoder, clip.digest) for clip in clips]
        found: dict[tuple[str, str], Any] = {key: self._kept[key] for key in keys if key in self._kept}
        missing = {key: clip for key, clip in zip(keys, clips, strict=True) if key not in found}
        for key, output in zip(missing, encode(list(missing.values())) if missing else (), strict=True):
            found[key] = set_apart(output) if isinstance(output, Tensor) else output
            if found[key].nbytes <= self._kept.maxsize:
                self._kept[key] = found[key]
        return [found[key] for key in keys]
