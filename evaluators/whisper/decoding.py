"""Greedy decoding that checks many guessed tokens in each pass of Whisper's decoder.

A token is kept only if it is the model's own arg-max given the tokens before it, so the result is that of ordinary
greedy decoding.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .attention import Encoded
from .decoder import Decoder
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

    def on(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The tokens that are always suppressed, and those that are at first."""
        always, first = (torch.tensor(one, dtype=torch.long) for one in (self.suppressed, self.suppressed_first))
        return always.to(device), first.to(device)


class _Row:
    """One utterance being decoded."""

    def __init__(self, prompt: Sequence[int], draft: Sequence[int]) -> None:
        self.prompt = list(prompt)
        self.draft = draft
        self.done: list[int] = []
        self.finished = False
        self.cached = 0
        """The positions whose keys and values are valid."""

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
    decoder = Decoder(model, encoded)
    suppressed, suppressed_first = rules.on(decoder.device)
    active = rows = [_Row(prompt, draft) for prompt, draft in zip(prompts, drafts, strict=True)]
    while active:
        guesses = [guess(row.done, row.draft)[: rules.max_new_tokens - len(row.done) - 1] for row in active]
        fed = [(row.prompt + row.done)[row.cached :] + guessed for row, guessed in zip(active, guesses, strict=True)]
        states = decoder.forward(fed, [row.cached for row in active])
        sizes = [len(guessed) + 1 for guessed in guesses]
        if is_first := not active[0].cached:  # Of a prompt, only the last token predicts.
            parts = states.split(list(map(len, fed)))
            states = torch.cat([own[-size:] for own, size in zip(parts, sizes, strict=True)])
        logits = model.proj_out(states).index_fill_(1, suppressed, -torch.inf)
        if is_first:
            firsts = torch.tensor([0, *accumulate(sizes[:-1])], device=decoder.device)
            logits[firsts[:, None], suppressed_first] = -torch.inf
        for row, guessed, chosen in zip(active, guesses, _argmax(logits).split(sizes), strict=True):
            row.accept(guessed, chosen.tolist(), rules)
        active = [active[place] for place in decoder.keep([not row.finished for row in active])]
    return [row.done for row in rows]


def detect_languages(model: Any, encoded: Sequence[Encoded]) -> list[int]:
    """For each clip, the language token that is likeliest after the start token."""
    generation, count = model.generation_config, len(encoded)
    states = Decoder(model, encoded).forward([[generation.decoder_start_token_id]] * count, [0] * count)
    languages = sorted(generation.lang_to_id.values())
    return [languages[index] for index in _argmax(states @ model.proj_out.weight[languages].T).tolist()]


def _argmax(logits: Tensor) -> Tensor:
    """On the CPU, NumPy's is several times faster than PyTorch's."""
    return logits.argmax(dim=1).cpu() if logits.is_cuda else torch.from_numpy(logits.float().numpy().argmax(axis=1))
