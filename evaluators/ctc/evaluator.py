"""Hugging Face's wav2vec2 and its kin, decoded greedily.

Clips go through the model one at a time. Padding would reach the group norm of a base model's first layer, and the
convolutions of the others, so a transcript would depend on its batch.
"""

import hashlib
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers.initialization import no_init_weights

from evomerge.calibration.grams import GramRecorder
from evomerge.calibration.protocols import Grams
from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.ctc import is_speech_encoder
from evomerge.checkpoints.family import family_of, matches
from evomerge.errors import InputError
from evomerge.evaluation.evaluator import EvaluatorOptions, Transcript
from evomerge.files import hash_values
from evomerge.speech.audio import Waveform
from evomerge.tensors.device import fast_half_precision

from ..pytorch.configs import architecture_of, gathered, trying_config
from ..pytorch.encodings import Encodings
from ..pytorch.evaluator import EXACT, Precision, TracedEvaluator
from ..pytorch.interception import replaced
from ..pytorch.resident import Resident
from .heads import Head, Heads

_SHORTEST_CLIP = 0.1
"""In seconds. Silence is added to a shorter one, which might not fill the first convolutions."""


@dataclass(frozen=True)
class Prepared:
    """A CTC model's inputs for one clip."""

    inputs: dict[str, NDArray[Any]]
    """What the feature extractor makes of this clip alone."""

    digest: str
    language: str | None


