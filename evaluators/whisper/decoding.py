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

from .attention import Encoded, by_head, feed_forward, keys_and_values
from .drafts import guess, runaway_period


@dataclass(frozen=True)
class GreedyRules:
    """The tokens that greedy decoding may not choose, and when it ends."""

    end: int
    suppressed: list[int]
    suppressed_first: list[int]
    max_new_tokens: int
    stops_runaways: bool = False
    """End a transcript that has begun to repeat itself. That departs from greedy decoding."""


class _Row:
    """One utterance being decoded."""

    def __init__(self, decoder: Any, encoded: Encoded, prompt: Sequence[int], draft: Sequence[int], limit: int) -> None:
        self.prompt, self.draft = list(prompt), draft
        self.done: list[int] = []
        self.finished = False
        self.cached = 0
        """The positions whose keys and values are valid. Those of rejected guesses are simply overwritten."""

        self.audio = [keys_and_values(layer.encoder_attn, encoded.states) for layer in decoder.layers]
        self.bias = encoded.bias
        _, heads, _, width = self.audio[0].shape
        self.text = encoded.states.new_empty(len(decoder.layers), 2, heads, len(prompt) + limit, width)

    def accept(self, guessed: Sequence[int], chosen: Sequence[int], rules: GreedyRules) -> None:
        """Take the model's choices up to and including the first that departs from the guess."""
        for token, expected in zip(chosen, [*guessed, None], strict=True):
            if token != rules.end:
                self.done.append(token)
            self.finished = token == rules.end or len(self.done) == rules.max_new_tokens
            if self.finished or token != expected:
                break
        if rules.stops_runaways and runaway_period(self.done):
            self.finished = True
        self.cached = len(self.prompt) + len(self.done) - 1


def decode(
    model: Any,
    encoded: Sequence[Encoded],
    prompts: Sequence[Sequence[int]],
    drafts: Sequence[Sequence[int]],
    rules: GreedyRules,
) -> list[list[int]]:
    """The tokens after each prompt, without the end token."""
    decoder = model.get_decoder()
    rows = [_Row(decoder, *given, rules.max_new_tokens) for given in zip(encoded, prompts, drafts, strict=True)]
    while active := [row for row in rows if not row.finished]:
        guesses = [guess(row.done, row.draft)[: rules.max_new_tokens - len(row.done) - 1] for row in active]
        fed = [(row.prompt + row.done)[row.cached :] + guessed for row, guessed in zip(active, guesses, strict=True)]
        states = _forward(decoder, active, fed)
        sizes = [len(guessed) + 1 for guessed in guesses]
        logits = model.proj_out(torch.cat([state[-size:] for state, size in zip(states, sizes, strict=True)]))
        logits[:, rules.suppressed] = -torch.inf
        for row, scores in zip(active, logits.split(sizes), strict=True):
            if not row.done:
                scores[0, rules.suppressed_first] = -torch.inf
        for row, guessed, chosen in zip(active, guesses, _argmax(logits).split(sizes), strict=True):
            row.accept(guessed, chosen.tolist(), rules)
    return [row.done for row in rows]


def detect_language(model: Any, encoded: Encoded) -> int:
    """The language token that is likeliest after the start token."""
    decoder, generation = model.get_decoder(), model.generation_config
    start = [generation.decoder_start_token_id]
    [state] = _forward(decoder, [_Row(decoder, encoded, start, (), 0)], [start])
    languages = sorted(generation.lang_to_id.values())
    return languages[int((model.proj_out.weight[languages] @ state[0]).argmax())]


def _argmax(logits: Tensor) -> Tensor:
    """On the CPU, NumPy's is several times faster than PyTorch's."""
    return logits.argmax(dim=1).cpu() if logits.is_cuda else torch.from_numpy(logits.float().numpy().argmax(axis=1))


def _forward(decoder: Any, rows: Sequence[_Row], fed: Sequence[list[int]]) -> Sequence[Tensor]:
    """For each row, the final states of the tokens fed to it, as (tokens, width)."""
    sizes = [len(tokens) for tokens in fed]
    device = decoder.embed_tokens.weight.device
    known = [torch.arange(row.cached + size, device=device) for row, size in zip(rows, sizes, strict=True)]
    positions = [span[row.cached :] for row, span in zip(rows, known, strict=True)]
    visible = [span <= new[:, None] for span, new in zip(known, positions, strict=True)]
    x = decoder.embed_tokens(torch.tensor([token for tokens in fed for token in tokens], device=device))
    x = x + decoder.embed_positions.weight[torch.cat(positions)]

    for depth, layer in enumerate(decoder.layers):
        normed = layer.self_attn_layer_norm(x)
        memories = []
        for row, new in zip(rows, keys_and_values(layer.self_attn, normed).split(sizes, dim=2), strict=True):
            memory = row.text[depth, :, :, : row.cached + new.shape[2]]
            memory[:, :, row.cached :] = new
            memories.append(memory)
        x = x + _attend(layer.self_attn, normed, sizes, memories, visible)
        audio = [row.audio[depth] for row in rows]
        x = x + _attend(layer.encoder_attn, layer.encoder_attn_layer_norm(x), sizes, audio, [row.bias for row in rows])
        x = x + feed_forward(layer, x)
    return decoder.layer_norm(x).split(sizes)


def _attend(
    attention: Any, x: Tensor, sizes: list[int], memories: Sequence[Tensor], masks: Sequence[Tensor | None]
) -> Tensor:
    queries = by_head(attention, attention.q_proj(x)).split(sizes, dim=1)
    attended = [
        scaled_dot_product_attention(query[None], memory[:1], memory[1:], attn_mask=mask)[0]
        for query, memory, mask in zip(queries, memories, masks, strict=True)
    ]
    return attention.out_proj(torch.cat(attended, dim=1).transpose(0, 1).flatten(1))
