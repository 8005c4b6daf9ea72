"""A smooth count of errors, from one teacher-forced pass along a normalised reference.

Models differ in case and punctuation, which a normaliser takes away. So tokens that are spelt alike without them count
as one, and a token that is only punctuation is no rival.
"""

import unicodedata
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_CONTENDERS = 16
"""The likeliest tokens at a position. The others have next to no share."""

_SHARPNESS = 2.0
"""Probabilities are raised to this power, which brings the count nearer to that of greedy decoding."""


class ErrorCounter:
    """Sums, over a reference's tokens, the chance that the model would write another."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._spellings: dict[int, str | int] = {}

    def counts(self, logits: Tensor, references: Sequence[Sequence[int]]) -> list[float]:
        """There is a row of logits for each token of each reference."""
        best, contenders = logits.topk(min(_CONTENDERS, logits.shape[1]))
        wanted = [self._spelling(token) for reference in references for token in reference]
        spelt = [[self._spelling(token) for token in row] for row in contenders.tolist()]
        is_word = torch.tensor([[one != "" for one in row] for row in spelt])
        is_right = torch.tensor([[one == target for one in row] for row, target in zip(spelt, wanted, strict=True)])
        shares = (best.cpu() * _SHARPNESS).masked_fill(~is_word, -torch.inf).softmax(dim=1).nan_to_num()
        errors = (1 - (shares * is_right).sum(dim=1)).clamp(0) * torch.tensor([one != "" for one in wanted])
        return [round(float(own.sum()), 4) for own in errors.split(list(map(len, references)))]

    def _spelling(self, token: int) -> str | int:
        """Its letters and digits. A special token, or a part of a character, is like no other."""
        if token not in self._spellings:
            text = self._tokenizer.decode([token], skip_special_tokens=True, clean_up_tokenization_spaces=False)
            kept = "".join(sign for sign in text.casefold() if unicodedata.category(sign)[0] not in "PZ")
            self._spellings[token] = kept if text and "\N{REPLACEMENT CHARACTER}" not in text else token
        return self._spellings[token]
