"""Parts of a data set. They depend on the seed and on the clips' order and speakers, not on their format or place."""

from collections.abc import Callable, Hashable, Sequence
from random import Random
from typing import TypeVar

from evomerge.errors import InputError
from evomerge.speech.utterance import Utterance

_T = TypeVar("_T")
_GROUPINGS: tuple[Callable[[Utterance], Hashable], ...] = (
    lambda utterance: utterance.speaker or (str(utterance.audio),),
    lambda utterance: str(utterance.audio),
    lambda utterance: utterance.id,
)
"""What keeps clips on one side of a split. The first that gives two groups is used."""


def subsample(utterances: Sequence[Utterance], limit: int, seed: int) -> list[Utterance]:
    """In their own order. A larger sample holds a smaller one."""
    return [utterances[index] for index in sorted(_shuffled(range(len(utterances)), f"limit {seed}")[:limit])]


def split(utterances: Sequence[Utterance], test_share: float, seed: int) -> dict[str, list[Utterance]]:
    """Into dev and test, as near to the share as whole groups come."""
    for group_of in _GROUPINGS:
        groups: dict[Hashable, list[int]] = {}
        for index, utterance in enumerate(utterances):
            groups.setdefault(group_of(utterance), []).append(index)
        if len(groups) > 1:
            break
    else:
        raise InputError(f"{utterances[0].place}: one clip cannot be split into dev and test. Add more.")
    order = _shuffled(list(groups.values()), f"split {seed}")
    wanted = test_share * len(utterances)
    test: set[int] = set()
    for group in order:
        if len(test) + len(group) / 2 <= wanted and len(test) + len(group) < len(utterances):
            test.update(group)
    if not test:
        smallest = min(order, key=len)
        test = set(smallest)
    return {
        "dev": [utterance for index, utterance in enumerate(utterances) if index not in test],
        "test": [utterances[index] for index in sorted(test)],
    }


def _shuffled(items: Sequence[_T], seed: str) -> list[_T]:
    # Python promises the stream of random() across its versions, and not that of shuffle().
    generator = Random(seed)
    return sorted(items, key=lambda _: generator.random())
