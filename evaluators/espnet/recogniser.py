"""One `Speech2Text` in memory: its weights, its encoder's latest outputs, and what its layers receive."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evomerge.calibration.grams import GramRecorder
from evomerge.calibration.protocols import Grams
from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.checkpoints.formats.espnet_config import EspnetConfig
from evomerge.evaluation.evaluator import Transcript
from evomerge.speech.audio import Waveform

from ..pytorch.encodings import Encodings
from ..pytorch.padding import thin_padding
from ..pytorch.resident import Resident
from .decoding import Decoding
from .toolkit import espnet_module, quietly

_UNCALIBRATED = ("ctc.", "encoder.conditioning_layer.")
"""The second has an input for each token: OWSM-CTC's Gram matrix there would take 10 GB."""

_TAKES_FRAMES = re.compile(r"^encoder\.(?!.*(linear_pos|cross_attn\.linear_[kv]))|src_attn\.linear_[kv]")


@dataclass(frozen=True)
class Clip:
    """The samples of one clip, and its language."""

    audio: Waveform
    language: str | None
    """Its token, if the model has those."""

    @property
    def digest(self) -> str:
        return f"{self.language} {hashlib.sha256(self.audio.tobytes()).hexdigest()}"


class Recogniser:
    """ESPnet's `Speech2Text`, with a resident model."""

    def __init__(self, config: EspnetConfig, decoding: Decoding, device: str) -> None:
        self._config, self._settings, self._device = config, decoding.settings, device
        self._speech2text, prefix = decoding.build(device), config.task[:3]
        self._model = getattr(self._speech2text, f"{prefix}_model")
        self._resident = Resident(lambda _: self._model, device, str(config.path))
        self._encodings = Encodings(device)
        task = getattr(espnet_module(f"tasks.{config.task}"), f"{prefix.upper()}Task")
        with quietly():
            self._preprocess = task.build_preprocess_fn(getattr(self._speech2text, f"{prefix}_train_args"), False)
        self._too_short = espnet_module("bin.asr_inference").TooShortUttError

    def load(self, candidate: Checkpoint) -> None:
        self._resident.load(candidate)
        # The CTC head counts too, since self-conditioned encoders call it.
        self._encoder_identity = self._resident.identity(lambda name: not name.startswith(("decoder.", "joint_net")))

    @torch.inference_mode()
    def transcribe(self, clip: Clip) -> Transcript:
        self._model.encode = partial(self._kept_encoding, clip)
        language = {"lang_sym": clip.language} if clip.language else {}
        with quietly(), suppress(self._too_short):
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
    def layer_inputs(self, clips: Sequence[Clip]) -> Grams:
        recorder = GramRecorder(self._model, lambda name: not name.startswith(_UNCALIBRATED))
        attends = getattr(self._model, "decoder", None) and not getattr(self._model, "use_transducer_decoder", False)
        for clip in clips:
            speech = self._preprocessed(clip)
            rows = partial(_counted_rows, len(clip.audio) / len(speech))
            with quietly(), suppress(self._too_short):
                with recorder.recording(rows):
                    states = self._encode(**self._batch(speech, clip.language))
                if attends:
                    tokens = self._pseudo_labels(states[0], clip.language)[None]
                    with recorder.recording(rows):
                        self._model.decoder(states, _length(states), tokens, _length(tokens))
        return recorder.grams

    def _preprocessed(self, clip: Clip) -> Waveform:
        """As in ESPnet's inference command, which pads OWSM's to its window and may set the volume."""
        # The front end mirrors half a frame at each end, and fails on a clip that is shorter.
        missing = (self._config.get("frontend_conf", "n_fft") or 512) - len(clip.audio)
        audio = np.pad(clip.audio, (0, max(0, missing)))
        return self._preprocess("clip", {"speech": audio})["speech"].reshape(-1) if self._preprocess else audio

    def _encode(self, **batch: Tensor) -> Tensor:
        """(1, frames, width), without the outputs of inner layers."""
        states, _ = type(self._model).encode(self._model, **batch)
        return states[0] if isinstance(states, tuple) else states

    def _kept_encoding(self, clip: Clip, **batch: Tensor) -> tuple[Tensor, Tensor]:
        [states] = self._encodings.fetch(self._encoder_identity, [clip], lambda _: [self._encode(**batch)])
        return states, _length(states)

    def _batch(self, speech: Waveform, language: str | None) -> dict[str, Tensor]:
        batch = {"speech": torch.tensor(speech, device=self._device)[None]}
        if self._config.task == "s2t_ctc":
            batch["text_prev"] = torch.tensor([[self._model.na]], device=self._device)
            batch["prefix"] = self._ids(language, self._settings["task_sym"])[None]
        return batch | {f"{key}_lengths": _length(value) for key, value in batch.items()}

    def _pseudo_labels(self, states: Tensor, language: str | None) -> Tensor:
        """The decoder's greedy reading. The beam and the language model have no say in a model's statistics."""
        model, tokens = self._model, self._ids(self._config.tokens[self._model.sos])
        if language:
            untimed = self._config.get("preprocessor_conf", "notime_symbol")
            tokens = torch.cat([tokens, self._ids(language, self._settings["task_sym"], untimed)])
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


def _counted_rows(speech_share: float, name: str, rows: Tensor) -> Tensor:
    return thin_padding(rows, speech_share * len(rows)) if _TAKES_FRAMES.search(name) else rows
