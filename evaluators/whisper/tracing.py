"""A merge and one of its teachers go through Whisper side by side, and stop at each linear layer.

The encoder is sketched, as in `sketch.py`: a template clip fills the whole window, and the other clips attend
to its padding. All clips lie end to end in one (frames, width) tensor.
"""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from evomerge.calibration.protocols import LayerResidual, Transcription
from evomerge.checkpoints.checkpoint import Checkpoint
from evomerge.tensors.products import attend, linear

from .attention import Encoded, by_head
from .encoding import embed
from .sketch import Sketcher

_SPEECH_STRIDE, _PADDING_STRIDE = 2, 4
"""Neighbouring frames are much alike, so only every so many are fitted."""

_OUTLIER = 2.0
"""A row of more than so many median norms is scaled down to that, or the few huge frames would decide the fit."""

_ENCODER, _DECODER = "model.encoder.", "model.decoder."


class _Pair(NamedTuple):
    """One activation, in the merge and in the teacher."""

    merge: Tensor
    teacher: Tensor

    def plus(self, other: "_Pair") -> "_Pair":
        return _Pair(*map(torch.add, self, other))


@dataclass(frozen=True)
class _Rows:
    """Those of a layer's inputs that it is fitted on."""

    indices: Tensor | slice
    weights: Tensor | float = 1.0


@dataclass(frozen=True)
class _View:
    """The rows that one clip attends to."""

    indices: Tensor
    bias: Tensor | None = None
    causal: bool = False


_Stops = Generator[LayerResidual, None, _Pair]


