"""Guessing the next tokens from a neighbouring model's transcript. A wrong guess costs time and nothing else."""

from collections.abc import Sequence

_LONGEST_ANCHOR = 3
_LOOKAHEAD = 12
_RUNAWAY_TOKENS, _RUNAWAY_REPEATS = 24, 4


def guess(done: Sequence[int], draft: Sequence[int]) -> list[int]:
    """The tokens likely to follow `done`."""
    if list(done) == list(draft[: len(done)]):
        return list(draft[len(done) :])
    for size in range(min(_LONGEST_ANCHOR, len(done)), 0, -1):
        anchor = list(done[-size:])
        # A model that repeats itself is its own best draft.
        if size == _LONGEST_ANCHOR and (ends := _ends_of(anchor, done[:-1])):
            return (list(done[ends[-1] :]) * _LOOKAHEAD)[: max(_LOOKAHEAD, len(done) // 2)]
        if ends := _ends_of(anchor, draft):
            end = min(ends, key=lambda end: abs(end - len(done)))
            return list(draft[end : end + _LOOKAHEAD])
    # The last token is not in the draft, so it probably stands in for one that is.
    return list(draft[len(done) : len(done) + _LONGEST_ANCHOR])


def runaway_period(done: Sequence[int]) -> int | None:
    """The length of the phrase that the tokens end by repeating, so often that they are unlikely to stop."""
    for period in range(1, len(done) // _RUNAWAY_REPEATS + 1):
        span = max(_RUNAWAY_TOKENS, _RUNAWAY_REPEATS * period)
        if span <= len(done) and done[-span:-period] == done[period - span :]:
            return period
    return None


def _ends_of(anchor: list[int], tokens: Sequence[int]) -> list[int]:
    return [end for end in range(len(anchor), len(tokens) + 1) if list(tokens[end - len(anchor) : end]) == anchor]
