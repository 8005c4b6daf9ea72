"""JSON Schemas of the files that people write, made from the models that read them.

They hold only keywords that mean the same from draft 7 on. A validator that takes a shorthand declares it with
`json_schema_input_type`. What takes two keys or the disk to judge is left to the readers.
"""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from evomerge.config.documents import Section

_NULL = {"type": "null"}
_NUMBER = r"^\s*[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?\s*$"
_SWITCHES = ("true", "false", "yes", "no", "on", "off")


@dataclass(frozen=True)
class Described:
    """An annotation that gives a type's schema, for one that is checked by code. It is made only when asked for."""

    make: Callable[[], JsonSchemaValue]

    def __get_pydantic_json_schema__(self, *_: object) -> JsonSchemaValue:
        return self.make()


def json_schema(model: type[Section], title: str) -> JsonSchemaValue:
    return {"title": title, **model.model_json_schema(schema_generator=_AsWritten)}


def choice(names: Collection[str], prefix: str = "") -> JsonSchemaValue:
    """Names for an editor to offer, with their meanings if they are a mapping. They pass in any letter case."""
    if isinstance(names, Mapping):
        offered: list[JsonSchemaValue] = [{"const": name, "description": meaning} for name, meaning in names.items()]
    else:
        offered = [{"enum": list(names)}]
    return {"anyOf": [*offered, matching(f"^{prefix}{any_case(names)}$")]}


def listing(names: Collection[str]) -> JsonSchemaValue:
    """Some of them, as a list or as text with commas."""
    some = matching(f"^[ ,]*({any_case(names)}([ ,]+|$))+$")
    return {"anyOf": [{"type": "array", "items": choice(names), "minItems": 1}, some]}


def matching(pattern: str) -> JsonSchemaValue:
    return {"type": "string", "pattern": pattern}


def any_case(names: Collection[str]) -> str:
    """A pattern for any of them. Those of JSON Schema have no flags."""
    signs = "|".join(re.sub(r"[][\\^$.|?*+(){}]", r"\\\g<0>", name) for name in names)
    return "(" + re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", signs) + ")"


def number(kind: str = "number") -> JsonSchemaValue:
    """Also in quotes."""
    return {"type": [kind, "string"], "pattern": _NUMBER}


def switch() -> JsonSchemaValue:
    return {"anyOf": [{"type": "boolean"}, matching(f"^{any_case(_SWITCHES)}$")]}


class _AsWritten(GenerateJsonSchema):
    """A schema generator that allows what a `Section` does: blanks, any letter case and numbers in quotes."""

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        written = super().model_schema(schema)
        for key in ("title", "description"):  # A class's name and docstring are for developers.
            written.pop(key, None)
        for key, field in written["properties"].items():
            if key not in written.get("required", ()):
                written["properties"][key] = _optional(field, may_be_blank=key not in schema["cls"].never_blank)
        return {**written, "additionalProperties": False}

    def function_before_schema(self, schema: Any) -> JsonSchemaValue:
        written = super().function_before_schema(schema)
        # What is done to a name before it is compared is to fold its case.
        return choice(written["enum"]) if "enum" in written else written

    def str_schema(self, schema: Any) -> JsonSchemaValue:
        return {**super().str_schema(schema), "type": ["string", "number"]}

    def int_schema(self, schema: Any) -> JsonSchemaValue:
        return {**super().int_schema(schema), **number("integer")}

    def float_schema(self, schema: Any) -> JsonSchemaValue:
        return {**super().float_schema(schema), **number()}

    def bool_schema(self, schema: Any) -> JsonSchemaValue:
        return switch()

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _optional(field: JsonSchemaValue, may_be_blank: bool) -> JsonSchemaValue:
    notes: JsonSchemaValue = {key: field.pop(key) for key in ("description", "default") if key in field}
    if isinstance(notes.get("default"), dict | list | None):  # An editor would type it all out.
        notes.pop("default", None)
    forms = [form for form in (field["anyOf"] if list(field) == ["anyOf"] else [field]) if form != _NULL]
    return {**notes, "anyOf": [*forms, _NULL] if may_be_blank else forms}
