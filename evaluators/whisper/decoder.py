"""Passes of Whisper's decoder over a batch of clips, each of which may be fed another number of tokens.

The tokens lie end to end for the linear layers, which bound the speed, and are padded only to attend.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from .attention import Encoded, Ragged, audio_mask, feed_forward

_FIRST_ROOM = 32
"""Tokens. The cache doubles when it is full."""


def bytes_per_clip(config: Any, dtype: torch.dtype, beams: int) -> int:
    """For the longest transcript. The beams of a clip share its audio's keys and values."""
    positions = config.max_source_positions + beams * config.max_target_positions
    cached = 2 * config.decoder_layers * positions + 4 * config.max_source_positions
    return cached * config.d_model * dtype.itemsize


class Decoder:
    """The keys and values of some clips, and of the tokens so far. Each clip has `beams` rows, one after the other."""

    def __init__(self, model: Any, encoded: Sequence[Encoded], beams: int = 1) -> None:
        self._decoder = model.get_decoder()
        self._beams = beams
        states = torch.cat([one.states for one in encoded])
        self.device = states.device
        frames = Ragged([len(one.states) for one in encoded], self.device)
        self._mask = audio_mask(encoded, frames)
        self._audio: list[list[Tensor]] = []
        """For each layer, the keys and the values as (clips, heads, frames, head width)."""

        self._text: list[Tensor] = []
        """For each layer, (rows, tokens, 2, heads, head width). Those of rejected guesses are simply overwritten."""

        for layer in self._decoder.layers:
            attention, heads = layer.encoder_attn, layer.self_attn.num_heads
            projected = (frames.by_head(one(states), heads) for one in (attention.k_proj, attention.v_proj))
            self._audio.append([one.contiguous() for one in projected])
            self._text.append(states.new_zeros(len(encoded) * beams, _FIRST_ROOM, 2, heads, attention.head_dim))

    def forward(self, fed: Sequence[Sequence[int]], cached: Sequence[int]) -> Tensor:
        """The final states of all the tokens, end to end. A row's tokens follow the first `cached` that it has had."""
        decoder, layout = self._decoder, Ragged(list(map(len, fed)), self.device)
        places = [
            (token, row, start + offset)
            for row, (own, start) in enumerate(zip(fed, cached, strict=True))
            for offset, token in enumerate(own)
        ]
        tokens, rows, positions = torch.tensor(places).T.to(self.device)
        length = max(position for *_, position in places) + 1
        self._make_room(length)
        visible = torch.arange(length, device=self.device) <= layout.padded(positions[:, None])[:, None]
        x = decoder.embed_tokens(tokens) + decoder.embed_positions.weight[positions]

        for layer, text, audio in zip(decoder.layers, self._text, self._audio, strict=True):
            attention, normed = layer.self_attn, layer.self_attn_layer_norm(x)
            new = torch.stack([attention.k_proj(normed), attention.v_proj(normed)], dim=1)
            text[rows, positions] = new.unflatten(2, text.shape[3:])
            keys, values = text[:, :length].permute(2, 0, 3, 1, 4)
            queries = layout.by_head(attention.q_proj(normed), attention.num_heads)
            attended = scaled_dot_product_attention(queries, keys, values, visible)
            x = x + attention.out_proj(layout.packed(attended.transpose(1, 2)))

            attention = layer.encoder_attn
            queries = layout.padded(attention.q_proj(layer.encoder_attn_layer_norm(x)))
            queries = queries.view(len(fed) // self._beams, -1, *text.shape[3:]).transpose(1, 2)
            attended = scaled_dot_product_attention(queries, audio[0], audio[1], self._mask)
            x = x + attention.out_proj(layout.packed(attended.transpose(1, 2)))
            x = x + feed_forward(layer, x)
        return decoder.layer_norm(x)

    def follow(self, rows: Sequence[int], length: int) -> None:
        """Each row takes over the first `length` tokens of another."""
        sources = torch.tensor(rows, device=self.device)
        for text in self._text:
            text[:, :length] = text[:, :length].index_select(0, sources)

    def keep(self, is_kept: Sequence[bool]) -> list[int]:
        """Drop the other clips. Returns the earlier places of those that stay: the last ones move into the gaps."""
        count = sum(is_kept)
        movers = [place for place in range(count, len(is_kept)) if is_kept[place]]
        order = [place if is_kept[place] else movers.pop() for place in range(count)]

        def compacted(tensor: Tensor) -> Tensor:
            by_clip = tensor.unflatten(0, (len(is_kept), -1))
            for place, source in enumerate(order):
                if place != source:
                    by_clip[place] = by_clip[source]
            return by_clip[:count].flatten(0, 1)

        if 0 < count < len(is_kept):
            self._audio = [list(map(compacted, pair)) for pair in self._audio]
            self._text = list(map(compacted, self._text))
            self._mask = None if self._mask is None else compacted(self._mask)
        return order

    def _make_room(self, length: int) -> None:
        room = self._text[0].shape[1]
        if length > room:
            wanted = min(max(length, 2 * room), self._decoder.max_target_positions)
            for depth, text in enumerate(self._text):
                self._text[depth] = pad(text, (0, 0, 0, 0, 0, 0, 0, wanted - room))
