"""Any model that Transformers' auto classes and processor can transcribe with, decoded by its own `generate`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evomerge.calibration.protocols import LayerResidual, NormResidual
from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.families.whisper import is_whisper
from evomerge.errors import InputError
from evomerge.evaluation.evaluator import EvaluatorOptions, Transcript, in_batches
from evomerge.files import hash_values
from evomerge.speech.audio import Waveform
from evomerge.tensors.device import fast_half_precision

from ..pytorch.encodings import Encodings
from ..pytorch.evaluator import EXACT, Precision, TracedEvaluator
from ..pytorch.expected_errors import decoded_errors
from ..pytorch.padding import thin_padding
from ..pytorch.resident import Resident
from .aligners import Ctc
from .architecture import Written
from .loading import Blueprint, checkpoint_names, native_class, own_class
from .options import checked_decoding
from .processing import Inputs
from .recogniser import Clip, Recogniser

_BATCH_SIZES = {"cpu": 8, "cuda": 32}
_SHORTEST_CLIP = 0.25
"""In seconds. Silence is added to a shorter one, which might not fill the first convolutions."""

_LONGEST_CLIP, _LONGEST_WITHOUT_DECODER = 30.0, 60.0
_LABELLED = 8
_TOKENS_PER_SECOND, _SPARE_TOKENS = 12, 16
"""Calibration transcribes so many clips at once, and cuts a transcript that runs away."""

_MOST_TRACED_SECONDS = 450
"""Of windows, for one teacher. Their padding takes as much memory as speech."""


@dataclass(frozen=True)
class _Example:
    """A clip for calibration, with the model's own transcript."""

    inputs: Inputs
    written: Written
    speech: float
    """The share of the model's window that is not padding."""


