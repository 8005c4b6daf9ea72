"""One input's tensor in a merge. It is read, multiplied out and sent to the device only as far as a method needs."""

from functools import cached_property, lru_cache

import numpy as np
import torch
from torch import Tensor

from evomerge.checkpoints.checkpoint import Checkpoint, LowRank
from evomerge.errors import InputError
from evomerge.tensors.engine import TensorEngine
from evomerge.tensors.low_rank import Factors
from evomerge.tensors.memo import Memo

_RUNS, _RUN = 64, 16
"""A sample is so many runs of so many neighbours, since fetching from memory is most of its cost."""


class Operand:
    """A checkpoint's tensor of one name."""

    def __init__(
        self,
        source: Checkpoint,
        name: str,
        rounding: torch.dtype | None,
        engine: TensorEngine,
        memo: Memo,
        axes: int | None = None,
    ) -> None:
        """A method sees only its first `axes`. The others must have a size of one."""
        self.identity = f"{source.identity(name)}:{rounding}"
        self.shape = torch.Size(source.info(name).shape[:axes] or (1,))
        self.is_kept = False
        """Whether it stays on a GPU between merges, as a base does."""

        self._source = source
        self._name = name
        self._rounding = rounding
        self._engine = engine
        self._memo = memo

    @cached_property
    def stored(self) -> Tensor:
        """On the host, and mostly mapped from its file."""
        tensor = self._source.read(self._name)
        self._check_finite(tensor)
        # The arithmetic is float32 anyway, and a chunk at a time needs no wider copy of each parent.
        keeps = self._rounding is None or (self._rounding == torch.float32 and tensor.dtype != torch.float64)
        return tensor if keeps else tensor.to(self._rounding)

    @cached_property
    def tensor(self) -> Tensor:
        """On the engine's device, with at least one axis."""
        if self.is_kept:
            return self._memo.on_device(self.identity, lambda: self.stored).reshape(self.shape)
        return self.stored.reshape(self.shape).to(self._engine.device)

    def sample(self) -> Tensor:
        return torch.from_numpy(self._memo.get(("sample", self.identity), lambda: self._sample().numpy()))

    def _sample(self) -> Tensor:
        return sample_of(self.stored)

    def _check_finite(self, *tensors: Tensor) -> None:
        if not self._memo.get(("finite", self.identity), lambda: all(map(self._engine.is_finite, tensors))):
            raise InputError(
                f"{self._source.label}: {self._name} holds NaN or infinity. Use a checkpoint that is not broken."
            )


class Adapted(Operand):
    """A base's matrix with an adapter, of which only the factors go to the device."""

    def __init__(self, source: Checkpoint, origin: Operand, change: LowRank) -> None:
        super().__init__(source, origin._name, origin._rounding, origin._engine, origin._memo)
        self.origin = origin
        self._change = change

    @cached_property
    def factors(self) -> Factors:
        """On the engine's device."""
        change = self._change
        self._check_finite(change.up, change.down)
        up = self._memo.on_device((self.identity, "up"), lambda: change.up)
        down = self._memo.on_device((self.identity, "down"), lambda: change.down)
        return Factors(up.float() * change.scale, down.float())

    @property
    def changes_anything(self) -> bool:
        return bool(self._change.scale and self._change.up.any() and self._change.down.any())

    @cached_property
    def tensor(self) -> Tensor:
        if self._engine.device == "cpu":
            return self.stored
        return self._engine.widen(self.origin.tensor) + self.factors.up @ self.factors.down

    def _sample(self) -> Tensor:
        places, change = _places(self.shape.numel()), self._change
        products = change.up[places // self.shape[1]].float() * change.down.T[places % self.shape[1]].float()
        return self.origin.sample() + products.sum(dim=1) * change.scale


def sample_of(tensor: Tensor) -> Tensor:
    """Some entries, on the host. They are the same ones for every tensor of this size."""
    places = _places(tensor.numel()) if tensor.is_cpu else _places_on(tensor.numel(), tensor.device)
    return tensor.take(places).cpu().to(torch.promote_types(tensor.dtype, torch.float32))


@lru_cache(256)
def _places(count: int) -> Tensor:
    """Drawn at random, since a stride could fall on one column."""
    if count <= _RUNS * _RUN:
        return torch.arange(count)
    starts = np.sort(np.random.default_rng(0).choice(count // _RUN, _RUNS, replace=False)) * _RUN
    return torch.from_numpy((starts[:, None] + np.arange(_RUN)).ravel())


@lru_cache(256)
def _places_on(count: int, device: torch.device) -> Tensor:
    return _places(count).to(device)
