"""Text from users' files, made safe to show."""

import re

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
"""What a terminal obeys, what breaks a line or turns it round, and what has no encoding."""


def printable(text: str, but: str = "") -> str:
    r"""With control characters spelt out, as `\n` and `\x1b`, except for those in `but`."""
    return _CONTROL.sub(lambda sign: sign[0] if sign[0] in but else ascii(sign[0])[1:-1], text)
