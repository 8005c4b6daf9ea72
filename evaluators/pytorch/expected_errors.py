"""Smooth counts of errors along a normalised reference, from one pass and without decoding.

Models differ in case and punctuation, which a normaliser takes away. So tokens that are spelt alike without them count
as one, and a token that is only punctuation is no rival.
"""

import math
import unicodedata
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import ctc_loss, pad

from evomerge.evaluation.counts import align
from evomerge.evaluation.normalizers import plain

_CONTENDERS = 16
"""The likeliest tokens at a position. The others have next to no share."""

_SHARPNESS = 2.0
"""Probabilities are raised to this power, which brings the count nearer to that of greedy decoding."""

_FLOOR = 1e-4
"""In a loss over alignments, no step is less likely than this. So a sure error costs its logarithm, and counts as 1."""

_FRAMES_AT_ONCE = 16

Joint = Callable[[slice], tuple[Tensor, Tensor | None]]
"""For some frames of a transducer, the (frames, tokens so far, ·) logits of its vocabulary and of any durations."""


class ErrorCounter:
    """Counts the errors that a model is likely to make."""

    def __init__(self, spell: Callable[[int], str]) -> None:
        """`spell` gives a token's text, which for a special one is empty."""
        self._spell = spell
        self._spellings: dict[int, str | int] = {}
        self._classes = torch.empty(0, dtype=torch.long)

    def counts(self, logits: Tensor, references: Sequence[Sequence[int]]) -> list[float]:
        """For a decoder: the sum of the chances that it writes another token. Each has a row of `logits`."""
        best, contenders = logits.topk(min(_CONTENDERS, logits.shape[1]))
        wanted = [self._spelling(token) for reference in references for token in reference]
        spelt = [[self._spelling(token) for token in row] for row in contenders.tolist()]
        is_word = torch.tensor([[one != "" for one in row] for row in spelt])
        is_right = torch.tensor([[one == target for one in row] for row, target in zip(spelt, wanted, strict=True)])
        shares = (best.float().cpu() * _SHARPNESS).masked_fill(~is_word, -torch.inf).softmax(dim=1).nan_to_num()
        errors = (1 - (shares * is_right).sum(dim=1)).clamp(0) * torch.tensor([one != "" for one in wanted])
        return [round(float(own.sum()), 4) for own in errors.split(list(map(len, references)))]

    def tokens_of(self, reference: str, encode: Callable[[str], Sequence[int]]) -> list[int]:
        """Those that have letters or digits. They are in capitals if the model lacks small letters."""
        variants = [[t for t in encode(text) if not self._is_silent(t)] for text in (reference, reference.upper())]
        letters = [sum(len(self._spell(token).strip()) for token in own) for own in variants]
        return variants[letters[1] > 2 * letters[0]]

    def ctc(self, logits: Tensor, tokens: Sequence[int], blank: int) -> float:
        """From the CTC loss of (frames, vocabulary) logits. Tokens that write no letter count as the blank."""
        classes = self._classes_of(logits.shape[1], blank)
        kinds, labels = torch.cat([classes[[blank]], classes[list(tokens)]]).unique(return_inverse=True)
        shares = _sharpened(logits).cpu() @ (classes[:, None] == kinds).float()
        frames, length = torch.tensor([len(shares), len(tokens)])
        loss = ctc_loss((shares + _FLOOR).log(), labels[1:], frames, length, reduction="sum")
        return _in_errors(float(loss), len(tokens))

    def transducer(
        self, joint: Joint, frames: int, tokens: Sequence[int], blank: int, durations: Sequence[int] | None
    ) -> float:
        """From the loss of an RNN-T, or with `durations` of a TDT (Xu et al., arXiv 2304.06795)."""
        steps = [self._steps(*joint(slice(at, at + _FRAMES_AT_ONCE)), tokens, blank) for at in _starts(frames)]
        blanks, writes = (torch.cat(part)[:frames].double() for part in zip(*steps, strict=True))
        skips = [max(1, duration) for duration in durations] if durations else [1]  # As in greedy decoding.
        return _in_errors(-_likelihood(blanks, skips, writes, durations or [0]), len(tokens))

    def _steps(self, logits: Tensor, timing: Tensor | None, tokens: Sequence[int], blank: int) -> tuple[Tensor, Tensor]:
        """The log-probabilities of a blank and of the next token, each as (frames, tokens so far, durations)."""
        classes = self._classes_of(logits.shape[2], blank).to(logits.device)
        is_rival = classes != classes[blank]
        is_rival[blank] = True
        shares = _sharpened(logits.masked_fill(~is_rival, -torch.inf))
        right = (shares[:, :-1] * (classes[list(tokens), None] == classes)).sum(dim=2)
        lengths = 0.0 if timing is None else (timing.float() * _SHARPNESS).log_softmax(dim=2).cpu()
        blanks, writes = (
            (one.cpu()[..., None] + _FLOOR).log() + lengths for one in (shares[..., blank], pad(right, (0, 1)))
        )
        return blanks, writes

    def _classes_of(self, size: int, blank: int) -> Tensor:
        """A number for each token, which those that are spelt alike share. The silent ones have 0."""
        if len(self._classes) != size:
            numbers: dict[str | int, int] = {"": 0}
            spellings = (
                "" if token == blank or self._is_silent(token) else self._spelling(token) for token in range(size)
            )
            self._classes = torch.tensor([numbers.setdefault(one, len(numbers)) for one in spellings])
        return self._classes

    def _is_silent(self, token: int) -> bool:
        return self._spelling(token) == "" or not self._spell(token)

    def _spelling(self, token: int) -> str | int:
        """Its letters and digits. A special token, or a part of a character, is like no other."""
        if token not in self._spellings:
            text = self._spell(token)
            kept = "".join(sign for sign in text.casefold() if unicodedata.category(sign)[0] not in "PZ")
            self._spellings[token] = kept if text and "\N{REPLACEMENT CHARACTER}" not in text else token
        return self._spellings[token]


