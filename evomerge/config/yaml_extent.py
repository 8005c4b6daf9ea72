"""How large a YAML text is with its aliases written out. The parser's events tell, before anything is built."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from evomerge.errors import InputError
from evomerge.limits import YAML_DEPTH, YAML_VALUE_CHARACTERS, in_units


@dataclass
class _Extent:
    """The size of a YAML node, with all that it holds."""

    values: int = 0
    characters: int = 0
    depth: int = 0


def check_extent(events: Iterable[Any], name: object, most_values: int, most_bytes: int) -> None:
    """Of ruamel.yaml's events or PyYAML's, which are named alike. What a `<<` key merges in is an alias like any."""
    anchored: dict[str | None, _Extent] = {}
    unclosed = [_Extent()]
    values = characters = 0

    for event in events:
        kind = type(event).__name__
        place = f"{name}, line {event.start_mark.line + 1}"
        if kind in ("MappingEndEvent", "SequenceEndEvent"):
            done = unclosed.pop()
        elif kind == "AliasEvent":
            done = anchored.get(event.anchor, _Extent())  # An unknown one is for the loader to refuse.
            if any(done is outer for outer in unclosed):
                raise InputError(f"{place}: the alias *{event.anchor} stands inside what it names. Remove it.")
            values, characters = values + done.values, characters + done.characters
        elif kind == "ScalarEvent":
            done = anchored[event.anchor] = _Extent(1, len(event.value))
            values, characters = values + 1, characters + done.characters
            if done.characters > YAML_VALUE_CHARACTERS:
                raise InputError(
                    f"{place}: this value has more than {YAML_VALUE_CHARACTERS:,} characters, which is the limit. "
                    "Check that it is the right file, and that its quotes are closed."
                )
        elif kind in ("MappingStartEvent", "SequenceStartEvent"):
            anchored[event.anchor] = opened = _Extent(1, 0, 1)
            unclosed.append(opened)
            done, values = _Extent(), values + 1
        else:
            continue
        outer = unclosed[-1]
        outer.values += done.values
        outer.characters += done.characters
        outer.depth = max(outer.depth, done.depth + 1)
        if len(unclosed) - 1 + done.depth > YAML_DEPTH:
            raise InputError(f"{place}: it is nested more than {YAML_DEPTH} deep, which is the limit. Flatten it.")
        if values > most_values or characters > most_bytes:
            limit = f"{most_values:,} values" if values > most_values else in_units(most_bytes)
            raise InputError(
                f"{place}: with its aliases written out it has more than {limit}, which is the limit. Shorten it."
            )
