"""Greedy decoding that checks many guessed tokens in each pass of Whisper's decoder.

A token is kept only if it is the model's own arg-max given the tokens before it, so the result is that of ordinary
greedy decoding. The utterances of a batch are packed end to end, without padding: they share the passes over the
weights, which bound the speed, and each attends to its own cache.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .drafts import guess


@dataclass(frozen=True)
class GreedyRules:
    end: int
    suppressed: list[int]
    suppressed_first: list[int]
    max_new_tokens: int


class _Row:
    """One utterance being decoded."""

    def __init__(self, decoder: Any, encoded: Tensor, prompt: Sequence[int], draft: Sequence[int], limit: int) -> None:
        self.prompt, self.draft = list(prompt), draft
        self.done: list[int] = []
        self.finished = False
        self.cached = 0
        """The positions whose keys and values are valid. Those of rejected guesses are simply overwritten."""

        self.audio = [_keys_and_values(layer.encoder_attn, encoded).contiguous() for layer in decoder.layers]
        _, heads, _, width = self.audio[0].shape
        self.text = encoded.new_empty(len(decoder.layers), 2, heads, len(prompt) + limit, width)

    def accept(self, guessed: Sequence[int], chosen: Sequence[int], rules: GreedyRules) -> None:
        """Take the model's choices up to and including the first that departs from the guess."""
        for token, expected in zip(chosen, [*guessed, None], strict=True):
            if token != rules.end:
                self.done.append(token)
            self.finished = token == rules.end or len(self.done) == rules.max_new_tokens
            if self.finished or token != expected:
                break
        self.cached = len(self.prompt) + len(self.done) - 1


def decode(
    model: Any,
    encoded: Sequence[Tensor],
    prompts: Sequence[Sequence[int]],
    drafts: Sequence[Sequence[int]],
    rules: GreedyRules,
) -> list[list[int]]:
    """The tokens after each prompt, without the end token. Each of `encoded` is (frames, width)."""
    decoder = model.get_decoder()
    rows = [_Row(decoder, *given, rules.max_new_tokens) for given in zip(encoded, prompts, drafts, strict=True)]
    while active := [row for row in rows if not row.finished]:
        guesses = [guess(row.done, row.draft)[: rules.max_new_tokens - len(row.done) - 1] for row in active]
        fed = [(row.prompt + row.done)[row.cached :] + guessed for row, guessed in zip(active, guesses, strict=True)]
        states = _forward(decoder, active, fed)
        sizes = [len(guessed) + 1 for guessed in guesses]
        logits = model.proj_out(torch.cat([state[-size:] for state, size in zip(states, sizes, strict=True)]))
        logits[:, rules.suppressed] = -torch.inf
        for row, guessed, scores in zip(active, guesses, logits.split(sizes), strict=True):
            if not row.done:
                scores[0, rules.suppressed_first] = -torch.inf
            row.accept(guessed, scores.argmax(dim=1).tolist(), rules)
    return [row.done for row in rows]


def _forward(decoder: Any, rows: Sequence[_Row], fed: Sequence[list[int]]) -> Sequence[Tensor]:
    """For each row, the final states of the tokens fed to it, as (tokens, width)."""
    sizes = [len(tokens) for tokens in fed]
    positions = [torch.arange(row.cached, row.cached + size) for row, size in zip(rows, sizes, strict=True)]
    visible = [torch.arange(int(span[-1]) + 1) <= span[:, None] for span in positions]
    x = decoder.embed_tokens(torch.tensor([token for tokens in fed for token in tokens]))
    x = x + decoder.embed_positions.weight[torch.cat(positions)]

    for depth, layer in enumerate(decoder.layers):
        normed = layer.self_attn_layer_norm(x)
        memories = []
        for row, new in zip(rows, _keys_and_values(layer.self_attn, normed).split(sizes, dim=2), strict=True):
            memory = row.text[depth, :, :, : row.cached + new.shape[2]]
            memory[:, :, row.cached :] = new
            memories.append(memory)
        x = x + _attend(layer.self_attn, normed, sizes, memories, visible)
        audio = [row.audio[depth] for row in rows]
        x = x + _attend(layer.encoder_attn, layer.encoder_attn_layer_norm(x), sizes, audio, [None] * len(rows))
        x = x + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))
    return decoder.layer_norm(x).split(sizes)


def _by_head(attention: Any, x: Tensor) -> Tensor:
    """(tokens, width) to (heads, tokens, head width)."""
    return x.unflatten(1, (attention.num_heads, -1)).transpose(0, 1)


def _keys_and_values(attention: Any, x: Tensor) -> Tensor:
    """(2, heads, tokens, head width)."""
    return torch.stack([_by_head(attention, attention.k_proj(x)), _by_head(attention, attention.v_proj(x))])


def _attend(
    attention: Any, x: Tensor, sizes: list[int], memories: Sequence[Tensor], masks: Sequence[Tensor | None]
) -> Tensor:
    queries = _by_head(attention, attention.q_proj(x)).split(sizes, dim=1)
    heard = [
        scaled_dot_product_attention(query[None], memory[:1], memory[1:], attn_mask=mask)[0]
        for query, memory, mask in zip(queries, memories, masks, strict=True)
    ]
    return attention.out_proj(torch.cat(heard, dim=1).transpose(0, 1).flatten(1))