def decoded_errors(reference: str, hypothesis: str) -> float:
    """In words, for a model that cannot be taken along a reference."""
    edits = align(plain(reference), plain(hypothesis), "wer")
    return edits.substitutions + edits.deletions + edits.insertions


def _starts(frames: int) -> range:
    return range(0, frames, _FRAMES_AT_ONCE)


def _sharpened(logits: Tensor) -> Tensor:
    return (logits.float() * _SHARPNESS).softmax(dim=-1).nan_to_num()


def _in_errors(loss: float, tokens: int) -> float:
    """A reference that no alignment fits counts as lost."""
    return round(max(0.0, loss / -math.log(_FLOOR)), 4) if math.isfinite(loss) else float(tokens)


def _likelihood(blanks: Tensor, skips: Sequence[int], writes: Tensor, durations: Sequence[int]) -> float:
    """The forward algorithm. A blank of the n-th kind moves on by `skips[n]` frames, and a token by `durations[n]`."""
    frames, positions, _ = blanks.shape
    arrived = blanks.new_full((frames + max(*skips, *durations), positions), -torch.inf)
    arrived[0, 0] = 0
    for frame in range(frames):
        here = arrived[frame]
        if 0 in durations:
            run = pad(writes[frame, :-1, durations.index(0)], (1, 0)).cumsum(dim=0)
            here = run + (here - run).logcumsumexp(dim=0)
        for kind, skip in enumerate(skips):
            arrived[frame + skip] = arrived[frame + skip].logaddexp(here + blanks[frame, :, kind])
        for kind, duration in enumerate(durations):
            if duration:
                written = (here + writes[frame, :, kind])[:-1]
                arrived[frame + duration, 1:] = arrived[frame + duration, 1:].logaddexp(written)
    return float(arrived[frames:, -1].logsumexp(dim=0))
