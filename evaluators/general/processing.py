"""A model's own processor: from a clip to the model's inputs, with its prompt, and from its tokens to text."""

import base64
import inspect
import io
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import soundfile
from jinja2 import TemplateError
from torch import Tensor

from evomerge.errors import InputError, suggest
from evomerge.speech.audio import Waveform
from evomerge.speech.language_codes import own_code
from evomerge.speech.languages import find_language

Inputs = dict[str, Any]
"""The arguments of a model's `forward` and `generate`."""

_REQUEST = "apply_transcription_request"
_LANGUAGE_KEYS = ("language", "source_language")
_BARE_TEXT = {"return_format": "transcription_only", "strip_prefix": True}
"""The arguments with which processors' `decode` leaves out what a model says around the transcript."""

_NOT_OPTIONS = {"audio", "text", "prompt", "tokenize", "model_id", "format", "sampling_rate", "kwargs", *_LANGUAGE_KEYS}


def request_options(processor: Any) -> set[str]:
    """What a study may set of its request for a transcript, such as `punctuation`."""
    return parameters_of(getattr(processor, _REQUEST, processor)) - _NOT_OPTIONS - {"output_labels", "device"}


class Processing:
    """Asks one processor for each clip alone. Threads may share it."""

    def __init__(
        self, processor: Any, label: str, instruction: str | None, prompt: str | None, options: Mapping[str, Any]
    ) -> None:
        """A speech LLM has an `instruction`, for want of a request of its processor's and of the study's `prompt`."""
        self._processor = processor
        self._label = label
        self._prompt = prompt
        self._options = options
        self._size = len(processor.tokenizer)
        self._lock = threading.Lock()
        self.extractor = getattr(processor, "feature_extractor", None) or processor.audio_processor
        self.extractor.dither = 0.0
        self._ask = getattr(processor, _REQUEST, processor)
        self._parameters = parameters_of(self._ask)
        has_own_way = self._ask is not processor and (not prompt or "prompt" in self._parameters)
        self._question = None if has_own_way or not instruction else prompt or instruction
        if prompt and not (self._question or "prompt" in self._parameters):
            raise InputError(f"{label} takes no prompt. Remove `prompt`.")
        self._language_key = (
            None if self._question else next((k for k in _LANGUAGE_KEYS if k in self._parameters), None)
        )
        self._codes = getattr(sys.modules[type(processor).__module__], "LANGUAGE_CODE_TO_NAME", None)
        decoding = parameters_of(processor.decode)
        self._bare = {key: value for key, value in _BARE_TEXT.items() if key in decoding}

    @property
    def names_its_language(self) -> bool:
        """Whether the model begins its answer with the language, unless it is told."""
        return "return_format" in self._bare and bool(self._language_key)

    def language(self, written: str | None) -> str | None:
        """As the model knows it. None if it is told no language."""
        is_named = "{language}" in (self._prompt or "")
        if not written and is_named:
            raise InputError("the prompt has `{language}`, but this speech has none. Give its `language`.")
        if not (written and (self._language_key or is_named)):
            return None
        if self._codes and self._language_key:
            if code := own_code(written, self._codes):
                return code
            raise InputError(f"{self._label} has no language '{written}'. {suggest(written, self._codes)}")
        if not (found := find_language(written)):
            raise InputError(f"'{written}' is no known language. Give a code such as `fr`.")
        return found.language

    def inputs(self, audio: Waveform, language: str | None) -> Inputs:
        """For a batch of this clip alone."""
        with self._lock:
            if self._question:
                made = self._chat(audio, _filled(self._question, language))
            else:
                made = self._request(audio, language)
        return dict(made.convert_to_tensors("pt")) if hasattr(made, "convert_to_tensors") else dict(made)

    def window(self, inputs: Inputs) -> int | None:
        """The samples to which the clip has been padded, if the model takes a window of fixed length."""
        features = inputs.get("input_features")
        is_whole = isinstance(features, Tensor) and features.shape[-1] == getattr(self.extractor, "nb_max_frames", None)
        return len(features) * self.extractor.n_samples if isinstance(features, Tensor) and is_whole else None

    def text(self, tokens: Sequence[int]) -> str:
        """Decoded as a batch of one, since some processors take nothing else."""
        with self._lock:
            return self._processor.decode([list(tokens)], skip_special_tokens=True, **self._bare)[0] if tokens else ""

    def tokens(self, text: str) -> list[int]:
        with self._lock:
            return list(self._processor.tokenizer.encode(text, add_special_tokens=False))

    def spelt(self, token: int) -> str:
        """A model may have more outputs than its tokenizer has tokens."""
        tokenizer = self._processor.tokenizer
        with self._lock:
            return tokenizer.decode([token], skip_special_tokens=True) if token < self._size else ""

    def _request(self, audio: Waveform, language: str | None) -> Any:
        offered = {"model_id": "model", "format": ["wav"], "sampling_rate": self.extractor.sampling_rate}
        offered |= {"prompt": _filled(self._prompt, language)} if self._prompt else {}
        offered |= {self._language_key: language} if self._language_key and language else {}
        arguments = {key: value for key, value in offered.items() if key in self._parameters} | dict(self._options)
        if self._ask is self._processor:
            return self._ask(
                audio=audio, **arguments | {"sampling_rate": offered["sampling_rate"], "return_tensors": "pt"}
            )
        return self._ask(audio=[audio], **arguments)

    def _chat(self, audio: Waveform, question: str) -> Any:
        processor, tokenizer = self._processor, self._processor.tokenizer
        if not (processor.chat_template or getattr(tokenizer, "chat_template", None)):
            # Mistral's tokenizers have their template in code, and take the audio as a file.
            soundfile.write(file := io.BytesIO(), audio, self.extractor.sampling_rate, format="wav")
            clip = {"type": "audio", "base64": base64.b64encode(file.getvalue()).decode()}
            return processor.apply_chat_template(_turn([clip, {"type": "text", "text": question}]))
        text = self._rendered([{"type": "audio", "audio": ""}, {"type": "text", "text": question}])
        if processor.audio_token not in text:  # The template takes plain text.
            text = self._rendered(question if processor.audio_token in question else processor.audio_token + question)
        has_start = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
        return processor(text=[text], audio=[audio], return_tensors="pt", add_special_tokens=not has_start)

    def _rendered(self, content: object) -> str:
        owner = self._processor if self._processor.chat_template else self._processor.tokenizer
        try:
            return owner.apply_chat_template(_turn(content), tokenize=False, add_generation_prompt=True)
        except (TemplateError, TypeError):
            if isinstance(content, str):
                raise
            return ""


def _turn(content: object) -> list[dict[str, object]]:
    return [{"role": "user", "content": content}]


def _filled(prompt: str, language: str | None) -> str:
    found = find_language(language)
    return prompt.replace("{language}", found.language_name()) if found else prompt


def parameters_of(function: Any) -> set[str]:
    return set(inspect.signature(function).parameters)
