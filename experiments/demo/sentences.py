"""Draw a domain's train, dev and test sentences from its grammar."""

import itertools
import random
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path

GRAMMARS = Path(__file__).parent / "grammars"
SPLIT_SIZES = {"dev": 20, "test": 20, "train": 112}
WORDS_PER_SENTENCE = range(8, 13)


def words(text: str) -> list[str]:
    """What scoring sees: lower case, with punctuation as spaces."""
    return re.findall(r"[^\W_]+", text.lower())


def draw_splits(domain: str, seed: int) -> dict[str, list[str]]:
    stream = _distinct_sentences(domain, random.Random(seed))
    splits = {split: list(itertools.islice(stream, size)) for split, size in SPLIT_SIZES.items()}
    _check_disjoint(splits)
    return splits


def _distinct_sentences(domain: str, rng: random.Random) -> Iterator[str]:
    grammar = tomllib.loads((GRAMMARS / f"{domain}.toml").read_text(encoding="utf-8"))
    # Dealing from shuffled decks, unlike independent draws, gives every term about the same share of each split.
    decks = {slot: _deal(terms, rng) for slot, terms in grammar["slots"].items()}
    seen: set[str] = set()
    for template in _deal(grammar["templates"], rng):
        sentence = re.sub(r"\{(\w+)\}", lambda slot: next(decks[slot[1]]), template)
        if sentence not in seen and len(words(sentence)) in WORDS_PER_SENTENCE:
            seen.add(sentence)
            yield sentence


def _deal(cards: list[str], rng: random.Random) -> Iterator[str]:
    while True:
        yield from rng.sample(cards, len(cards))


def _check_disjoint(splits: dict[str, list[str]]) -> None:
    spoken = {split: {" ".join(words(sentence)) for sentence in sentences} for split, sentences in splits.items()}
    for first, second in itertools.combinations(spoken, 2):
        if common := spoken[first] & spoken[second]:
            raise ValueError(f"{first} and {second} share sentences: {sorted(common)}")
