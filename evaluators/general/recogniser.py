"""One model in memory with its processor: its weights, its encoder's latest outputs, and how its clips are batched."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.errors import InputError, is_out_of_memory
from evomerge.files import hash_values
from evomerge.speech.audio import Waveform

from ..pytorch.configs import quietly
from ..pytorch.encodings import Encodings
from ..pytorch.expected_errors import ErrorCounter
from ..pytorch.resident import Resident
from .architecture import Architecture, Encoding, Options, Written
from .batching import Batching, choose_batching
from .loading import Blueprint, brief, checkpoint_names
from .options import Decoding
from .processing import Inputs, Processing

_PROBES, _PROBED_TOKENS = (0.55, 1.7), 4
"""The seconds of the noises on which batching is tried, and how far they are decoded."""


@dataclass(frozen=True)
class Clip:
    """The samples of one clip, and its language as the model knows it."""

    audio: Waveform
    language: str | None

    @property
    def digest(self) -> str:
        return f"{self.language} {hashlib.sha256(self.audio.tobytes()).hexdigest()}"


class Recogniser:
    """Decodes with a resident model. Making one opens the processor, and builds no model."""

    def __init__(self, blueprint: Blueprint, processor: Any, decoding: Decoding, device: str) -> None:
        self._blueprint = blueprint
        self._kind = blueprint.kind
        self._greedy = decoding.greedy
        self._device = device
        self.processing = Processing(
            processor, blueprint.label, blueprint.instruction, decoding.prompt, decoding.request
        )
        config = f"{blueprint.label}'s config.json"
        self.resident = Resident(blueprint.build, device, config, blueprint.is_optional, checkpoint_names)
        self.encodings = Encodings(device)
        self.batching: Batching | None = None
        self.architectures: dict[torch.dtype, Architecture] = {}
        self._counter = ErrorCounter(self.processing.spelt)

    def load(self, candidate: Checkpoint) -> None:
        self.resident.load(candidate)
        before = self.resident.names_within(*self.architecture(torch.float32).before_encoding())
        self._encoder_identity = self.resident.identity(before.__contains__)

    def architecture(self, dtype: torch.dtype) -> Architecture:
        model = self.resident.model(dtype)  # This brings its weights up to date.
        return self.architectures.setdefault(dtype, self._kind(model))

    def inputs(self, clip: Clip, dtype: torch.dtype = torch.float32) -> Inputs:
        def placed(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            return value.to(self._device, dtype if value.is_floating_point() else value.dtype)

        return {key: placed(value) for key, value in self.processing.inputs(clip.audio, clip.language).items()}

    def check_processor(self, language: str | None) -> None:
        with quietly(), _refusing(f"the processor of {self._blueprint.label} cannot make its input"):
            self.processing.inputs(self._noise(1.0), language)

    @torch.inference_mode()
    def find_batching(self, language: str | None) -> Batching:
        """Once, in any language that the model takes. Threads must not be the first to ask."""
        if self.batching is None:
            clips = [self.inputs(Clip(self._noise(seconds), language)) for seconds in _PROBES]
            options = {**self._greedy, "max_new_tokens": _PROBED_TOKENS}
            with quietly(), _refusing(f"Transformers cannot decode {self._blueprint.label} with these options"):
                self.batching = choose_batching(self.architecture(torch.float32), clips, options, self._device)
        return self.batching

    @torch.inference_mode()
    def texts(self, clips: Sequence[Clip], dtype: torch.dtype, options: Options) -> list[str]:
        with quietly():
            batch, encodings = self._heard(clips, dtype)
            written = self._generate(self.architecture(dtype), batch, encodings, options)
        return [self.processing.text(one.tokens) for one in written]

    @torch.inference_mode()
    def expected_errors(self, clips: Sequence[Clip], references: Sequence[str], dtype: torch.dtype) -> list[float]:
        errors = []
        with quietly():
            batch, encodings = self._heard(clips, dtype)
            architecture, encode = self.architecture(dtype), self.processing.tokens
            for row, reference in enumerate(references):
                tokens = encode(reference) if architecture.has_decoder else self._counter.tokens_of(reference, encode)
                own = encodings and encodings[row : row + 1]
                errors.append(architecture.expected_errors(batch[row], own, tokens, self._counter, self._greedy))
        return errors

    def written_by(self, model: Any, batch: list[Inputs], most_tokens: int) -> list[Written]:
        """Greedily, by a copy of the model. Threads may ask at once, since nothing is kept."""
        assert self.batching
        architecture = self._kind(model)
        encodings = architecture.encode(batch, self._greedy) if self.batching.encodes_apart else None
        return self._generate(architecture, batch, encodings, {**self._greedy, "max_new_tokens": most_tokens})

    def _heard(self, clips: Sequence[Clip], dtype: torch.dtype) -> tuple[list[Inputs], list[Encoding] | None]:
        """The clips' inputs, and their encodings if those are made apart."""
        inputs = {clip.digest: self.inputs(clip, dtype) for clip in clips}
        batch = [inputs[clip.digest] for clip in clips]
        if not self.find_batching(clips[0].language).encodes_apart:
            return batch, None

        def encode(missing: list[Clip]) -> list[Encoding]:
            return self.architecture(dtype).encode([inputs[clip.digest] for clip in missing], self._greedy)

        return batch, self.encodings.fetch(hash_values(self._encoder_identity, str(dtype)), clips, encode)

    def _generate(
        self, architecture: Architecture, batch: list[Inputs], encodings: list[Encoding] | None, options: Options
    ) -> list[Written]:
        if self.batching and self.batching.together:
            return architecture.generate(batch, encodings, options)
        return [architecture.generate([inputs], None, options)[0] for inputs in batch]

    def _noise(self, seconds: float) -> Waveform:
        samples = int(seconds * self.processing.extractor.sampling_rate)
        return np.random.default_rng(0).normal(0, 0.1, samples).astype(np.float32)


@contextmanager
def _refusing(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A model's files and a study's options can make Transformers raise nearly anything.
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        raise InputError(f"{what} ({brief(error)}). Check its files, the `language` and `evaluator`.") from None
