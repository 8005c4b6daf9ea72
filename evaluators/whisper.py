"""Hugging Face Whisper, kept resident while candidates' weights are swapped in."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from transformers.modeling_outputs import BaseModelOutput

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.vocabulary import read_vocabulary
from evomerge.errors import InputError
from evomerge.evaluation.evaluator import EvaluatorOptions, Transcript
from evomerge.files import hash_values, read_json
from evomerge.speech.audio import Waveform

from .whisper_decoding import decode
from .whisper_prompts import Prompts


@dataclass(frozen=True)
class Prepared:
    features: NDArray[np.float32]
    """(mel bins, frames), without the repeats of the last frame that fill the 30-second window."""

    language: str | None


class WhisperEvaluator:
    @staticmethod
    def accepts(reference: Checkpoint) -> bool:
        return reference.config.get("model_type") == "whisper"

    def __init__(self, reference: Checkpoint, options: EvaluatorOptions) -> None:
        folder, label = reference.folder, reference.label
        if folder is None or not self.accepts(reference):
            raise InputError(f"{label} is not a Hugging Face Whisper folder. Name one.")
        remedy = "Copy in those files of the model that it was tuned from, or name that model as the reference."
        if not (vocabulary := read_vocabulary(folder)):
            raise InputError(f"{label} has no tokenizer (tokenizer.json, or vocab.json and merges.txt). {remedy}")
        try:
            self._tokenizer = transformers.WhisperTokenizer.from_pretrained(folder)
        except (OSError, ValueError):
            raise InputError(f"{label} has an incomplete or damaged tokenizer. {remedy}") from None
        try:
            self._extractor = transformers.WhisperFeatureExtractor.from_pretrained(folder)
            self._generation = transformers.GenerationConfig.from_pretrained(folder)
        except OSError:
            raise InputError(f"{label} needs preprocessor_config.json and generation_config.json. {remedy}") from None
        self._config = transformers.WhisperConfig.from_dict(dict(reference.config))
        if self._extractor.feature_size != self._config.num_mel_bins:
            raise InputError(
                f"{label} takes {self._config.num_mel_bins} mel bins, but its feature extractor makes "
                f"{self._extractor.feature_size}. {remedy}"
            )
        self._extractor.dither = 0.0
        self._folder = folder
        self._prompts = Prompts(label, self._config, self._generation, options.max_new_tokens)
        self._loaded: dict[str, str] = {}
        self.fingerprint = hash_values(vocabulary, read_json(folder / "generation_config.json"))
        self.sample_rate: int = self._extractor.sampling_rate
        self.longest_clip: float = self._extractor.chunk_length

    def check_language(self, language: str | None) -> None:
        self._prompts.language_token(language)

    def prepare(self, audio: Waveform, language: str | None) -> Prepared:
        features = self._extractor(audio, sampling_rate=self.sample_rate, return_tensors="np").input_features[0]
        varying = np.flatnonzero((features != features[:, -1:]).any(axis=0))
        return Prepared(features[:, : varying.max(initial=-1) + 2].copy(), self._prompts.language_token(language))

    @torch.no_grad()
    def load(self, candidate: Checkpoint) -> None:
        model = self._model
        if "proj_out.weight" not in candidate.ties and model.proj_out.weight is model.get_input_embeddings().weight:
            model.proj_out.weight = torch.nn.Parameter(torch.empty_like(model.proj_out.weight))
        for name, parameter in model.named_parameters():
            known = name in candidate.tensors or name in candidate.ties
            if not known or candidate.info(name).shape != parameter.shape:
                raise InputError(
                    f"the weights do not fit {self._folder / 'config.json'} at {name}. Save the model again."
                )
            if self._loaded.get(name) != (identity := candidate.identity(name)):
                parameter.copy_(candidate.read(name))
                self._loaded[name] = identity

    @torch.inference_mode()
    def transcribe(self, prepared: Sequence[Prepared], drafts: Sequence[Sequence[int]]) -> list[Transcript]:
        if self._prompts.is_argmax:
            # One clip at a time: its activations then stay in the processor's cache.
            encoded = [self._model.get_encoder()(self._window(clip)).last_hidden_state[0] for clip in prepared]
            prompts = [self._prompt(clip, states) for clip, states in zip(prepared, encoded, strict=True)]
            decoded = decode(self._model, encoded, prompts, drafts, self._prompts.rules)
            # Timestamps, which a model can emit unasked, make `generate` cut the clip there and decode the rest anew.
            results = [
                self._generate(clip) if max(tokens, default=0) > self._generation.no_timestamps_token_id else tokens
                for clip, tokens in zip(prepared, decoded, strict=True)
            ]
        else:
            results = [self._generate(clip) for clip in prepared]
        texts = self._tokenizer.batch_decode(results, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return [Transcript(text, tuple(tokens)) for text, tokens in zip(texts, results, strict=True)]

    @cached_property
    def _model(self) -> Any:
        with torch.device("meta"):
            model = transformers.WhisperForConditionalGeneration(self._config)
        model = model.to_empty(device="cpu").float().eval()
        model.proj_out.weight = model.get_input_embeddings().weight
        model.generation_config = self._generation
        return model

    def _window(self, clip: Prepared) -> torch.Tensor:
        missing = self._extractor.nb_max_frames - clip.features.shape[1]
        return torch.from_numpy(np.pad(clip.features, ((0, 0), (0, missing)), mode="edge"))[None]

    def _prompt(self, clip: Prepared, encoded: torch.Tensor) -> list[int]:
        if clip.language:
            return self._prompts.prompt(self._generation.lang_to_id[clip.language])
        if not self._prompts.multilingual:
            return self._prompts.prompt(None)
        return self._prompts.prompt(int(self._model.detect_language(encoder_outputs=BaseModelOutput(encoded[None]))))

    def _generate(self, clip: Prepared) -> list[int]:
        asked = {"language": clip.language, "task": "transcribe"} if self._prompts.multilingual else {}
        limit = self._prompts.rules.max_new_tokens
        verbosity = transformers.logging.get_verbosity()
        transformers.logging.set_verbosity_error()
        try:
            tokens = self._model.generate(self._window(clip), max_new_tokens=limit, num_beams=1, **asked)
        finally:
            transformers.logging.set_verbosity(verbosity)
        return tokens[0].tolist()
