"""The base of the evaluators that hold a PyTorch model."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from evomerge.calibration.copies import shallow_copy
from evomerge.calibration.grams import GramRecorder
from evomerge.calibration.protocols import Grams, LayerInputs, LayerResidual, NormResidual
from evomerge.calibration.tracing import stream_linear_layers, trace_linear_layers
from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.evaluation.evaluator import Evaluator, Proxy

from .encodings import Encodings
from .resident import Resident


@dataclass(frozen=True)
class Precision(Proxy):
    """The type of float in which a model is decoded greedily."""

    dtype: torch.dtype
    is_trusted: bool = False
    """In float32, as the proxy of a beam search."""

    @property
    def name(self) -> str:
        return "greedy" if self.is_trusted else str(self.dtype).removeprefix("torch.")


EXACT = Precision(torch.float32)


class ResidentEvaluator(Evaluator):
    """Keeps a model in memory, with its encoder's latest outputs, while candidates' weights are swapped in."""

    _resident: Resident
    _encodings: Encodings

    def release(self) -> None:
        self._resident.release()
        self._encodings.clear()


class TracedEvaluator(ResidentEvaluator):
    """Has calibration and the refit, given a way to take one clip through its model."""

    @torch.inference_mode()
    def layer_inputs(self, prepared: Sequence[Any]) -> Grams:
        model = self._private_model()
        recorder = GramRecorder(model, self._is_calibrated)
        for example in self._examples(model, prepared):
            with recorder.recording(partial(self._rows, example)):
                self._forward(model, example)
        return recorder.grams

    @torch.inference_mode()
    def layer_stream(self, model: Checkpoint, prepared: Sequence[Any]) -> Iterator[LayerInputs]:
        loaded = self._private_model()
        examples = self._examples(loaded, prepared)
        return stream_linear_layers(loaded, self._forward, model, examples, self._is_calibrated, self._rows)

    def trace(
        self, teacher: Checkpoint, prepared: Sequence[Any], corrections: Mapping[str, Tensor], catch_up: float
    ) -> Iterator[LayerResidual | NormResidual]:
        model = self._private_model()
        with torch.inference_mode():
            examples = self._examples(model, prepared)
        passing = partial(trace_linear_layers, model, self._forward, teacher, examples)
        yield from passing(corrections, catch_up, self._is_refitted, self._rows)

    def _private_model(self) -> Any:
        """With the loaded weights. Several threads may each run their own."""
        return shallow_copy(self._resident.model())

    def _examples(self, model: Any, prepared: Sequence[Any]) -> Sequence[Any]:
        """The clips, with what a decoder is to read. That is this model's own transcript."""
        return prepared

    @abstractmethod
    def _forward(self, model: Any, example: Any) -> None:
        """One pass of one clip, without padding, through a copy of the model. It must change nothing."""

    def _rows(self, example: Any, weight: str, rows: Tensor) -> Tensor:
        """Those of a layer's inputs that count."""
        return rows

    def _is_calibrated(self, weight: str) -> bool:
        return True

    def _is_refitted(self, weight: str) -> bool:
        return self._is_calibrated(weight)
