"""Which layer of one stack stands for each layer of another, of a different depth."""

from collections.abc import Sequence

import numpy as np
import torch

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.layout import layout_of
from evomerge.errors import InputError

_UNRELATED = 0.1
"""Layers with a common ancestor have a cosine near 1, and those trained apart one near 0."""

_CHUNK = 2**16


def proportional(depth: int, theirs: int) -> list[int]:
    """⌊j(L'-1)/(L-1) + ½⌋ for layer j of L, in whole numbers."""
    return [(2 * layer * (theirs - 1) + depth - 1) // (2 * depth - 2) if layer else 0 for layer in range(depth)]


class LayerMatcher:
    """Matches layers by their cosines, which it caches, since they take a pass over the weights."""

    def __init__(self) -> None:
        self._cosines: dict[object, np.ndarray] = {}

    def most_similar(self, target: Checkpoint, ours: range, model: Checkpoint, theirs: range, stack: str) -> list[int]:
        """For each of the layers `ours`, an index into `theirs`."""
        key = (target.fingerprint, ours, model.fingerprint, theirs, stack)
        if key not in self._cosines:
            self._cosines[key] = _cosines(target, ours, model, theirs, stack)
        if (best := self._cosines[key].max()) < _UNRELATED:
            raise InputError(
                f"no alignment exists between {stack} of {target.label} and of {model.label}: no two layers resemble "
                f"each other (the largest cosine is {best:.2f}), so the models have no common ancestor. "
                "Merge fine-tunes of one model."
            )
        return best_path(self._cosines[key])


def best_path(scores: np.ndarray) -> list[int]:
    """A column for each row, never decreasing, with the largest sum. Among equals, the lowest."""
    totals = scores.copy()
    for row in range(1, len(totals)):
        totals[row] += np.maximum.accumulate(totals[row - 1])
    path = [scores.shape[1] - 1]
    for sums in totals[::-1]:
        path.append(int(sums[: path[-1] + 1].argmax()))
    return path[:0:-1]


def _cosines(target: Checkpoint, ours: range, model: Checkpoint, theirs: range, stack: str) -> np.ndarray:
    """Of the layers' matrices. Norms are left out, since they are near 1 in any two layers."""
    gram = torch.zeros((len(ours) + len(theirs),) * 2, dtype=torch.float64)
    layers: Sequence[tuple[Checkpoint, int]] = [*((target, j) for j in ours), *((model, j) for j in theirs)]
    for name, place in layout_of(target.tensors, target.family).places.items():
        info = target.info(name)
        if (place.stack, place.layer) != (stack, ours[0]) or len(info.shape) < 2 or not info.dtype.is_floating_point:
            continue
        held = [(owner, place.in_layer(layer)) for owner, layer in layers]
        if all(own in owner.tensors and owner.info(own).shape == info.shape for owner, own in held):
            for chunks in zip(*(owner.read(own).flatten().split(_CHUNK) for owner, own in held), strict=True):
                rows = torch.stack([chunk.double() for chunk in chunks])
                gram += rows @ rows.T
    norms = gram.diagonal().sqrt()
    return (gram / norms.outer(norms)).nan_to_num(0.0)[: len(ours), len(ours) :].numpy()
