"""The language that a user's spelling of it stands for."""

from contextlib import suppress
from functools import cache

import langcodes


@cache
def find_language(written: str | None) -> langcodes.Language | None:
    """From a tag or a name: `tr`, `tur`, `tr_tr`, `<|tr|>`, `Turkish` or `Türkçe`."""
    bare = (written or "").strip("<|>_ ")
    for tag in (bare, bare.replace("_", "-").partition("-")[0]):
        if langcodes.tag_is_valid(tag):
            language = langcodes.Language.get(tag).prefer_macrolanguage()
            return language if language.language else None
    with suppress(LookupError):
        return langcodes.find(bare).prefer_macrolanguage() if bare else None
    return None
