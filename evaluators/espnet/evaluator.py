"""ESPnet's recognisers, decoded by ESPnet's own inference while candidates' weights are swapped in."""

import re
from collections.abc import Sequence
from functools import cached_property
from importlib.metadata import version
from typing import Any

from torch import Tensor

from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.errors import InputError
from evomerge.evaluation.evaluator import EvaluatorOptions, Proxy, Transcript
from evomerge.files import hash_values
from evomerge.speech.audio import Waveform

from ..pytorch.encodings import Encodings
from ..pytorch.evaluator import TracedEvaluator
from ..pytorch.padding import thin_padding
from ..pytorch.resident import Resident
from .decoding import Decoding
from .recogniser import Clip, Example, Recogniser, follow

_LONGEST_CLIP = 60
"""Of a model without a window. Its attention grows with the square of the length."""

_PARTS = ("frontend", "normalize", "preencoder", "encoder", "postencoder", "promptencoder", "decoder", "ctc", "model")
_DECISIVE = (
    *_PARTS,
    *(f"{part}_conf" for part in (*_PARTS, "joint_net", "preprocessor")),
    *("token_list", "token_type", "preprocessor", "speech_volume_normalize"),
)
"""The keys of a config that have a say in a transcript."""

_TAKES_FRAMES = re.compile(r"^encoder\.(?!.*(linear_pos|cross_attn\.linear_[kv]))|src_attn\.linear_[kv]|^ctc\.")


class Greedy(Proxy):
    """A beam of one, as the proxy of a beam search."""

    name = "greedy"
    is_trusted = True


class EspnetEvaluator(TracedEvaluator):
    """Decodes an ESPnet model with ESPnet's own inference."""

    takes = ("beam_size", "decoding")
    batch_size = 8
    """ESPnet decodes one clip at a time, so this only shares out the work."""

    @staticmethod
    def accepts(reference: Checkpoint) -> bool:
        return reference.espnet is not None

    def __init__(self, reference: Checkpoint, options: EvaluatorOptions, device: str) -> None:
        if not (config := reference.espnet):
            raise InputError(f"{reference.label} is not a .pth file with ESPnet's config.yaml beside it. Name one.")
        self._config, self._device, self._decoding = config, device, Decoding(config, options)
        self.sample_rate = config.sample_rate
        window = config.get("preprocessor_conf", "speech_length") or 30
        self.longest_clip: float = _LONGEST_CLIP if config.task == "asr" else window
        described = config.pointing_to({name: name for name in config.files()})
        self.fingerprint = hash_values(
            {key: described.get(key) for key in _DECISIVE}, self._decoding.digest, version("espnet")
        )

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_recogniser"}

    def check_language(self, language: str | None) -> None:
        self._decoding.language_symbol(language)

    def prepare(self, audio: Waveform, language: str | None) -> Clip:
        return Clip(audio, self._decoding.language_symbol(language))

    def load(self, candidate: Checkpoint) -> None:
        self._recogniser.load(candidate)

    def transcribe(self, prepared: Sequence[Clip], drafts: Sequence[Sequence[int]]) -> list[Transcript]:
        return [self._recogniser.transcribe(clip) for clip in prepared]

    def proxies(self, examples: Sequence[Clip]) -> list[Greedy]:
        return [Greedy()] if self._decoding.has_plain_beam else []

    def screen(self, prepared: Sequence[Clip], drafts: Sequence[Sequence[int]], proxy: Greedy) -> list[Transcript]:
        with self._recogniser.greedily():
            return self.transcribe(prepared, drafts)

    def expected_errors(self, prepared: Sequence[Clip], references: Sequence[str], proxy: object) -> list[float]:
        return list(map(self._recogniser.expected_errors, prepared, references))

    def _examples(self, model: Any, prepared: Sequence[Clip]) -> list[Example]:
        return self._recogniser.examples(model, prepared)

    def _forward(self, model: Any, example: Example) -> None:
        follow(model, example)

    def _rows(self, example: Example, weight: str, rows: Tensor) -> Tensor:
        return thin_padding(rows, example.speech * len(rows)) if _TAKES_FRAMES.search(weight) else rows

    def _is_calibrated(self, weight: str) -> bool:
        return self._is_refitted(weight) and not weight.startswith("ctc.")

    def _is_refitted(self, weight: str) -> bool:
        """That layer has an input for each token: OWSM-CTC's Gram matrix there would take 10 GB."""
        return not weight.startswith("encoder.conditioning_layer.")

    @property
    def _resident(self) -> Resident:  # type: ignore[override]
        return self._recogniser.resident

    @property
    def _encodings(self) -> Encodings:  # type: ignore[override]
        return self._recogniser.encodings

    @cached_property
    def _recogniser(self) -> Recogniser:
        return Recogniser(self._config, self._decoding, self._device)
