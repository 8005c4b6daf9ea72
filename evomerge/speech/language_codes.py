"""Finding a language among a model's own codes, which follow no one standard."""

from collections.abc import Collection
from contextlib import suppress
from functools import cache

import langcodes
from langcodes.data_dicts import MACROLANGUAGES

from evomerge.speech.languages import find_language

_KINDRED = 10
"""The largest of CLDR's distances at which a macrolanguage and its member stand for each other, as `no` and `nb` do."""


def own_code(written: str, codes: Collection[str]) -> str | None:
    """The one among `codes` that means this tag or name. None if there is none, or several mean it equally well."""
    if written in codes:
        return written
    for code in codes:
        if _bare(code) == _bare(written):
            return code
    return _nearest(written, tuple(codes))


@cache
def _nearest(written: str, codes: tuple[str, ...]) -> str | None:
    wanted = _language(written)
    if not wanted:
        return None
    known = {code: language for code in codes if (language := _language(code))}
    fitting = [code for code in known if known[code].language == wanted.language]
    fitting = fitting or [code for code in known if _are_kindred(wanted, known[code])]
    # Of several, the one in the likeliest script wins, and then one that is not said to be a dialect.
    ranks = {code: (langcodes.tag_distance(wanted, known[code]), "-dialect_" in code) for code in fitting}
    best = [code for code in fitting if ranks[code] == min(ranks.values())]
    return best[0] if len(best) == 1 else None


def _bare(code: str) -> str:
    return code.strip("<|> ").lower()


def _language(written: str) -> langcodes.Language | None:
    """MMS names a script in words, as in `srp-script_latin`."""
    tag, _, script = _bare(written).partition("-script_")
    found = find_language(tag)
    if not found:
        return None
    language = langcodes.Language.get(found.to_tag())  # A name may give a code that has been replaced.
    with suppress(LookupError):
        return language.update(langcodes.find_name("script", script, "en")) if script else language
    return language


def _are_kindred(wanted: langcodes.Language, known: langcodes.Language) -> bool:
    member, group = wanted.language, known.language
    if MACROLANGUAGES.get(group) == member:
        member, group = group, member
    return MACROLANGUAGES.get(member) == group and langcodes.tag_distance(member, group) <= _KINDRED