class Tracer:
    """Takes a merged Whisper and one teacher through the same clips, for a refit."""

    def __init__(self, model: Any, corrections: Mapping[str, Tensor], teacher: Checkpoint, catch_up: float) -> None:
        """`model` is the merge without its corrections, and is only read."""
        self._model, self._catch_up = model, catch_up

        def of_merge(name: str) -> Tensor:
            weight = model.get_parameter(name)
            return weight + corrections[name] if name in corrections else weight

        self._readers = of_merge, lambda name: teacher.read(name).to(model.device, torch.float32)

    def trace(
        self, template: Tensor, clips: Sequence[Tensor], transcribe: Callable[[list[Encoded]], list[Transcription]]
    ) -> Iterator[LayerResidual]:
        """`transcribe` gives what both decoders are to read."""
        encoder, decoder = self._model.get_encoder(), self._model.get_decoder()
        sizes, views, frames = self._lay_out(Sketcher(encoder, template), clips)

        def stem(read: Callable[[str], Tensor]) -> Tensor:
            return torch.cat(
                [embed(lambda n: read(_ENCODER + n), *c) for c in zip([template, *clips], sizes, strict=True)]
            )

        x = _Pair(*map(stem, self._readers))
        for depth, layer in enumerate(encoder.layers):
            x = yield from self._attention(f"{_ENCODER}layers.{depth}.self_attn", x, frames, sizes, views)
            x = yield from self._feed_forward(f"{_ENCODER}layers.{depth}.", layer.activation_fn, x, frames)
        audio = self._norm(f"{_ENCODER}layer_norm", x)
        audio_views = views[1:]

        written = transcribe([Encoded(audio.merge[view.indices], view.bias) for view in audio_views])
        texts = [text.prompt + text.tokens for text in written]
        sizes, words = [len(text) for text in texts], _Rows(slice(None))
        tokens = torch.tensor([token for text in texts for token in text])
        positions = torch.cat([torch.arange(size) for size in sizes])
        views = [_View(own, causal=True) for own in torch.arange(len(tokens)).split(sizes)]
        x = _Pair(
            *(
                read(f"{_DECODER}embed_tokens.weight")[tokens] + read(f"{_DECODER}embed_positions.weight")[positions]
                for read in self._readers
            )
        )
        for depth, layer in enumerate(decoder.layers):
            name = f"{_DECODER}layers.{depth}."
            x = yield from self._attention(f"{name}self_attn", x, words, sizes, views)
            x = yield from self._attention(f"{name}encoder_attn", x, words, sizes, audio_views, (audio, frames))
            x = yield from self._feed_forward(name, layer.activation_fn, x, words)

    def _lay_out(self, sketcher: Sketcher, clips: Sequence[Tensor]) -> tuple[list[int], list[_View], _Rows]:
        """The template comes first."""
        sizes = [sketcher.window, *map(sketcher.own_frames, clips)]
        window, *spans = torch.arange(sum(sizes)).split(sizes)
        views = [_View(window)]
        for span in spans:
            kept, bias = sketcher.padding(len(span))
            views.append(_View(torch.cat([span, kept]), bias))
        padding = window[sketcher.first_padding :]
        padding = padding[sketcher.is_landmark[padding] | (padding % _PADDING_STRIDE == 0)]
        speech = torch.cat(spans)[::_SPEECH_STRIDE]
        # The one padding stands for every clip's. As in calibration, its ordinary frames count a sixteenth each.
        shares = torch.where(sketcher.is_landmark[padding], 1.0, _PADDING_STRIDE / 16) * len(clips) / _SPEECH_STRIDE
        weights = torch.cat([shares, torch.ones(len(speech))]).to(self._model.device)
        return sizes, views, _Rows(torch.cat([padding, speech]), weights)

    def _attention(
        self,
        name: str,
        x: _Pair,
        rows: _Rows,
        sizes: list[int],
        views: Sequence[_View],
        audio: tuple[_Pair, _Rows] | None = None,
    ) -> _Stops:
        module, normed = self._model.get_submodule(name), self._norm(f"{name}_layer_norm", x)
        query, key, value = (f"{name}.{part}_proj" for part in "qkv")
        yield self._residual([query] if audio else [query, key, value], normed, rows)
        if audio:
            yield self._residual([key, value], *audio)
        source = audio[0] if audio else normed

        def mix(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            attended = []
            for own, view in zip(queries.split(sizes), views, strict=True):
                q, k, v = (by_head(module, part) for part in (own, keys[view.indices], values[view.indices]))
                attended.append(attend(q, k, v, view.bias, view.causal))
            return torch.cat(attended, dim=1).transpose(0, 1).flatten(1)

        mixed = _Pair(*map(mix, self._linear(query, normed), self._linear(key, source), self._linear(value, source)))
        yield self._residual([f"{name}.out_proj"], mixed, rows, x)
        return x.plus(self._linear(f"{name}.out_proj", mixed))

    def _feed_forward(self, name: str, activation: Callable[[Tensor], Tensor], x: _Pair, rows: _Rows) -> _Stops:
        normed = self._norm(f"{name}final_layer_norm", x)
        yield self._residual([f"{name}fc1"], normed, rows)
        hidden = _Pair(*map(activation, self._linear(f"{name}fc1", normed)))
        yield self._residual([f"{name}fc2"], hidden, rows, x)
        return x.plus(self._linear(f"{name}fc2", hidden))

    def _residual(
        self, layers: Sequence[str], inputs: _Pair, rows: _Rows, stream: _Pair | None = None
    ) -> LayerResidual:
        """`stream` is the residual stream, if the layers add to it."""
        ours, theirs = (x[rows.indices] for x in inputs)
        scale = (ours.new_ones(len(ours)) * rows.weights).sqrt()
        drift: Tensor | float = 0.0
        if stream:
            merged, taught = (x[rows.indices] for x in stream)
            drift = (taught - merged) * self._catch_up
            norms = torch.stack([x.norm(dim=1) for x in (ours, merged, taught)])
            scale /= (norms / (_OUTLIER * norms.quantile(0.5, dim=1, keepdim=True))).amax(dim=0).nan_to_num().clamp(1)
        errors = {}
        for layer in layers:
            outputs = self._linear(layer, _Pair(ours, ours.lerp(theirs, self._catch_up)))
            errors[f"{layer}.weight"] = (outputs.teacher - outputs.merge + drift) * scale[:, None]
        return LayerResidual(ours * scale[:, None], errors)

    def _linear(self, name: str, x: _Pair) -> _Pair:
        biased = self._model.get_submodule(name).bias is not None
        return _Pair(
            *(
                linear(own, read(f"{name}.weight"), read(f"{name}.bias") if biased else None)
                for own, read in zip(x, self._readers, strict=True)
            )
        )

    def _norm(self, name: str, x: _Pair) -> _Pair:
        return _Pair(
            *(
                layer_norm(own, own.shape[1:], read(f"{name}.weight"), read(f"{name}.bias"))
                for own, read in zip(x, self._readers, strict=True)
            )
        )
