"""What befalls files: bytes lost, repeated or changed, and values of the wrong kind or size."""

import copy
import json

from hypothesis import note
from hypothesis import strategies as st

CHANCES = st.randoms(use_true_random=True)

_SCRAPS = (
    *(sign.encode() for sign in "\0\t\n\r \"'\\,:;|#*&!?%-+@[]{}09\x1b\x85\u2028\ufeff²٣"),
    *(b"\xff", b"\xff" * 4, b"\xff" * 7 + b"\x7f", b"\0" * 8, b"\0\0\0\x40", b"9" * 5000, b"x" * 300, b"[" * 3000),
    *(b"1e999", b"nan", b"null", b"\\u0000", b"\\ud800", b"&a ", b"*a ", b"<<: ", b"? ", b"\n---\n", b"%YAML 1.3\n"),
    *(f"!!{tag} ".encode() for tag in ("binary", "bool", "float", "int", "omap", "pairs", "set", "python/name:a.b")),
)
_VALUES = (
    *(None, True, False, 0, -1, 1, 3, 0.5, 1e-320, 1e308, -1e308, float("nan"), float("inf"), 10**9, 2**64, 10**400),
    *("", " ", ".", "a", "a+b", "no/such", "\0", "a\0+b", "\ud800", "x" * 300, "x" * 300 + "/x", "9" * 5000, "²"),
    *("(", "a{99999999999}", "~nobody-at-all", "*\0", [], [[]], [None], [1], [0, 1], ["a", "a"], [{}], {}, {"a": None}),
    *({"a": {"b": []}}, {"path": "a"}, {"model": []}),
)


def damage_bytes(path, chance, within=None):
    """In one to three places among its first bytes."""
    content = bytearray(path.read_bytes())
    for _ in range(chance.choice([1, 1, 2, 3])):
        at, size = chance.randrange(min(len(content), within or len(content)) + 1), chance.choice([1, 1, 2, 8, 40])
        scrap = chance.choice(_SCRAPS)
        end, new = chance.choice(
            [
                (at, scrap),
                (at + len(scrap), scrap),
                (at + 1, chance.randbytes(1)),
                (at + 1, bytes(byte ^ 1 << chance.randrange(8) for byte in content[at : at + 1])),
                (at + size, b""),
                (at, content[at : at + size]),
                (len(content), b""),
            ]
        )
        note(f"{path.name}[{at}:{end}] = {bytes(new)!r:.60}")
        content[at:end] = new
    path.write_bytes(content)


def damaged(content, chance):
    """A copy in which one value is gone or is another."""
    content = copy.deepcopy(content)
    places = list(_places(content))
    holder, key = chance.choice(places)
    if chance.random() < 0.1:
        note(f"without {key}")
        del holder[key]
    else:
        other, its_key = chance.choice(places)
        holder[key] = copy.deepcopy(other[its_key] if chance.random() < 0.15 else chance.choice(_VALUES))
        note(f"{key} = {holder[key]!a:.60}")
    return content


def damage_json(path, chance):
    if chance.random() < 0.25:
        damage_bytes(path, chance)
    else:
        path.write_text(json.dumps(damaged(json.loads(path.read_text()), chance)))


def _places(holder):
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from _places(holder[key])
