"""One tensor of a base and its fine-tunes, put through the compiled loops.

Importing Numba takes half a second, so this module is imported only for a model that is worth it.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from evomerge.tensors import kernels
from evomerge.tensors.engine import TensorEngine
from evomerge.tensors.selection import EVERYTHING, NOTHING, Cut, cut_largest, last_kept

_MOST_FOUND = 2**22

Histogram = tuple[np.ndarray, np.ndarray]
"""The buckets in use, from the top, and the number of entries down to each."""


def _reader(tensor: Tensor) -> Callable[[slice], np.ndarray]:
    """Gives rows as the kernels take them: flat, and in float32."""
    if tensor.dtype == torch.float32 and tensor.is_contiguous():
        array = tensor.numpy()
        return lambda rows: array[rows].ravel()
    return lambda rows: tensor[rows].float().numpy().ravel()


class Fused:
    """One tensor of a base and its fine-tunes, with the operations that have compiled loops."""

    def __init__(self, base: Tensor, models: Sequence[Tensor], engine: TensorEngine) -> None:
        self._base, self._models = _reader(base), [_reader(model) for model in models]
        self._shape, self._width, self._engine = base.shape, base.shape[1:].numel(), engine

    def cuts(
        self, counts: Mapping[int, int], remember: Callable[[int, Callable[[], Histogram]], Histogram]
    ) -> list[Cut]:
        """`cut_largest` of the task vectors of some models, each with its count.

        A histogram, which serves every count, says in which narrow bucket a cut lies. One pass finds the few there.
        """
        cuts = {model: EVERYTHING if count > 0 else NOTHING for model, count in counts.items()}
        sought = []
        for model, count in counts.items():
            if 0 < count < self._shape.numel():
                buckets, reached = remember(model, partial(self._histogram, model))
                index = reached.searchsorted(count)
                above = int(reached[index - 1]) if index else 0
                if (most := int(reached[index]) - above) <= _MOST_FOUND:
                    sought.append((model, int(buckets[index]), most, count - above))
                else:  # As where a tensor is frozen. Their places would take more memory than the task vector.
                    cuts[model] = cut_largest(self._task_vector(model), count)

        def find(rows: slice) -> list[tuple[np.ndarray, np.ndarray]]:
            base, first = self._base(rows), rows.start * self._width
            return [
                kernels.find_bucket(self._models[model](rows), base, bucket, min(most, len(base)), first)
                for model, bucket, most, _ in sought
            ]

        found = self._engine.in_chunks(find, self._shape) if sought else []
        for (model, *_, count), parts in zip(sought, zip(*found, strict=True), strict=True):
            places, values = parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True))
            last = last_kept(values, count)
            cuts[model] = Cut(float(values[last]), int(places[last]))
        return list(cuts.values())

    def ties(self, cuts: Sequence[Cut], weights: Sequence[float], normalize: bool, scale: float) -> Tensor:
        thresholds, lasts = np.array([cut.threshold for cut in cuts], np.float32), np.array([cut.last for cut in cuts])
        settings = np.array(weights, np.float32), normalize, float(scale)
        out = _reader(merged := self._engine.empty(self._shape, torch.float32))

        def fill(rows: slice) -> None:
            models = tuple(model(rows) for model in self._models)
            kernels.ties(self._base(rows), models, thresholds, lasts - rows.start * self._width, *settings, out(rows))

        self._engine.in_chunks(fill, self._shape)
        return merged

    def _task_vector(self, model: int) -> Tensor:
        out = _reader(tau := self._engine.empty(self._shape, torch.float32))
        self._engine.in_chunks(
            lambda rows: np.subtract(self._models[model](rows), self._base(rows), out(rows)), tau.shape
        )
        return tau

    def _histogram(self, model: int) -> Histogram:
        counts: dict[int, np.ndarray] = {}

        def add(rows: slice) -> None:
            if (thread := threading.get_ident()) not in counts:
                counts[thread] = np.zeros(kernels.BUCKETS, np.int64)
            kernels.count_buckets(self._models[model](rows), self._base(rows), counts[thread])

        self._engine.in_chunks(add, self._shape)
        first, *others = counts.values()
        summed = sum(others, first)
        used = np.flatnonzero(summed != 0)[::-1]
        return used.astype(np.uint16), summed[used].cumsum()
