"""Beam search over a batch of clips, by the rules of Transformers' `generate`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .attention import Encoded
from .decoder import Decoder
from .decoding import GreedyRules

_UNUSED = -1e9
"""The score with which all beams but one start, so that they do not all take the same first token."""


@dataclass(frozen=True)
class BeamRules:
    """How hypotheses of different lengths are compared, and when a clip's search ends."""

    length_penalty: float
    early_stopping: bool | str


class _Hypothesis(NamedTuple):
    """Tokens and their summed log-probability, which once they have ended is divided by their penalised length."""

    score: float
    tokens: list[int]


class _Search:
    """The beams of one clip, and its best hypotheses that have ended."""

    def __init__(self, beams: int, rules: GreedyRules, ending: BeamRules) -> None:
        self._rules = rules
        self._ending = ending
        self.running = [_Hypothesis(_UNUSED * bool(beam), []) for beam in range(beams)]
        self.ended: list[_Hypothesis] = []
        self.is_open = True

    def advance(self, scores: Sequence[float], beams: Sequence[int], tokens: Sequence[int]) -> list[int]:
        """Given the best continuations in falling order. Returns the beam that each new one continues."""
        width, length = len(self.running), len(self.running[0].tokens) + 1
        is_last = length == self._rules.max_new_tokens
        going_on = []
        for rank, (score, beam, token) in enumerate(zip(scores, beams, tokens, strict=True)):
            written = self.running[beam].tokens + [token] * (token != self._rules.end)
            if token != self._rules.end and not is_last:
                going_on.append((beam, _Hypothesis(score, written)))
            elif rank < width:
                self.ended.append(_Hypothesis(score / length**self._ending.length_penalty, written))
        self.ended = sorted(self.ended, key=lambda one: -one.score)[:width]
        if is_last:
            self.is_open = False
            return list(range(width))
        self.running = [hypothesis for _, hypothesis in going_on[:width]]
        self.is_open = len(self.ended) < width or self._may_improve(length)
        return [beam for beam, _ in going_on[:width]]

    def _may_improve(self, length: int) -> bool:
        penalty, stopping = self._ending.length_penalty, self._ending.early_stopping
        hoped = self._rules.max_new_tokens if stopping == "never" and penalty > 0 else length
        return stopping is not True and self.running[0].score / hoped**penalty > self.ended[-1].score


def search_beams(
    model: Any,
    encoded: Sequence[Encoded],
    prompts: Sequence[Sequence[int]],
    beams: int,
    rules: GreedyRules,
    ending: BeamRules,
) -> list[list[int]]:
    """The best tokens after each prompt, without the end token. The prompts have one length."""
    decoder = Decoder(model, encoded, beams)
    suppressed, suppressed_first = rules.on(decoder.device)
    active = searches = [_Search(beams, rules, ending) for _ in prompts]
    fed, cached = [list(prompt) for prompt in prompts for _ in range(beams)], 0
    while active:
        states = decoder.forward(fed, [cached] * len(fed)).unflatten(0, (len(fed), -1))[:, -1]
        scores = model.proj_out(states).float().log_softmax(dim=1).index_fill_(1, suppressed, -torch.inf)
        if not cached:
            scores.index_fill_(1, suppressed_first, -torch.inf)
        cached += len(fed[0])
        scores += torch.tensor([[one.score] for search in active for one in search.running], device=decoder.device)
        # Twice the beams, since each of them may end here.
        best, places = (one.cpu() for one in scores.view(len(active), -1).topk(2 * beams))
        choices = zip(
            best.tolist(), (places // scores.shape[1]).tolist(), (places % scores.shape[1]).tolist(), strict=True
        )
        followed = [search.advance(*own) for search, own in zip(active, choices, strict=True)]
        decoder.follow([clip * beams + beam for clip, own in enumerate(followed) for beam in own], cached)
        active = [active[place] for place in decoder.keep([search.is_open for search in active])]
        fed = [one.tokens[-1:] for search in active for one in search.running]
    return [search.ended[0].tokens for search in searches]
