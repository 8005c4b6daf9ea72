"""What is done to references and hypotheses before errors are counted."""

import unicodedata
from collections.abc import Callable

Normalizer = Callable[[str], str]


def plain(text: str) -> str:
    """NFKC and lower case, with punctuation and symbols as spaces. Combining marks stay: in Hindi they are vowels."""
    folded = unicodedata.normalize("NFKC", text).lower()
    return none(folded.translate({ord(sign): " " for sign in set(folded) if unicodedata.category(sign)[0] in "PS"}))


def none(text: str) -> str:
    """Only white space is evened out, since jiwer does not split words at a lone tab."""
    return " ".join(text.split())


NORMALIZERS: dict[str, Normalizer] = {"plain": plain, "none": none}
