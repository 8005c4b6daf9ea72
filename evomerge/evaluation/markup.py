"""What corpora and editors leave in a transcript that nobody said."""

import html

import regex

_INVISIBLE = regex.compile(r"[[\p{Default_Ignorable_Code_Point}\p{Cc}]--[\s\x1c-\x1f]]", regex.V1)
_ENTITY = regex.compile(r"&#?\w{2,8};")

_CHILLUS = {"ണ": "ൺ", "ന": "ൻ", "ര": "ർ", "ല": "ൽ", "ള": "ൾ", "ക": "ൿ"}
_OLD_CHILLU = regex.compile(f"([{''.join(_CHILLUS)}])\u0d4d\u200d")
"""Before these Malayalam letters had code points, they were written with a joiner, which here is not idle."""

_SOUNDS = (
    "applause|beep|breath|breathing|cough|coughs|coughing|crosstalk|inaudible|indistinct|laugh|laughs|laughing|"
    "laughter|music|noise|pause|sigh|sighs|silence|unintelligible|applaudissements|rires|aplausos|risas|applaus"
)
_MARKER = regex.compile(
    rf"""
    \[laughter-(?P<word>[^\[\]]+)\]           # Switchboard's word that was said with a laugh.
    | \[[^\[\]]{{1,60}}\]
    | \{{[^{{}}]{{1,60}}\}}
    | (?<!<)<(?![\s<])[^<>]{{1,60}}(?<!\s)>   # Neither <<a quotation>> nor a < b > c.
    | \+\+\w+\+\+
    | [(*]\ ?(?:{_SOUNDS})\ ?[)*]             # Most other words in parentheses are read out.
    | (?<!\S)(?:%hesitation|(?-i:!SIL))\b
    | (?<=\p{{L}})\([2-9]\)(?!\S)             # Sphinx's and TED-LIUM's number of a pronunciation.
    """,
    regex.VERBOSE | regex.IGNORECASE,
)


def visible(text: str) -> str:
    """Without zero-width signs, soft hyphens, direction marks and the like. A word that held one stays one word."""
    return _INVISIBLE.sub("", _OLD_CHILLU.sub(lambda match: _CHILLUS[match[1]], text))


def unescaped(text: str) -> str:
    """`html.unescape` alone would also take the `&not` of `this&nothing`."""
    return _ENTITY.sub(lambda match: html.unescape(match[0]), text)


def without_markers(text: str) -> str:
    return _MARKER.sub(r" \g<word> ", text)
