"""How a kind of model is decoded, and taken along given tokens. An instance serves one model in memory."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from evomerge.calibration.layers import is_linear_layer
from evomerge.calibration.lockstep import together
from evomerge.tensors.keeping import set_apart

from ..pytorch.expected_errors import ErrorCounter
from ..pytorch.interception import output_of, replaced
from .processing import Inputs

Options = Mapping[str, Any]
"""Arguments of `generate`."""


class Written(NamedTuple):
    """What a model writes for one clip."""

    tokens: list[int]
    frames: Sequence[int] = ()
    """For a transducer, the frame at which it writes each token. Its blanks are among them."""

    prompt: Sequence[int] = ()
    """For an encoder-decoder, what `generate` has fed the decoder first."""


@dataclass(frozen=True)
class Encoding:
    """What the audio's part of a model makes of one clip, or of a batch."""

    tensors: Mapping[str, Tensor]
    kind: type = dict
    """That of the encoder's output."""

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())


class Architecture(ABC):
    """The default is a model that calls its encoder once, before all else."""

    has_decoder: ClassVar[bool] = False
    """Whether it writes token by token. If not, it has no use for the options of `generate`."""

    def __init__(self, model: Any) -> None:
        self.model = model

    @property
    def encoder(self) -> nn.Module:
        found = self.model.get_encoder("audio")
        return self.model.get_encoder() if found is self.model else found

    def before_encoding(self) -> Sequence[nn.Module]:
        """The parts on whose weights `encode` depends."""
        return [self.encoder]

    def encode(self, batch: Sequence[Inputs], options: Options) -> list[Encoding]:
        """Each clip without padding."""
        parts = dict.fromkeys(module for part in self.before_encoding() for module in part.modules())
        layers = {str(number): layer for number, layer in enumerate(parts) if is_linear_layer(layer)}
        return together(layers, [partial(self._encode, inputs, options) for inputs in batch])

    def _encode(self, inputs: Inputs, options: Options) -> Encoding:
        output = output_of(self.encoder, lambda: self.generate([inputs], None, options))
        return Encoding({key: set_apart(one) for key, one in output.items() if isinstance(one, Tensor)}, type(output))

    @abstractmethod
    def generate(
        self, batch: Sequence[Inputs], encodings: Sequence[Encoding] | None, options: Options
    ) -> list[Written]:
        """With the clips' `encodings`, or else from their padded audio."""

    @abstractmethod
    def follow(self, inputs: Inputs, written: Written) -> object:
        """One pass that calls each layer once, on what it would receive in writing that."""

    @abstractmethod
    def expected_errors(
        self,
        inputs: Inputs,
        encodings: Sequence[Encoding] | None,
        tokens: list[int],
        counter: ErrorCounter,
        options: Options,
    ) -> float: ...

    def compared(self, logits: Tensor, alone: Tensor) -> tuple[Tensor, Tensor]:
        """Of a clip's logits in one call of the model, in a batch and alone, the parts that must agree."""
        return logits[-1], alone[-1]

    @contextmanager
    def encoded_as(self, encodings: Sequence[Encoding] | None) -> Iterator[None]:
        if not encodings:
            yield
            return
        outputs = [encodings[0].kind(**padded([one.tensors for one in encodings]))]
        with replaced(self.encoder, "forward", lambda *_, **__: outputs.pop()):
            yield


def padded(batch: Sequence[Mapping[str, Any]]) -> Inputs:
    """The clips' tensors one after the other, filled up with zeros at their ends."""
    if len(batch) == 1:
        return dict(batch[0])
    joined = {}
    for key in batch[0]:
        tensors = [own[key] for own in batch]
        sizes = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
        joined[key] = torch.cat([_filled(tensor, sizes) for tensor in tensors])
    return joined


def _filled(tensor: Tensor, sizes: Sequence[int]) -> Tensor:
    missing = [(0, size - own) for size, own in zip(sizes, tensor.shape[1:], strict=True)]
    return pad(tensor, sum(reversed(missing), ())) if sizes else tensor


def end_tokens(model: Any, options: Options) -> list[int]:
    ends = options.get("eos_token_id", model.generation_config.eos_token_id)
    return [] if ends is None else [ends] if isinstance(ends, int) else list(ends)


def until_end(tokens: list[int], ends: Sequence[int]) -> list[int]:
    return tokens[: next((index for index, token in enumerate(tokens) if token in ends), len(tokens))]
