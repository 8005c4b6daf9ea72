"""What a set's writing tells about how to score it. Writing without spaces between words is scored by character."""

from collections.abc import Sequence

import regex

from evomerge.speech.languages import find_language
from evomerge.speech.utterance import Utterance

_SIGN = r"[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Thai}\p{Lao}\p{Myanmar}\p{Khmer}\p{Tibetan}]"
_LETTER = regex.compile(rf"(?=\p{{L}}){_SIGN}")
_SPACE = regex.compile(rf"(?<={_SIGN}) | (?={_SIGN})")
_UNIT = regex.compile(rf"{_SIGN}|(?:(?!{_SIGN})\S)+")
_UNSPACED = ("Hani", "Hans", "Hant", "Jpan", "Hira", "Kana", "Thai", "Laoo", "Mymr", "Khmr", "Tibt")
_TURKIC_I = regex.compile("[\u0130\u0131]")
_EXAMINED = 1000


def without_idle_spaces(text: str) -> str:
    """Beside such writing a space is a corpus's segmentation, or was punctuation. It is nothing to get right."""
    return _SPACE.sub("", text)


def units_of(text: str) -> tuple[str, ...]:
    """Its words, and in such writing its signs."""
    return tuple(_UNIT.findall(text))


def is_unspaced(utterances: Sequence[Utterance]) -> bool:
    """Whether most are in such a language, by their tag or by their letters."""

    def unspaced(utterance: Utterance) -> bool:
        if _script_of(utterance.language) in _UNSPACED:
            return True
        # A sign stands for about as much as three letters do.
        return 4 * len(_LETTER.findall(utterance.text)) > sum(map(str.isalpha, utterance.text))

    spoken = _examined(utterances)
    return 2 * sum(map(unspaced, spoken)) > len(spoken)


def likely_language(utterances: Sequence[Utterance]) -> str | None:
    """Whose spelling rules to apply to those that name none: the others' one language, or Turkish by its letters."""
    named = {utterance.language for utterance in utterances if find_language(utterance.language)}
    if named:
        return named.pop() if len(named) == 1 else None
    spoken = _examined(utterances)
    return "tr" if 4 * sum(bool(_TURKIC_I.search(one.text)) for one in spoken) > len(spoken) else None


def _examined(utterances: Sequence[Utterance]) -> list[Utterance]:
    return [utterance for utterance in utterances[:: len(utterances) // _EXAMINED + 1] if utterance.text.strip()]


def _script_of(language: str | None) -> str | None:
    found = find_language(language)
    return found.maximize().script if found else None
