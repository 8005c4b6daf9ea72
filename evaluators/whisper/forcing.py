"""Teacher forcing: one pass of Whisper's decoder along given tokens, which yields every position's logits."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, linear

from evomerge.calibration.protocols import Transcription

from .attention import Encoded, Ragged, audio_mask
from .sketch import Sketcher

_DECODER = "model.decoder."
_NEVER = -1e4
"""The logit of a suppressed token. Infinity would make gradients NaN."""

_MOST_TRAINED = 2**25
"""Weights. Each takes some 30 bytes while it is trained, so of a large decoder only the last layers are."""

Read = Callable[[str], Tensor]


def forced_logits(
    model: Any, read: Read, audio: Sequence[Encoded], texts: Sequence[Transcription], suppressed: list[int]
) -> Tensor:
    """(positions, vocabulary) in float32: for each text, the positions that predict its tokens and then its end.

    `read` gives the weights by name. The sum of the residual stream is kept in float32.
    """
    fed = [text.prompt + text.tokens for text in texts]
    sizes = list(map(len, fed))
    states = torch.cat([one.states for one in audio])
    words = Ragged(sizes, states.device)
    frames = Ragged([len(one.states) for one in audio], states.device)
    heard = audio_mask(audio, frames)
    tokens = torch.tensor([token for own in fed for token in own], device=states.device)
    positions = torch.cat([torch.arange(size) for size in sizes]).to(states.device)
    causal = states.new_full((max(sizes), max(sizes)), -torch.inf).triu(1)

    def norm(name: str, x: Tensor) -> Tensor:
        return layer_norm(x, x.shape[1:], read(f"{name}.weight").float(), read(f"{name}.bias").float()).to(states.dtype)

    def through(name: str, x: Tensor) -> Tensor:
        is_biased = model.get_submodule(name).bias is not None
        return linear(x, read(f"{name}.weight"), read(f"{name}.bias") if is_biased else None)

    def attention(name: str, x: Tensor, source: Tensor, layout: Ragged, mask: Tensor | None) -> Tensor:
        module = model.get_submodule(name)
        queries = words.by_head(through(f"{name}.q_proj", x) * module.head_dim**-0.5, module.num_heads)
        keys, values = (layout.by_head(through(f"{name}.{part}_proj", source), module.num_heads) for part in "kv")
        # Written out, since the gradients of PyTorch's fused attention differ from run to run on a GPU.
        scores = (queries @ keys.mT).float()
        shares = (scores if mask is None else scores + mask).softmax(dim=3)
        return through(f"{name}.out_proj", words.packed((shares.to(values.dtype) @ values).transpose(1, 2)))

    x = read(f"{_DECODER}embed_tokens.weight")[tokens].float() + read(f"{_DECODER}embed_positions.weight")[positions]
    for depth, layer in enumerate(model.get_decoder().layers):
        name = f"{_DECODER}layers.{depth}."
        normed = norm(f"{name}self_attn_layer_norm", x)
        x = x + attention(f"{name}self_attn", normed, normed, words, causal)
        normed = norm(f"{name}encoder_attn_layer_norm", x)
        x = x + attention(f"{name}encoder_attn", normed, states, frames, heard)
        x = x + through(f"{name}fc2", layer.activation_fn(through(f"{name}fc1", norm(f"{name}final_layer_norm", x))))
    predicting = torch.cat([own[len(text.prompt) - 1 :] for own, text in zip(x.split(sizes), texts, strict=True)])
    penalty = torch.zeros(model.config.vocab_size, device=states.device)
    penalty[suppressed] = _NEVER
    return linear(norm(f"{_DECODER}layer_norm", predicting), read("proj_out.weight")) + penalty


class Forcing:
    """A loaded Whisper as the teacher or the student of a distillation. Only its decoder's end is trained."""

    def __init__(
        self,
        model: Any,
        template: Tensor,
        suppressed: list[int],
        transcribe: Callable[[Sequence[Any], Sequence[Encoded]], list[Transcription]],
    ) -> None:
        self._model = model
        self._suppressed = suppressed
        self.transcribe = transcribe
        with torch.inference_mode():
            self.sketcher = Sketcher(model.get_encoder(), template)
        self._weights = dict(model.named_parameters(remove_duplicate=False))
        layers = model.get_decoder().layers
        count = max(1, _MOST_TRAINED // sum(weight.numel() for weight in layers[0].parameters()))
        parts = (f"{_DECODER}layer_norm.", *(f"{_DECODER}layers.{depth}." for depth in range(len(layers))[-count:]))
        self.trained = [name for name in self._weights if name.startswith(parts)]

    def encode(self, prepared: Sequence[Any]) -> list[Encoded]:
        with torch.inference_mode():
            encoded = [self.sketcher.encode(torch.tensor(clip.features)) for clip in prepared]
        return [Encoded(one.states.clone(), None if one.bias is None else one.bias.clone()) for one in encoded]

    def logits(
        self, encoded: Sequence[Encoded], texts: Sequence[Transcription], weights: Mapping[str, Tensor]
    ) -> Tensor:
        given = {name: weight.to(self._model.dtype) for name, weight in weights.items()}
        return forced_logits(self._model, (self._weights | given).__getitem__, encoded, texts, self._suppressed)