class CtcEvaluator(TracedEvaluator):
    """Decodes a Hugging Face CTC model greedily."""

    batch_size = 8
    longest_clip = 40.0
    """These models learn from utterances, and attention's memory grows with the square of the length."""

    accepts = staticmethod(is_speech_encoder)

    def __init__(self, reference: Checkpoint, options: EvaluatorOptions, device: str) -> None:
        if reference.folder is None or not self.accepts(reference):
            raise InputError(f"{reference.label} is not a Hugging Face folder of wav2vec2 or its kin. Name one.")
        architecture = architecture_of(reference)
        with trying_config(reference):
            _build(architecture, torch.float32)
        self._heads = Heads(reference, device)
        try:
            with gathered(architecture, reference.companions()) as folder:
                self._extractor = transformers.AutoFeatureExtractor.from_pretrained(folder, trust_remote_code=False)
        except (OSError, ValueError):
            raise InputError(
                f"{reference.label} has no usable preprocessor_config.json. Copy in that of the model that it was "
                "tuned from, or name that model as the reference."
            ) from None
        self.fingerprint = hash_values(self._heads.fingerprint, architecture, self._extractor.to_dict())
        self.sample_rate: int = self._extractor.sampling_rate
        self._device, self._encodings = device, Encodings(device)
        self._resident = Resident(partial(_build, architecture), device, f"{reference.label}'s config.json", _is_apart)
        self._front_end = "", ""
        """The identity of the convolutions that take the waveform, and a hash of their values."""

    def check_language(self, language: str | None) -> None:
        self._heads.code(language)

    def prepare(self, audio: Waveform, language: str | None) -> Prepared:
        language = self._heads.code(language)
        audio = np.pad(audio, (0, max(0, round(_SHORTEST_CLIP * self.sample_rate) - len(audio))))
        inputs = self._extractor(audio, sampling_rate=self.sample_rate, return_tensors="np")
        return Prepared(dict(inputs), hashlib.sha256(audio.tobytes()).hexdigest(), language)

    def load(self, candidate: Checkpoint) -> None:
        self._heads.take(candidate)
        self._loaded: Head | None = None
        self._head_for(None)

    def transcribe(self, prepared: Sequence[Prepared], drafts: Sequence[Sequence[int]]) -> list[Transcript]:
        return self.screen(prepared, drafts, EXACT)

    def proxies(self, examples: Sequence[Prepared]) -> list[Precision]:
        return [Precision(half)] if (half := fast_half_precision(self._device)) else []

    @torch.inference_mode()
    def screen(
        self, prepared: Sequence[Prepared], drafts: Sequence[Sequence[int]], proxy: Precision
    ) -> list[Transcript]:
        return [Transcript(head.spell(states), ()) for head, states in self._heard(prepared, proxy)]

    @torch.inference_mode()
    def expected_errors(
        self, prepared: Sequence[Prepared], references: Sequence[str], proxy: Precision | None
    ) -> list[float]:
        pairs = zip(self._heard(prepared, proxy or EXACT), references, strict=True)
        return [head.expected_errors(states, reference) for (head, states), reference in pairs]

    @torch.inference_mode()
    def layer_inputs(self, prepared: Sequence[Prepared]) -> Grams:
        """Each clip meets the adapter of its own language. Layer by layer, all meet that of the model's."""
        model = self._private_model()
        with (recorder := GramRecorder(model)).recording():
            for clip in prepared:
                self._head_for(clip.language)
                self._forward(model, clip)
        return recorder.grams

    def _private_model(self) -> Any:
        head = self._head_for(None)
        model = super()._private_model()
        model.lm_head.weight, model.lm_head.bias = (nn.Parameter(tensor, False) for tensor in head.weights)
        # WavLM hands its projections' weights to a function, and never calls the layers.
        for attention in (one for one in model.modules() if type(one).__name__ == "WavLMAttention"):
            attention.register_forward_pre_hook(_project)
        return model

    def _forward(self, model: Any, example: Prepared) -> None:
        model.lm_head(_encoder(model)(**self._inputs(example, torch.float32)).last_hidden_state[0])

    def _heard(self, prepared: Sequence[Prepared], precision: Precision) -> list[tuple[Head, Tensor]]:
        """For each clip, the head of its language and what that receives."""
        heard: dict[int, tuple[Head, Tensor]] = {}
        for language in dict.fromkeys(clip.language for clip in prepared):
            head = self._head_for(language)
            clips = {index: clip for index, clip in enumerate(prepared) if clip.language == language}
            key = hash_values(self._resident.identity(lambda _: True), precision.name)
            states = self._encodings.fetch(key, list(clips.values()), partial(self._encode, precision.dtype))
            heard |= {index: (head, own) for index, own in zip(clips, states, strict=True)}
        return [heard[index] for index in range(len(prepared))]

    def _head_for(self, language: str | None) -> Head:
        """An MMS model has some of its head inside its layers, so this may change the resident model."""
        if (head := self._heads.of(language)) is not self._loaded:
            self._loaded = None
            self._resident.load(head.model)
            self._loaded = head
        return head

    def _encode(self, dtype: torch.dtype, clips: Sequence[Prepared]) -> list[Tensor]:
        """(frames, width) for each."""
        encoder, states = _encoder(self._resident.model(dtype)), []
        with nn.utils.parametrize.cached():
            for clip in clips:
                with ExitStack() as shortcut:
                    if hasattr(encoder, "feature_extractor"):
                        known = partial(_given, self._features(clip).to(dtype))
                        shortcut.enter_context(replaced(encoder.feature_extractor, "forward", known))
                    states.append(encoder(**self._inputs(clip, dtype)).last_hidden_state[0])
        return states

    def _inputs(self, clip: Prepared, dtype: torch.dtype) -> dict[str, Tensor]:
        inputs = {key: torch.tensor(value, device=self._device) for key, value in clip.inputs.items()}
        return {key: value.to(dtype) if value.is_floating_point() else value for key, value in inputs.items()}

    def _features(self, clip: Prepared) -> Tensor:
        """Fine-tunes mostly freeze these convolutions. Outputs go by their values, so all candidates share them."""
        convolutions = _encoder(self._resident.model()).feature_extractor
        if (identity := self._resident.identity(lambda name: ".feature_extractor." in name)) != self._front_end[0]:
            values = (hashlib.sha256(one.cpu().numpy()).hexdigest() for one in convolutions.state_dict().values())
            self._front_end = identity, hash_values(*values)

        def convolve(_: object) -> list[Tensor]:
            waveform = torch.tensor(clip.inputs["input_values"], device=self._device)
            return [convolutions(waveform)]

        return self._encodings.fetch(self._front_end[1], [clip], convolve)[0]


def _build(architecture: dict[str, Any], _: torch.dtype) -> nn.Module:
    config = transformers.AutoConfig.for_model(**architecture | {"gradient_checkpointing": False})
    with no_init_weights():
        return transformers.AutoModelForCTC.from_config(config, dtype=torch.float32, trust_remote_code=False)


def _given(features: Tensor, _: Tensor) -> Tensor:
    return features


def _encoder(model: nn.Module) -> Any:
    return next(child for child in model.children() if hasattr(child, "encoder"))


def _is_apart(name: str) -> bool:
    """The last layer stays outside the resident model, since its size goes with each candidate's vocabulary."""
    return name.startswith("lm_head.") or matches(family_of().training_aids, name)


def _project(attention: Any, inputs: tuple[Tensor]) -> None:
    for layer in (attention.q_proj, attention.k_proj, attention.v_proj):
        layer(inputs[0])
