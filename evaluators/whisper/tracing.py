"""Whisper layer by layer, with a stop before each linear one: a model alone, or a merge and a teacher side by side.

The encoder is sketched, as in `sketch.py`: a template clip fills the whole window, and the other clips attend to its
padding. All clips lie end to end in one (frames, width) tensor. Many walks wait at a stop together, so each holds only
its residual stream there. The wide inner activations are computed in parts, and again after the stop.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from evomerge.calibration.protocols import LayerInputs, LayerResidual, Transcription
from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.tensors.products import attend, linear

from .attention import Encoded, by_head
from .encoding import embed
from .sketch import Window

_SPEECH_STRIDE, _PADDING_STRIDE = 2, 4
"""Neighbouring frames are much alike, so only every so many are fitted."""

_OUTLIER = 2.0
"""A row of more than so many median norms is scaled down to that, or the few huge frames would decide the fit."""

_ROWS_AT_ONCE = 2048
_ENCODER, _DECODER = "model.encoder.", "model.decoder."

_Read = Callable[[str], Tensor]
_Map = Callable[[Tensor], Tensor]
_Stop = TypeVar("_Stop")


@dataclass(frozen=True)
class _Rows:
    """Those of a layer's inputs that it is fitted on."""

    indices: Tensor
    weights: Tensor


@dataclass(frozen=True)
class _View:
    """The rows that one clip attends to."""

    indices: Tensor
    bias: Tensor | None = None
    causal: bool = False


@dataclass(frozen=True)
class _Place:
    """Some linear layers that share an input."""

    layers: Sequence[str]
    rows: _Rows
    sources: Sequence[Tensor]
    """For each model, an activation from which `inputs` leads to the layers' input, row by row."""

    inputs: Callable[[_Read], _Map] = lambda _: lambda x: x
    streams: Sequence[Tensor] = ()
    """The residual streams, if the layers add to them."""


class _Walk(ABC, Generic[_Stop]):
    """Takes some models through the same clips. Activations are lists, with a tensor for each."""

    def __init__(self, model: Any, readers: Sequence[_Read]) -> None:
        """`model` shows the architecture, and each reader gives a model's weights by name."""
        self._model = model
        self._readers = readers

    def walk(
        self,
        window: Window,
        template: Tensor,
        clips: Sequence[Tensor],
        transcribe: Callable[[list[Encoded]], Sequence[Transcription]],
    ) -> Iterator[_Stop]:
        """`transcribe` gives what the decoders are to read, from the first model's encodings."""
        encoder, decoder, device = self._model.get_encoder(), self._model.get_decoder(), self._model.device
        sizes, views, frames = _lay_out(window, clips, device)

        def stem(read: _Read) -> Tensor:
            own = {name: read(_ENCODER + name) for name, _ in encoder.named_parameters() if "layer" not in name}
            return torch.cat([embed(own.__getitem__, *clip) for clip in zip([template, *clips], sizes, strict=True)])

        x = list(map(stem, self._readers))
        for depth, layer in enumerate(encoder.layers):
            yield from self._attention(f"{_ENCODER}layers.{depth}.self_attn", x, frames, sizes, views)
            yield from self._feed_forward(f"{_ENCODER}layers.{depth}.", layer.activation_fn, x, frames)
        audio = [_norm(f"{_ENCODER}layer_norm", read)(own) for read, own in zip(self._readers, x, strict=True)]
        audio_views = views[1:]
        x.clear()

        written = transcribe([Encoded(audio[0][view.indices], view.bias) for view in audio_views])
        texts = [text.prompt + text.tokens for text in written]
        sizes = [len(text) for text in texts]
        words = _Rows(torch.arange(sum(sizes), device=device), torch.ones(sum(sizes), device=device))
        tokens = torch.tensor([token for text in texts for token in text])
        positions = torch.cat([torch.arange(size) for size in sizes])
        views = [_View(own, causal=True) for own in words.indices.split(sizes)]
        x = [
            read(f"{_DECODER}embed_tokens.weight")[tokens] + read(f"{_DECODER}embed_positions.weight")[positions]
            for read in self._readers
        ]
        for depth, layer in enumerate(decoder.layers):
            name = f"{_DECODER}layers.{depth}."
            yield from self._attention(f"{name}self_attn", x, words, sizes, views)
            yield from self._attention(f"{name}encoder_attn", x, words, sizes, audio_views, (audio, frames))
            yield from self._feed_forward(name, layer.activation_fn, x, words)

    @abstractmethod
    def _stop(self, place: _Place) -> _Stop: ...

    def _attention(
        self,
        name: str,
        x: Sequence[Tensor],
        rows: _Rows,
        sizes: list[int],
        views: Sequence[_View],
        audio: tuple[Sequence[Tensor], _Rows] | None = None,
    ) -> Generator[_Stop, None, None]:
        """Adds to `x` in place, as `_feed_forward` does."""
        module, norm = self._model.get_submodule(name), partial(_norm, f"{name}_layer_norm")
        query, key, value, out = (f"{name}.{part}_proj" for part in ("q", "k", "v", "out"))
        yield self._stop(_Place([query] if audio else [query, key, value], rows, x, norm))
        if audio:
            yield self._stop(_Place([key, value], audio[1], audio[0]))

        def mix(index: int, read: _Read) -> Tensor:
            normed = norm(read)(x[index])
            keys, values = (self._linear(one, read)(audio[0][index] if audio else normed) for one in (key, value))
            queries = self._linear(query, read)(normed)
            for own, view in zip(queries.split(sizes), views, strict=True):
                q, k, v = (by_head(module, part) for part in (own, keys[view.indices], values[view.indices]))
                q.copy_(attend(q, k, v, view.bias, view.causal))
            return queries

        mixed = [mix(index, read) for index, read in enumerate(self._readers)]
        yield self._stop(_Place([out], rows, mixed, streams=x))
        for stream, own, read in zip(x, mixed, self._readers, strict=True):
            stream += self._linear(out, read)(own)

    def _feed_forward(
        self, name: str, activation: _Map, x: Sequence[Tensor], rows: _Rows
    ) -> Generator[_Stop, None, None]:
        norm = partial(_norm, f"{name}final_layer_norm")

        def hidden(read: _Read) -> _Map:
            normed, widened = norm(read), self._linear(f"{name}fc1", read)
            return lambda some: activation(widened(normed(some)))

        yield self._stop(_Place([f"{name}fc1"], rows, x, norm))
        yield self._stop(_Place([f"{name}fc2"], rows, x, hidden, streams=x))
        for stream, read in zip(x, self._readers, strict=True):
            inner, narrowed = hidden(read), self._linear(f"{name}fc2", read)
            for some in _in_parts(stream):
                some += narrowed(inner(some))

    def _scaled_inputs(self, place: _Place) -> tuple[Tensor, Tensor]:
        """The first model's inputs, and the scale that each row of them is to get."""
        indices, inputs = place.rows.indices, place.inputs(self._readers[0])
        ours = place.sources[0].new_empty(len(indices), self._model.get_submodule(place.layers[0]).in_features)
        for part, some in zip(_in_parts(ours), _in_parts(indices), strict=True):
            part.copy_(inputs(place.sources[0][some]))
        scale = place.rows.weights.sqrt()
        if place.streams:
            norms = torch.stack([ours.norm(dim=1), *(stream[indices].norm(dim=1) for stream in place.streams)])
            scale /= (norms / (_OUTLIER * norms.quantile(0.5, dim=1, keepdim=True))).amax(dim=0).nan_to_num().clamp(1)
        return ours, scale[:, None]

    def _linear(self, name: str, read: _Read) -> _Map:
        is_biased = self._model.get_submodule(name).bias is not None
        return partial(linear, weight=read(f"{name}.weight"), bias=read(f"{name}.bias") if is_biased else None)


