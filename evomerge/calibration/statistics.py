"""A model's calibration statistics: computing them, and the file that holds them.

The file is a safetensors file of Gram matrices, beside a `format` number. Each is named for the weights whose input it
describes, joined by `+`, since the query, key and value projections of a layer have one input.
"""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import torch

from evomerge.calibration.audio import CalibrationSet, PreparedAudio
from evomerge.calibration.fitted import FittedFile, Origin, write_fitted
from evomerge.calibration.protocols import Grams, SupportsStatistics
from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.errors import InputError
from evomerge.evaluation.evaluator import Evaluator
from evomerge.files import hash_values
from evomerge.tensors.threads import fixed_order

_FORMAT = 1
_ROUNDING = 1e-3
"""How far, relative to their size, statistics of one model and one audio may differ between machines."""


class Statistics(FittedFile):
    """The Gram matrix of each linear layer's inputs, by the name of its weight."""

    def __contains__(self, weight: str) -> bool:
        return weight in self._keys

    def read(self, weight: str) -> torch.Tensor:
        return self._file.tensors[self._keys[weight]]

    def check_shapes(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        for weight in self._keys:
            if self.read(weight).shape != shapes.get(weight, ())[1:] * 2:
                raise InputError(f"{self.path}: these statistics are of another model, as {weight} shows. Name audio.")

    def check(self, name: str, model: Checkpoint, sha256: str | None, audio: CalibrationSet | None) -> None:
        """That they are the pinned ones, and, as far as they record it, those of this model on this audio."""
        self.check_shapes({weight: info.shape for weight, info in model.tensors.items()})
        if not self.fits_pin(sha256):
            raise InputError(
                f"the calibration statistics of {name} are not those that its `sha256` pins. The model, the audio, the "
                "hardware or a library has changed. Name the original file as `statistics`, or remove `sha256`."
            )
        if self.origin and self.origin.model != model.fingerprint:
            raise self.other_origin(f"another model than {name} as it is now")
        if self.origin and audio and list(self.origin.clips) != audio.records:
            raise self.other_origin(f"other audio than the calibration of {name} names")

    def other_origin(self, origin: str) -> InputError:
        return InputError(
            f"{self.path} was computed from {origin}. "
            "To compute the statistics anew, keep `audio`, and remove `statistics` and `sha256`."
        )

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


def statistics_key(model: Checkpoint, audio: CalibrationSet, device: str) -> str:
    return hash_values("statistics", model.fingerprint, audio.digest, device)


def calibrate(model: Checkpoint, audio: PreparedAudio, evaluator: Evaluator, path: Path) -> Path:
    """Write the statistics of a model on this audio."""
    assert isinstance(evaluator, SupportsStatistics)
    evaluator.load(model)
    with fixed_order():
        grams = evaluator.layer_inputs(audio.clips)
        unknown = [name for names in grams for name in names if name not in model.tensors]
        if unknown or not grams:
            found = f"{unknown[0]}, which {model.label} lacks" if unknown else "no layer"
            raise InputError(f"the evaluator's `layer_inputs` recorded {found}. Record and run the whole model.")
        if not all(gram.isfinite().all() for gram in grams.values()):
            raise InputError(f"{model.label} computes NaN or infinity. Use a checkpoint that is not broken.")
        write_statistics(grams, path, Origin(model=model.fingerprint, clips=audio.records))
    return path


@torch.inference_mode()
def write_statistics(grams: Grams, path: Path, origin: Origin | None = None) -> None:
    """Each is scaled in place, to a trace equal to its size, so a model with more audio does not count for more."""
    tensors = {"+".join(names): gram.mul_(len(gram) / (float(gram.trace()) or 1)) for names, gram in grams.items()}
    write_fitted({**tensors, "format": torch.tensor(_FORMAT)}, origin, path)
