"""A model's calibration statistics: computing them, and the file that holds them.

The file is a safetensors file of Gram matrices, beside a `format` number. Each is named for the weights whose input it
describes, joined by `+`, since the query, key and value projections of a layer have one input.

A file of format 2 serves all the models of one merge, and has their directions in place of Gram matrices. The n-th
model's is `WEIGHT/n`, or for an adapter `WEIGHT/n/up` and `WEIGHT/n/down`. A model that has none adds nothing.
It also keeps the n-th model's Gram matrices, condensed, as `inputs/n/WEIGHTS`. Format 3 is format 1, condensed.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch

from evomerge.calibration.audio import CalibrationSet, PreparedAudio
from evomerge.calibration.condensed import Condensed, Gram, whole
from evomerge.calibration.fitted import FittedFile, Origin, stream_fitted, write_fitted
from evomerge.calibration.protocols import Grams, SupportsStatistics
from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.family import family_of, matches
from evomerge.errors import InputError
from evomerge.evaluation.evaluator import Evaluator
from evomerge.files import hash_values
from evomerge.tensors.low_rank import Change, Factors
from evomerge.tensors.threads import fixed_order

_GRAMS, _DIRECTIONS, _CONDENSED = 1, 2, 3
"""The formats."""

_INPUTS = "inputs/"

_MOST_GRAM_BYTES = 2 * 10**8
"""For one model. Beyond that, solving for each candidate takes longer than scoring it. whisper-tiny has half."""

_ROUNDING = 1e-3
"""How far, relative to their size, statistics of one model and one audio may differ between machines."""


class Statistics(FittedFile):
    """The Gram matrix of each linear layer's inputs, by the name of its weight. Or else the directions of a merge."""

    def __contains__(self, weight: str) -> bool:
        return weight in self._keys

    def read(self, weight: str) -> torch.Tensor:
        with fixed_order():
            return whole(self.gram(weight))

    def gram(self, weight: str, model: int = 0) -> Gram:
        """Among directions, that of the model at this place in their merge."""
        stored = self._file.tensors[self._gram_keys[weight][model]]
        return stored if self._format == _GRAMS else Condensed.from_stored(stored)

    def measured(self, weight: str) -> list[int]:
        """The places of the models that have a Gram matrix for it."""
        return list(self._gram_keys.get(weight, ()))

    @property
    def groups(self) -> list[tuple[str, ...]]:
        """The weights that share each Gram matrix."""
        keys = (key.rpartition("/")[2] for own in self._gram_keys.values() for key in own.values())
        return [tuple(key.split("+")) for key in dict.fromkeys(keys)]

    @property
    def weights(self) -> list[str]:
        return list(self._keys)

    @property
    def holds_directions(self) -> bool:
        return self._format == _DIRECTIONS

    @cached_property
    def _format(self) -> int:
        tensors = self._file.tensors if self.path.suffix.lower() == ".safetensors" else {}
        if "format" not in tensors or tensors["format"].tolist() not in (_GRAMS, _DIRECTIONS, _CONDENSED):
            raise InputError(
                f"{self.path}: not calibration statistics, or from a newer evomerge. "
                "Name a file from a run's statistics folder, or a manifest as `audio`."
            )
        return int(tensors["format"])

    def direction(self, weight: str, model: int) -> Change:
        tensors, key = self._file.tensors, f"{weight}/{model}"
        return Factors(tensors[f"{key}/up"], tensors[f"{key}/down"]) if f"{key}/up" in tensors else tensors.get(key)

    def check_shapes(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Directions record their models, so they need no such check."""
        for weight, key in () if self.holds_directions else self._keys.items():
            stored, inputs = self._file.info(key).shape, shapes.get(weight, ())[1:2]
            if not inputs or stored[1:] != inputs or (self._format == _GRAMS and stored[:1] != inputs):
                raise InputError(f"{self.path}: these statistics are of another model, as {weight} shows. Name audio.")

    def check(self, name: str, model: Checkpoint, sha256: str | None, audio: CalibrationSet | None) -> None:
        """That they are the pinned ones, and, as far as they record it, those of this model on this audio."""
        self.check_shapes({weight: info.shape for weight, info in model.tensors.items()})
        if not self.fits_pin(sha256):
            raise InputError(
                f"the calibration statistics of {name} are not those that its `sha256` pins. The model, the audio, the "
                "hardware or a library has changed. Name the original file as `statistics`, or remove `sha256`."
            )
        if not self.origin:
            return
        if not self.holds_directions and self.origin.model != model.fingerprint:
            raise self.other_origin(f"another model than {name} as it is now")
        clips = list(self.origin.clips)
        if audio and not (set(audio.records) <= set(clips) if self.holds_directions else audio.records == clips):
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
        is_solved = self.holds_directions
        keys = [key for key in self._file.tensors if key != "format" and not key.startswith(_INPUTS)]
        if is_solved:
            return {key.partition("/")[0]: key for key in keys}
        return {weight: key for key in keys for weight in key.split("+")}

    @cached_property
    def _gram_keys(self) -> dict[str, dict[int, str]]:
        """By weight, and then by the model's place."""
        if not self.holds_directions:
            return {weight: {0: key} for weight, key in self._keys.items()}
        found: dict[str, dict[int, str]] = {}
        for key in sorted(key for key in self._file.tensors if key.startswith(_INPUTS)):
            _, model, weights = key.split("/", 2)
            for weight in weights.split("+"):
                found.setdefault(weight, {})[int(model)] = key
        return found


class Directions(NamedTuple):
    """Those of one weight, by the places of the models."""

    weight: str
    changes: Sequence[Change]


class Measured(NamedTuple):
    """What the layers that share an input receive in the model at one place."""

    weights: Sequence[str]
    model: int
    gram: Condensed


def statistics_key(model: Checkpoint, audio: CalibrationSet, device: str, format: int) -> str:
    """`format` is that of the recipe."""
    convolves = format > 1 and any(is_pointwise(info.shape) for info in model.tensors.values())
    return hash_values("statistics", model.fingerprint, audio.digest, device, *["convolutions"] * convolves)


def calibrate(model: Checkpoint, audio: PreparedAudio, evaluator: Evaluator, path: Path, format: int = 2) -> Path:
    """Write the statistics of a model on this audio. Those of a recipe of `format` 1 leave out convolutions."""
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
        if format == 1:
            grams = {names: gram for names, gram in grams.items() if not is_pointwise(model.info(names[0]).shape)}
        write_statistics(grams, path, Origin(model=model.fingerprint, clips=audio.records))
    return path


def trace_scale(gram: torch.Tensor) -> float:
    """It gives a Gram matrix a trace equal to its size, so that a model with more audio does not count for more."""
    return len(gram) / (float(gram.trace()) or 1)


@torch.inference_mode()
def write_statistics(grams: Grams, path: Path, origin: Origin | None = None) -> None:
    """Each is scaled in place."""
    tensors = {"+".join(names): gram.mul_(trace_scale(gram)) for names, gram in grams.items()}
    write_fitted({**tensors, "format": torch.tensor(_GRAMS)}, origin, path)


def write_pooled(grams: Iterable[tuple[Sequence[str], Gram]], path: Path, origin: Origin) -> None:
    """As they are, without scaling. They are condensed in the file only if all of them are."""
    tensors, thin = {}, []
    with fixed_order():
        for weights, gram in grams:
            key = "+".join(weights)
            tensors[key] = gram.stored if isinstance(gram, Condensed) else gram
            thin += [key] * isinstance(gram, Condensed)
        is_thin = len(thin) == len(tensors)
        for key in () if is_thin else thin:
            tensors[key] = whole(Condensed.from_stored(tensors[key]))
    write_fitted({**tensors, "format": torch.tensor(_CONDENSED if is_thin else _GRAMS)}, origin, path)


def write_directions(parts: Iterable[Directions | Measured], most: int, path: Path, origin: Origin) -> None:
    """`most` is the number of matrices in all the models together."""

    def tensors() -> Iterator[tuple[str, torch.Tensor]]:
        yield "format", torch.tensor(_DIRECTIONS)
        for part in parts:
            if isinstance(part, Measured):
                yield f"{_INPUTS}{part.model}/{'+'.join(part.weights)}", part.gram.stored
                continue
            for model, direction in enumerate(part.changes):
                if isinstance(direction, Factors):
                    yield f"{part.weight}/{model}/up", direction.up.bfloat16()
                    yield f"{part.weight}/{model}/down", direction.down.bfloat16()
                elif direction is not None:
                    yield f"{part.weight}/{model}", direction.bfloat16()

    stream_fitted(tensors(), 3 * most + 1, origin, path)


def is_pointwise(shape: Sequence[int]) -> bool:
    """Whether it is that of a convolution with a kernel of one, which is a linear layer."""
    return len(shape) > 2 and set(shape[2:]) == {1} and shape[1] > 1


def is_linear(name: str, shape: Sequence[int]) -> bool:
    """Whether it is a linear layer's weight, as far as a name and a shape tell."""
    common = family_of()
    is_table = matches((*common.roles["embedding"], *common.inputs), name) and "pointwise" not in name
    is_table |= name.rpartition(".")[0].endswith(common.token_layers)
    return (len(shape) == 2 or is_pointwise(shape)) and name.endswith("weight") and not is_table


def linear_shapes(model: Checkpoint) -> dict[str, tuple[int, ...]]:
    """As (outputs, inputs)."""
    return {name: info.shape[:2] for name, info in model.tensors.items() if is_linear(name, info.shape)}


def gram_bytes(model: Checkpoint) -> int:
    """At most, since layers that share an input share a matrix."""
    return 4 * sum(inputs**2 for _, inputs in linear_shapes(model).values())


def has_large_grams(model: Checkpoint) -> bool:
    return gram_bytes(model) > _MOST_GRAM_BYTES
