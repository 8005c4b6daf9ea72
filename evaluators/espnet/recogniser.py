"""One `Speech2Text` in memory: its weights, its encoder's latest outputs, and its passes along given tokens."""

import hashlib
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.formats.espnet_config import EspnetConfig
from evomerge.evaluation.evaluator import Transcript
from evomerge.speech.audio import Waveform

from ..pytorch.encodings import Encodings
from ..pytorch.expected_errors import ErrorCounter, decoded_errors
from ..pytorch.interception import replaced
from ..pytorch.resident import Resident
from .decoding import Decoding
from .toolkit import espnet_module, quietly

_SYMBOL = re.compile(r"<[^<>]+>")


@dataclass(frozen=True)
class Clip:
    """The samples of one clip, and its language."""

    audio: Waveform
    language: str | None
    """Its token, if the model has those."""

    @property
    def digest(self) -> str:
        return f"{self.language} {hashlib.sha256(self.audio.tobytes()).hexdigest()}"


@dataclass(frozen=True)
class Example:
    """One clip as the encoder takes it, and what an attention decoder is to read."""

    batch: dict[str, Tensor]
    tokens: Tensor | None
    speech: float
    """The share of the samples that is not padding."""


class Recogniser:
    """ESPnet's `Speech2Text`, with a resident model."""

    def __init__(self, config: EspnetConfig, decoding: Decoding, device: str) -> None:
        self._config, self._settings, self._device = config, decoding.settings, device
        self._speech2text, prefix = decoding.build(device), config.task[:3]
        self._model = getattr(self._speech2text, f"{prefix}_model")
        self.resident = Resident(lambda _: self._model, device, str(config.path))
        self.encodings = Encodings(device)
        self._counter = ErrorCounter(self._spelt)
        is_transducer = getattr(self._model, "use_transducer_decoder", False)
        self._attends = getattr(self._model, "decoder", None) is not None and not is_transducer
        self._has_loss = not is_transducer
        warnings.filterwarnings("ignore", module="espnet")  # `quietly` cannot serve several threads at once.
        task = getattr(espnet_module(f"tasks.{config.task}"), f"{prefix.upper()}Task")
        with quietly():
            self._preprocess = task.build_preprocess_fn(getattr(self._speech2text, f"{prefix}_train_args"), False)
        self._too_short = espnet_module("bin.asr_inference").TooShortUttError

    def load(self, candidate: Checkpoint) -> None:
        self.resident.load(candidate)
        # The CTC head counts too, since self-conditioned encoders call it.
        self._encoder_identity = self.resident.identity(lambda name: not name.startswith(("decoder.", "joint_net")))

    @torch.inference_mode()
    def transcribe(self, clip: Clip) -> Transcript:
        language = {"lang_sym": clip.language} if clip.language else {}
        with quietly(), suppress(self._too_short), replaced(self._model, "encode", partial(self._kept_encoding, clip)):
            for best in self._speech2text(self._preprocessed(clip), **language):
                # OWSM's results have a second text, without the tokens for the language, the task and times.
                text = best[0 if self._config.task == "asr" else 3]
                return Transcript(" ".join(best[1]) if text is None else text, tuple(map(int, best[2])))
        return Transcript("", ())

    @contextmanager
    def greedily(self) -> Iterator[None]:
        search = self._speech2text.beam_search
        width, search.beam_size = search.beam_size, 1
        try:
            yield
        finally:
            search.beam_size = width

    @torch.inference_mode()
    def expected_errors(self, clip: Clip, reference: str) -> float:
        """Of the CTC head and of the decoder, weighted as in decoding."""
        if not self._has_loss:
            return decoded_errors(reference, self.transcribe(clip).text)
        model, speech2text = self._model, self._speech2text
        split = speech2text.tokenizer.text2tokens if speech2text.tokenizer else str.split
        tokens = self._counter.tokens_of(reference, lambda text: speech2text.converter.tokens2ids(split(text)))
        try:
            with quietly():
                states, lengths = self._kept_encoding(clip, **self._batch(self._preprocessed(clip), clip.language))
        except self._too_short:
            return len(tokens)
        share, errors = self._settings["ctc_weight"] if self._attends else 1.0, 0.0
        if share:
            errors += share * self._counter.ctc(model.ctc.ctc_lo(states)[0], tokens, model.blank_id)
        if share < 1:
            prompt = self._prompt(clip.language)
            fed = torch.cat([prompt, prompt.new_tensor(tokens)])[None]
            logits = model.decoder(states, lengths, fed, _length(fed))[0][0, len(prompt) - 1 :]
            errors += (1 - share) * self._counter.counts(logits, [[*tokens, model.eos]])[0]
        return errors

    def examples(self, model: Any, clips: Sequence[Clip]) -> list[Example]:
        """Without the clips that are too short for the encoder."""
        examples = []
        for clip in clips:
            speech = self._preprocessed(clip)
            batch = self._batch(speech, clip.language)
            with suppress(self._too_short):
                states = _encode(model, batch)
                tokens = self._pseudo_labels(model, states[0], clip.language)[None] if self._attends else None
                examples.append(Example(batch, tokens, len(clip.audio) / len(speech)))
        return examples

    def _spelt(self, token: int) -> str:
        written = self._config.tokens[token]
        return "" if _SYMBOL.fullmatch(written) else written.replace("\N{LOWER ONE EIGHTH BLOCK}", " ")

    def _preprocessed(self, clip: Clip) -> Waveform:
        """As in ESPnet's inference command, which pads OWSM's to its window and may set the volume."""
        # The front end mirrors half a frame at each end, and fails on a clip that is shorter.
        missing = (self._config.get("frontend_conf", "n_fft") or 512) - len(clip.audio)
        audio = np.pad(clip.audio, (0, max(0, missing)))
        return self._preprocess("clip", {"speech": audio})["speech"].reshape(-1) if self._preprocess else audio

    def _kept_encoding(self, clip: Clip, **batch: Tensor) -> tuple[Tensor, Tensor]:
        [states] = self.encodings.fetch(self._encoder_identity, [clip], lambda _: [_encode(self._model, batch)])
        return states, _length(states)

    def _batch(self, speech: Waveform, language: str | None) -> dict[str, Tensor]:
        batch = {"speech": torch.tensor(speech, device=self._device)[None]}
        if self._config.task == "s2t_ctc":
            batch["text_prev"] = torch.tensor([[self._model.na]], device=self._device)
            batch["prefix"] = self._ids(language, self._settings["task_sym"])[None]
        return batch | {f"{key}_lengths": _length(value) for key, value in batch.items()}

    def _prompt(self, language: str | None) -> Tensor:
        start = self._config.tokens[self._model.sos]
        if not language:
            return self._ids(start)
        untimed = self._config.get("preprocessor_conf", "notime_symbol")
        return self._ids(start, language, self._settings["task_sym"], untimed)

    def _pseudo_labels(self, model: Any, states: Tensor, language: str | None) -> Tensor:
        """The decoder's greedy reading. The beam and the language model have no say in a model's statistics."""
        tokens = self._prompt(language)
        # Each step's state is that of one more token, so the prompt is fed token by token too.
        memory = model.decoder.init_state(states)
        for length in range(1, len(tokens) + len(states)):
            scores, memory = model.decoder.score(tokens[:length], memory, states)
            if length == len(tokens):
                if (token := scores.argmax()) == model.eos:
                    break
                tokens = torch.cat([tokens, token[None]])
        return tokens

    def _ids(self, *symbols: Any) -> Tensor:
        return torch.tensor(self._speech2text.converter.tokens2ids(symbols), device=self._device)


def _length(batch_of_one: Tensor) -> Tensor:
    return torch.tensor([batch_of_one.shape[1]], device=batch_of_one.device)


def _encode(model: Any, batch: dict[str, Tensor]) -> Tensor:
    """(1, frames, width), without the outputs of inner layers."""
    states, _ = type(model).encode(model, **batch)
    return states[0] if isinstance(states, tuple) else states


def follow(model: Any, example: Example) -> None:
    """One pass through the encoder, the CTC head and the decoder, as far as the model has them."""
    states = _encode(model, example.batch)
    if getattr(model, "ctc", None) is not None:
        model.ctc.ctc_lo(states)
    if example.tokens is not None:
        model.decoder(states, _length(states), example.tokens, _length(example.tokens))