class Inputs(_Walk[LayerInputs]):
    """What the layers of one checkpoint receive, for calibration."""

    def __init__(self, model: Any, checkpoint: Checkpoint) -> None:
        super().__init__(model, [partial(_read, checkpoint, model.device)])

    def _stop(self, place: _Place) -> LayerInputs:
        rows, scale = self._scaled_inputs(place)
        return LayerInputs([f"{layer}.weight" for layer in place.layers], rows.mul_(scale))


class Residuals(_Walk[LayerResidual]):
    """How far a merge's layers are from a teacher's, for a refit."""

    def __init__(self, model: Any, corrections: Mapping[str, Tensor], teacher: Checkpoint, catch_up: float) -> None:
        """`model` is the merge without its corrections, and is only read."""

        def of_merge(name: str) -> Tensor:
            weight = model.get_parameter(name)
            return weight + corrections[name] if name in corrections else weight

        super().__init__(model, [of_merge, partial(_read, teacher, model.device)])
        self._catch_up = catch_up

    def _stop(self, place: _Place) -> LayerResidual:
        ours, scale = self._scaled_inputs(place)
        their_inputs = place.inputs(self._readers[1])
        layers = {name: [self._linear(name, read) for read in self._readers] for name in place.layers}
        errors: dict[str, list[Tensor]] = {name: [] for name in layers}
        for own, some in zip(_in_parts(ours), _in_parts(place.rows.indices), strict=True):
            caught_up = own.lerp(their_inputs(place.sources[1][some]), self._catch_up)
            drift = (place.streams[1][some] - place.streams[0][some]) * self._catch_up if place.streams else 0.0
            for name, (merge, teacher) in layers.items():
                errors[name].append(teacher(caught_up) - merge(own) + drift)
        return LayerResidual(ours.mul_(scale), {f"{n}.weight": torch.cat(errors.pop(n)).mul_(scale) for n in layers})


def _lay_out(window: Window, clips: Sequence[Tensor], device: torch.device) -> tuple[list[int], list[_View], _Rows]:
    """The template comes first."""
    sizes = [len(window), *map(window.own_frames, clips)]
    whole, *spans = torch.arange(sum(sizes)).split(sizes)
    views = [_View(whole.to(device))]
    for span in spans:
        kept, bias = window.padding(len(span))
        views.append(_View(torch.cat([span, kept]).to(device), bias.to(device)))
    padding = whole[window.first_padding :]
    padding = padding[window.is_landmark[padding] | (padding % _PADDING_STRIDE == 0)]
    speech = torch.cat(spans)[::_SPEECH_STRIDE]
    # The one padding stands for every clip's. As in calibration, its ordinary frames count a sixteenth each.
    shares = torch.where(window.is_landmark[padding], 1.0, _PADDING_STRIDE / 16) * len(clips) / _SPEECH_STRIDE
    weights = torch.cat([shares, torch.ones(len(speech))])
    return sizes, views, _Rows(torch.cat([padding, speech]).to(device), weights.to(device))


def _in_parts(rows: Tensor) -> Sequence[Tensor]:
    return rows.tensor_split(max(1, len(rows) // _ROWS_AT_ONCE))


def _norm(name: str, read: _Read) -> _Map:
    weight, bias = read(f"{name}.weight"), read(f"{name}.bias")
    return lambda x: layer_norm(x, x.shape[1:], weight, bias)


def _read(checkpoint: Checkpoint, device: torch.device, name: str) -> Tensor:
    return checkpoint.read_on(name, device).float()
