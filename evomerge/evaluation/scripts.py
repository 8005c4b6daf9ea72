"""Writing that has no spaces between words, and is scored by character."""

from collections.abc import Sequence

import regex

from evomerge.speech.utterance import Utterance

_SIGN = r"[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Thai}\p{Lao}\p{Myanmar}\p{Khmer}\p{Tibetan}]"
_LETTER = regex.compile(rf"(?=\p{{L}}){_SIGN}")
_SPACE = regex.compile(rf"(?<={_SIGN}) | (?={_SIGN})")
_LANGUAGES = {
    *("zh", "zho", "cmn", "chinese", "mandarin", "yue", "cantonese", "ja", "jpn", "japanese", "th", "tha", "thai"),
    *("lo", "lao", "my", "mya", "burmese", "myanmar", "km", "khm", "khmer", "bo", "bod", "tibetan"),
}
_EXAMINED = 1000


def without_idle_spaces(text: str) -> str:
    """Beside such writing a space is a corpus's segmentation, or was punctuation. It is nothing to get right."""
    return _SPACE.sub("", text)


def is_unspaced(utterances: Sequence[Utterance]) -> bool:
    """Whether most are in such a language, by their tag or by their letters."""

    def unspaced(utterance: Utterance) -> bool:
        code = regex.split("[-_]", (utterance.language or "").strip("<|> ").lower())[0]
        # A sign stands for about as much as three letters do.
        return code in _LANGUAGES or 4 * len(_LETTER.findall(utterance.text)) > sum(map(str.isalpha, utterance.text))

    spoken = [utterance for utterance in utterances[:: len(utterances) // _EXAMINED + 1] if utterance.text.strip()]
    return 2 * sum(map(unspaced, spoken)) > len(spoken)
