"""The file that holds a model's calibration statistics.

It is a safetensors file of Gram matrices, beside a `format` number. Each is named for the weights whose input it
describes, joined by `+`, since the query, key and value projections of a layer have one input.
"""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import torch

from evomerge.calibration.fitted import FittedFile, Origin, write_fitted
from evomerge.calibration.protocols import Grams
from evomerge.errors import InputError

_FORMAT = 1
_ROUNDING = 1e-3
"""How far, relative to their size, statistics of one model and one audio may differ between machines."""


class Statistics(FittedFile):
    def __contains__(self, weight: str) -> bool:
        return weight in self._keys

    def read(self, weight: str) -> torch.Tensor:
        return self._file.tensors[self._keys[weight]]

    def check(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """That they are of a model with these tensors."""
        for weight in self._keys:
            if self.read(weight).shape != shapes.get(weight, ())[1:] * 2:
                raise InputError(f"{self.path}: these statistics are of another model, as {weight} shows. Name audio.")

    def resembles(self, other: "Statistics") -> bool:
        if self._keys != other._keys:
            return False
        pairs = ((self.read(weight), other.read(weight)) for weight in self._keys)
        return all((ours - theirs).norm() <= _ROUNDING * theirs.norm() for ours, theirs in pairs)

    @cached_property
    def _keys(self) -> dict[str, str]:
        tensors = self._file.tensors if self.path.suffix.lower() == ".safetensors" else {}
        if "format" not in tensors or tensors["format"].tolist() != _FORMAT:
            raise InputError(
                f"{self.path}: not calibration statistics, or from a newer evomerge. "
                "Name a file from a run's statistics folder, or a manifest as `audio`."
            )
        return {weight: key for key in tensors if key != "format" for weight in key.split("+")}


@torch.inference_mode()
def write_statistics(grams: Grams, path: Path, origin: Origin | None = None) -> None:
    """Each is scaled in place, to a trace equal to its size, so a model with more audio does not count for more."""
    tensors = {"+".join(names): gram.mul_(len(gram) / (float(gram.trace()) or 1)) for names, gram in grams.items()}
    write_fitted({**tensors, "format": torch.tensor(_FORMAT)}, origin, path)
