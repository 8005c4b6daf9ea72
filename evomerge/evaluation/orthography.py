"""Spellings that a language takes for the same: with or without capitals, and with or without optional marks."""

import unicodedata
from functools import cache

import icu
import regex

from evomerge.speech.languages import find_language

_CYRILLIC_VOWEL = r"[\u0430\u0435\u0438\u043e\u0443\u044a\u044b\u044d-\u044f\u0451\u0454\u0456\u0457]"
_OPTIONAL = regex.compile(
    rf"""
    (?<=[ij])\u0307                           # What case rules leave of a capital İ, or add in Lithuanian.
    | (?<={_CYRILLIC_VOWEL})[\u0300\u0301]    # Stress.
    | (?<!\S)\p{{M}}+                         # On no letter, as when an accent was typed for an apostrophe.
    | \u0640                                  # Tatweel, which stretches a word.
    """,
    regex.VERBOSE,
)
_VOWEL_POINTS = regex.compile(r"(?<=[\p{Arabic}\p{Hebrew}])\p{Mn}+")
_ALWAYS_POINTED = ("yi", "ks")
"""Yiddish and Kashmiri spell with the marks that Hebrew and Arabic may leave out."""

_SAME_LETTERS = {
    "ru": str.maketrans("\u0451\u0450\u045d", "\u0435\u0435\u0438"),  # The dots of yo are optional, as stress is.
    "fa": str.maketrans("\u064a\u0643", "\u06cc\u06a9"),  # Arabic keyboards' yeh and kaf.
    "ro": str.maketrans("şţ", "șț"),  # Older fonts' cedillas.
}
_FINAL_SIGMA = regex.compile(r"(?<=\p{L})\u03c3\b")


def folded(text: str, language: str | None) -> str:
    """In lower case and without optional marks. The text is in NFKC, and has no punctuation."""
    code = _code(language)
    text = icu.CaseMap.toLower(_locale(code), text)
    if text.isascii():
        return text
    text = _OPTIONAL.sub("", text)
    if code not in _ALWAYS_POINTED:
        text = _VOWEL_POINTS.sub("", text)
    text = _FINAL_SIGMA.sub("\u03c2", text).translate(_SAME_LETTERS.get(code, {}))
    return unicodedata.normalize("NFC", text)


def respelt(hypothesis: list[str], reference: list[str], language: str | None) -> list[str]:
    """The hypothesis's words, spelt as the reference's wherever only capitals hide the difference.

    Capitals lose German's ß and Greek's accents. To take those from every word would forgive real errors.
    """
    # Greek's rules touch no other script, so they serve where the language is unknown.
    locale = _locale(_code(language) or "el")
    by_capitals = {icu.CaseMap.toUpper(locale, word): word for word in reference}
    known = {folded(word, language) for word in reference}

    def spelling(word: str) -> str:
        twin = by_capitals.get(icu.CaseMap.toUpper(locale, word), word)
        return twin if (word.isupper() or twin.isupper()) and folded(word, language) not in known else word

    return list(map(spelling, hypothesis))


def _code(language: str | None) -> str:
    found = find_language(language)
    return found.language if found else ""


@cache
def _locale(code: str) -> icu.Locale:
    return icu.Locale(code)