class TransformersEvaluator(TracedEvaluator):
    """Decodes a CTC model, a transducer, an encoder-decoder or a speech LLM."""

    takes = ("max_new_tokens", "beam_size", "decoding", "prompt", "trust_remote_code", "longest_clip")

    @staticmethod
    def accepts(reference: Checkpoint) -> bool:
        return bool(native_class(reference) or own_class(reference))

    @staticmethod
    def skeleton(model: Checkpoint) -> Any:
        if not native_class(model):
            return None
        empty = Blueprint(model, trusts_code=False).empty_model
        vars(empty)["checkpoint_names"] = checkpoint_names(empty, model.names)
        return empty

    def __init__(self, reference: Checkpoint, options: EvaluatorOptions, device: str) -> None:
        if is_whisper(reference):
            raise InputError("Whisper has an evaluator of its own. Remove `kind`.")
        self._blueprint = blueprint = Blueprint(reference, bool(options.trust_remote_code))
        self._device = device
        processor, has_decoder = blueprint.processor(), blueprint.kind.has_decoder
        self._decoding = checked_decoding(options, blueprint.empty_model, processor, has_decoder)
        self._recogniser = Recogniser(blueprint, processor, self._decoding, device)
        self.sample_rate = self._recogniser.processing.extractor.sampling_rate
        self.usual_longest_clip = _LONGEST_CLIP if has_decoder else _LONGEST_WITHOUT_DECODER
        self.longest_clip = options.longest_clip or self.usual_longest_clip
        self.batch_size = _BATCH_SIZES[device]
        # These two options decide the transcripts that calibration follows.
        self.fingerprint = hash_values(blueprint.digest, options.prompt, options.decoding)

    def __getstate__(self) -> dict[str, Any]:
        """A processor may not pickle, so a copy opens its own."""
        return {key: value for key, value in vars(self).items() if key not in ("_recogniser", "_decoder", "_output")}

    def check_language(self, language: str | None) -> None:
        self._recogniser.check_processor(self._recogniser.processing.language(language))

    def prepare(self, audio: Waveform, language: str | None) -> Clip:
        missing = max(0, round(_SHORTEST_CLIP * self.sample_rate) - len(audio))
        return Clip(np.pad(audio, (0, missing)), self._recogniser.processing.language(language))

    def load(self, candidate: Checkpoint) -> None:
        self._recogniser.load(candidate)

    def release(self) -> None:
        self._recogniser.architectures.clear()
        super().release()

    def transcribe(self, prepared: Sequence[Clip], drafts: Sequence[Sequence[int]]) -> list[Transcript]:
        return list(map(Transcript, self._recogniser.texts(prepared, torch.float32, self._decoding.full)))

    def proxies(self, examples: Sequence[Clip]) -> list[Precision]:
        half = fast_half_precision(self._device)
        greedy = [Precision(torch.float32, is_trusted=True)] if self._decoding.beams > 1 else []
        return [Precision(half), *greedy] if half else greedy

    def screen(self, prepared: Sequence[Clip], drafts: Sequence[Sequence[int]], proxy: Precision) -> list[Transcript]:
        options = self._decoding._replace(beams=1).full
        return list(map(Transcript, self._recogniser.texts(prepared, proxy.dtype, options)))

    def expected_errors(
        self, prepared: Sequence[Clip], references: Sequence[str], proxy: Precision | None
    ) -> list[float]:
        if self._recogniser.processing.names_its_language and not all(clip.language for clip in prepared):
            decoded = self.screen(prepared, [], proxy or EXACT)
            return [decoded_errors(reference, one.text) for reference, one in zip(references, decoded, strict=True)]
        return self._recogniser.expected_errors(prepared, references, (proxy or EXACT).dtype)

    def trace(
        self, teacher: Checkpoint, prepared: Sequence[Clip], corrections: Mapping[str, Tensor], catch_up: float
    ) -> Iterator[LayerResidual | NormResidual]:
        recogniser = self._recogniser
        recogniser.find_batching(prepared[0].language)
        window = recogniser.processing.window(recogniser.inputs(prepared[0]))
        most = max(1, _MOST_TRACED_SECONDS * self.sample_rate // window) if window else None
        return super().trace(teacher, prepared[:most], corrections, catch_up)

    def _examples(self, model: Any, prepared: Sequence[Clip]) -> list[_Example]:
        """The study's token limit and beams have no say, so that a recipe alone gives the same weights."""
        recogniser, kind, examples = self._recogniser, self._blueprint.kind, []
        recogniser.find_batching(prepared[0].language)
        for clips in in_batches(prepared, _LABELLED):
            batch = list(map(recogniser.inputs, clips))
            limits = [_SPARE_TOKENS + _TOKENS_PER_SECOND * len(clip.audio) // self.sample_rate for clip in clips]
            labels = [Written([])] * len(clips) if kind is Ctc else recogniser.written_by(model, batch, max(limits))
            for clip, inputs, written, limit in zip(clips, batch, labels, limits, strict=True):
                written = written._replace(tokens=written.tokens[:limit]) if kind.has_decoder else written
                window = recogniser.processing.window(inputs) or len(clip.audio)
                examples.append(_Example(inputs, written, len(clip.audio) / window))
        return examples

    def _forward(self, model: Any, example: _Example) -> None:
        self._blueprint.kind(model).follow(example.inputs, example.written)

    def _rows(self, example: _Example, weight: str, rows: Tensor) -> Tensor:
        """In a speech LLM, the padding also reaches the language model, as audio tokens."""
        if example.speech == 1:
            return rows
        if weight not in self._decoder:
            return thin_padding(rows, example.speech * len(rows))
        is_kept = torch.ones(len(rows), dtype=torch.bool)
        if "input_ids" in example.inputs:
            [audio] = torch.where(example.inputs["input_ids"][0].cpu() == self._blueprint.audio_token)
            is_kept[audio] = False
            is_kept[thin_padding(audio, example.speech * len(audio))] = True
        return rows[is_kept]

    def _is_calibrated(self, weight: str) -> bool:
        """A decoder's output layer is too large to be fitted."""
        return weight not in self._output

    @cached_property
    def _decoder(self) -> set[str]:
        has_one = self._blueprint.kind.has_decoder
        return self._resident.names_within(self._resident.model().get_decoder()) if has_one else set()

    @cached_property
    def _output(self) -> set[str]:
        layer = self._blueprint.kind.has_decoder and self._resident.model().get_output_embeddings()
        return self._resident.names_within(layer) if layer else set()

    @cached_property
    def _recogniser(self) -> Recogniser:
        return Recogniser(self._blueprint, self._blueprint.processor(), self._decoding, self._device)

    @property
    def _resident(self) -> Resident:  # type: ignore[override]
        return self._recogniser.resident

    @property
    def _encodings(self) -> Encodings:  # type: ignore[override]
        return self._recogniser.encodings
