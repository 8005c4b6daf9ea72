"""Any model that Transformers' auto classes and processor can transcribe with, decoded by its own `generate`."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.families.whisper import is_whisper
from evomerge.errors import InputError, is_out_of_memory
from evomerge.evaluation.evaluator import EvaluatorOptions, Transcript, in_batches
from evomerge.files import hash_values
from evomerge.speech.audio import Waveform
from evomerge.tensors.device import fast_half_precision

from ..pytorch.configs import quietly
from ..pytorch.encodings import Encodings
from ..pytorch.evaluator import EXACT, Precision, TracedEvaluator
from ..pytorch.expected_errors import ErrorCounter, decoded_errors
from ..pytorch.padding import thin_padding
from ..pytorch.resident import Resident
from .aligners import Ctc, Transducer
from .architecture import Architecture, Encoding, Options, Written
from .batching import Batching, choose_batching
from .decoders import EncoderDecoder, SpeechLlm
from .loading import CTC, RNNT, TDT, Blueprint, checkpoint_names, native_class, own_class
from .options import checked_decoding
from .processing import Inputs, Processing

_BATCH_SIZES = {"cpu": 8, "cuda": 32}
_SHORTEST_CLIP = 0.25
"""In seconds. Silence is added to a shorter one, which might not fill the first convolutions."""

_LONGEST_CLIP, _LONGEST_WITHOUT_DECODER = 30.0, 60.0
_PROBES, _PROBED_TOKENS = (0.55, 1.7), 4
"""The seconds of the noises on which batching is tried, and how far they are decoded."""

_LABELLED = 8
_TOKENS_PER_SECOND, _SPARE_TOKENS = 12, 16
"""Calibration transcribes so many clips at once, and cuts a transcript that runs away."""

_MOST_TRACED_SECONDS = 450
"""Of windows, for one model. Their padding takes as much memory as speech."""


@dataclass(frozen=True)
class Clip:
    """The samples of one clip, and its language as the model knows it."""

    audio: Waveform
    language: str | None

    @property
    def digest(self) -> str:
        return f"{self.language} {hashlib.sha256(self.audio.tobytes()).hexdigest()}"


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

    def __init__(self, reference: Checkpoint, options: EvaluatorOptions, device: str) -> None:
        if is_whisper(reference):
            raise InputError("Whisper has an evaluator of its own. Remove `kind`.")
        self._blueprint = blueprint = Blueprint(reference, bool(options.trust_remote_code))
        self._kind = _kind_of(blueprint)
        self._has_decoder = self._kind in (EncoderDecoder, SpeechLlm)
        self._device = device
        self._prompt = options.prompt
        self._instruction = reference.family.instruction if self._kind is SpeechLlm else None
        self._limit = {"max_new_tokens": options.max_new_tokens} if options.max_new_tokens else {}
        self._decoding = checked_decoding(options, blueprint.empty_model, self._processor, self._has_decoder)
        config = f"{reference.label}'s config.json"
        self._resident = Resident(blueprint.build, device, config, blueprint.is_optional, checkpoint_names)
        self._encodings = Encodings(device)
        self.sample_rate = self._processing.extractor.sampling_rate
        self.longest_clip = options.longest_clip or (_LONGEST_CLIP if self._has_decoder else _LONGEST_WITHOUT_DECODER)
        self.batch_size = _BATCH_SIZES[device]
        # These two decide the transcripts that calibration follows.
        self.fingerprint = hash_values(blueprint.digest, options.prompt, options.decoding)

    def __getstate__(self) -> dict[str, Any]:
        """A copy makes for itself what is cached."""
        made = ("_processor", "_processing", "_counter", "_architectures", "_batching", "_parts")
        return {key: value for key, value in vars(self).items() if key not in made}

    def check_language(self, language: str | None) -> None:
        with quietly(), self._refusing(f"the processor of {self._blueprint.label} cannot make its input"):
            self._processing.inputs(*vars(self.prepare(self._noise(1.0), language)).values())

    def prepare(self, audio: Waveform, language: str | None) -> Clip:
        missing = max(0, round(_SHORTEST_CLIP * self.sample_rate) - len(audio))
        return Clip(np.pad(audio, (0, missing)), self._processing.language(language))

    def load(self, candidate: Checkpoint) -> None:
        self._resident.load(candidate)
        self._encoder_identity = self._resident.identity(self._parts["encoding"].__contains__)

    def release(self) -> None:
        self._architectures.clear()
        super().release()

    def transcribe(self, prepared: Sequence[Clip], drafts: Sequence[Sequence[int]]) -> list[Transcript]:
        return self._transcripts(prepared, EXACT, self._decoding.beams)

    def proxies(self, examples: Sequence[Clip]) -> list[Precision]:
        half = fast_half_precision(self._device)
        greedy = [Precision(torch.float32, is_trusted=True)] if self._decoding.beams > 1 else []
        return [Precision(half), *greedy] if half else greedy

    def screen(self, prepared: Sequence[Clip], drafts: Sequence[Sequence[int]], proxy: Precision) -> list[Transcript]:
        return self._transcripts(prepared, proxy, beams=1)

    @torch.inference_mode()
    def expected_errors(
        self, prepared: Sequence[Clip], references: Sequence[str], proxy: Precision | None
    ) -> list[float]:
        precision, processing = proxy or EXACT, self._processing
        if processing.names_its_language and not all(clip.language for clip in prepared):
            decoded = self._transcripts(prepared, precision, beams=1)
            return [decoded_errors(said, heard.text) for said, heard in zip(references, decoded, strict=True)]
        with quietly():
            architecture = self._architecture(precision.dtype)
            batch, encodings = self._heard(prepared, precision.dtype)
            errors = []
            for row, reference in enumerate(references):
                tokens = self._counter.tokens_of(reference, processing.tokens) if not self._has_decoder else None
                tokens = processing.tokens(reference) if tokens is None else tokens
                encoding = encodings[row] if encodings else None
                errors.append(
                    architecture.expected_errors(batch[row], encoding, tokens, self._counter, self._decoding.greedy)
                )
        return errors

    @torch.inference_mode()
    def _transcripts(self, clips: Sequence[Clip], precision: Precision, beams: int) -> list[Transcript]:
        options = {**self._decoding.greedy, **self._limit, **({"num_beams": beams} if beams > 1 else {})}
        with quietly():
            batch, encodings = self._heard(clips, precision.dtype)
            written = self._generate(self._architecture(precision.dtype), batch, encodings, options)
        # Nothing reads a draft, and the tokens of a model that writes frame by frame are many.
        return [Transcript(self._processing.text(one.tokens)) for one in written]

    def _heard(self, clips: Sequence[Clip], dtype: torch.dtype) -> tuple[list[Inputs], list[Encoding] | None]:
        """The clips' inputs, and their encodings if those are made apart."""
        inputs = {clip.digest: self._inputs(clip, dtype) for clip in clips}
        batch = [inputs[clip.digest] for clip in clips]
        if not self._batching_for(clips[0].language).encodes_apart:
            return batch, None

        def encode(missing: list[Clip]) -> Iterator[Encoding]:
            architecture = self._architecture(dtype)
            return (architecture.encode(inputs[clip.digest], self._decoding.greedy) for clip in missing)

        return batch, self._encodings.fetch(hash_values(self._encoder_identity, str(dtype)), clips, encode)

    def _generate(
        self, architecture: Architecture, batch: list[Inputs], encodings: list[Encoding] | None, options: Options
    ) -> list[Written]:
        if self._batching.together:
            return architecture.generate(batch, encodings, options)
        return [architecture.generate([inputs], None, options)[0] for inputs in batch]

    def _inputs(self, clip: Clip, dtype: torch.dtype) -> Inputs:
        def placed(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            return value.to(self._device, dtype if value.is_floating_point() else value.dtype)

        return {key: placed(value) for key, value in self._processing.inputs(clip.audio, clip.language).items()}

    def _architecture(self, dtype: torch.dtype) -> Architecture:
        model = self._resident.model(dtype)  # This brings its weights up to date.
        return self._architectures.setdefault(dtype, self._kind(model))

    def _batching_for(self, language: str | None) -> Batching:
        """It is found once, with any language that the model takes."""
        if "_batching" not in vars(self):
            clips = [self._inputs(Clip(self._noise(seconds), language), torch.float32) for seconds in _PROBES]
            options = {**self._decoding.greedy, **({"max_new_tokens": _PROBED_TOKENS} if self._has_decoder else {})}
            with self._refusing(f"Transformers cannot decode {self._blueprint.label} with these options"):
                self._batching = choose_batching(self._architecture(torch.float32), clips, options, self._device)
        return self._batching

    def trace(self, teacher: Checkpoint, prepared: Sequence[Clip], *rest: Any, **named: Any) -> Any:
        with quietly(), torch.inference_mode():
            self._batching_for(prepared[0].language)  # Before the threads begin.
        window = self._processing.window(self._inputs(prepared[0], torch.float32))
        most = max(1, _MOST_TRACED_SECONDS * self.sample_rate // window) if window else None
        return super().trace(teacher, prepared[:most], *rest, **named)

    def _examples(self, model: Any, prepared: Sequence[Clip]) -> list[_Example]:
        """The study's token limit and beams have no say, so that a recipe alone gives the same weights."""
        architecture, greedy = self._kind(model), self._decoding.greedy
        batching = self._batching_for(prepared[0].language)
        examples = []
        for clips in in_batches(prepared, _LABELLED):
            batch = [self._inputs(clip, torch.float32) for clip in clips]
            written = [Written([])] * len(clips)
            if self._kind is not Ctc:
                encodings = (
                    [architecture.encode(inputs, greedy) for inputs in batch] if batching.encodes_apart else None
                )
                written = self._labels(architecture, clips, batch, encodings)
            for clip, inputs, own in zip(clips, batch, written, strict=True):
                speech = len(clip.audio) / (self._processing.window(inputs) or len(clip.audio))
                examples.append(_Example(inputs, own, speech))
        return examples

    def _labels(
        self, architecture: Architecture, clips: Sequence[Clip], batch: list[Inputs], encodings: list[Encoding] | None
    ) -> list[Written]:
        if not self._has_decoder:
            return self._generate(architecture, batch, encodings, {})
        limits = [_SPARE_TOKENS + _TOKENS_PER_SECOND * len(clip.audio) // self.sample_rate for clip in clips]
        written = self._generate(
            architecture, batch, encodings, {**self._decoding.greedy, "max_new_tokens": max(limits)}
        )
        return [one._replace(tokens=one.tokens[:limit]) for one, limit in zip(written, limits, strict=True)]

    def _forward(self, model: Any, example: _Example) -> None:
        self._kind(model).follow(example.inputs, example.written)

    def _rows(self, example: _Example, weight: str, rows: Tensor) -> Tensor:
        if example.speech == 1:
            return rows
        if weight not in self._parts["decoder"]:
            return thin_padding(rows, example.speech * len(rows))
        is_kept = torch.ones(len(rows), dtype=torch.bool)
        if self._kind is SpeechLlm:
            [audio] = torch.where(example.inputs["input_ids"][0].cpu() == self._audio_token)
            is_kept[audio] = False
            is_kept[thin_padding(audio, example.speech * len(audio))] = True
        return rows[is_kept]

    def _is_calibrated(self, weight: str) -> bool:
        return weight not in self._parts["output"]

    @cached_property
    def _parts(self) -> dict[str, set[str]]:
        """The names of the tensors of some parts of the model. A decoder's output layer is too large to be fitted."""
        model, within = self._resident.model(), self._resident.names_within
        self._audio_token = getattr(model.config, "audio_token_id", -1)
        return {
            "encoding": within(*self._kind(model).before_encoding()),
            "decoder": within(model.get_decoder()) if self._has_decoder else set(),
            "output": within(*filter(None, [model.get_output_embeddings()])) if self._has_decoder else set(),
        }

    @cached_property
    def _processor(self) -> Any:
        return self._blueprint.processor()

    @cached_property
    def _processing(self) -> Processing:
        return Processing(
            self._processor, self._blueprint.label, self._instruction, self._prompt, self._decoding.request
        )

    @cached_property
    def _counter(self) -> ErrorCounter:
        return ErrorCounter(self._processing.spelt)

    @cached_property
    def _architectures(self) -> dict[torch.dtype, Architecture]:
        return {}

    def _noise(self, seconds: float) -> Waveform:
        return np.random.default_rng(0).normal(0, 0.1, int(seconds * self.sample_rate)).astype(np.float32)

    @contextmanager
    def _refusing(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A model's files and a study's options can make Transformers raise nearly anything.
            if isinstance(error, InputError) or is_out_of_memory(error):
                raise
            cause = f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
            raise InputError(
                f"{what} ({cause}). Check its files, the `language` and the `evaluator` section."
            ) from None


def _kind_of(blueprint: Blueprint) -> type[Architecture]:
    if blueprint.auto_class in (CTC, RNNT, TDT):
        return Ctc if blueprint.auto_class == CTC else Transducer
    return EncoderDecoder if blueprint.empty_model.config.is_encoder_decoder else SpeechLlm
