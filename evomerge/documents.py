"""YAML files that people write: reading them into models, and saying where they are wrong."""

import io
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, SequenceNode

from evomerge.errors import InputError, suggest
from evomerge.files import read_text

Keys = tuple[str | int, ...]

_WORDING = {
    "missing": "this key is required. Add it.",
    "model_type": "expected `key: value` entries here.",
    "dict_type": "expected `key: value` entries here.",
    "list_type": "expected a list here, such as [a, b].",
    "too_short": "it is empty. Add an entry.",
}


class Mistake(ValueError):
    """What a validator found wrong, and under which keys of its section."""

    def __init__(self, message: str, *keys: str | int) -> None:
        super().__init__(message)
        self.keys = keys


class Section(BaseModel):
    """A mapping in a user's file. An unknown key is an error. A key left blank counts as absent."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False, str_min_length=1)

    unsupported: ClassVar[Mapping[str, str]] = {}
    """Keys that other tools know, each with the remedy."""

    never_blank: ClassVar[tuple[str, ...]] = ()
    """Optional keys whose absence changes so much that a blank is more likely a slip."""

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, content: Any) -> Any:
        if not isinstance(content, Mapping):
            return content
        for key in content:
            if key in cls.unsupported:
                raise Mistake(f"this key is not supported. {cls.unsupported[key]}", key)
            if key not in cls.model_fields:
                raise Mistake(f"unknown key. {suggest(str(key), cls.model_fields)}", key)
            if key in cls.never_blank and content[key] is None:
                raise Mistake("it has no value. Give it one, or remove the key.", key)
        return {key: value for key, value in content.items() if value is not None}

    @classmethod
    def parse(cls, content: object, file: Path | None = None) -> Self:
        try:
            return cls.model_validate(content)
        except ValidationError as failure:
            error = failure.errors()[0]
            keys, cause = error["loc"], error.get("ctx", {}).get("error")
            if isinstance(cause, Mistake):
                keys, message = (*keys, *cause.keys), str(cause)
            else:
                message = _WORDING.get(error["type"]) or f"{error['msg']}, not {error['input']!r:.60}."
            raise InputError(f"{describe_place(file, keys) or cls.__name__.lower()}: {message}") from None


def read_yaml(path: Path) -> Any:
    """As YAML 1.2, in which `no` is Norwegian, `1e-3` is a number and a repeated key is an error."""
    try:
        return YAML(typ="safe", pure=True).load(read_text(path))
    except MarkedYAMLError as error:
        problem = re.sub(r" with value .*", "", error.problem, flags=re.DOTALL)
        raise InputError(
            f"{path}, line {error.problem_mark.line + 1}: not valid YAML ({problem}). "
            "Indent with spaces, write each key once, and put single quotes round text with special signs."
        ) from None
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path}: not valid YAML ({str(error).splitlines()[0]}). Save it as plain text.") from None


def format_yaml(content: object) -> str:
    yaml, text = YAML(), io.StringIO()
    yaml.width = 4096
    yaml.dump(content, text)
    return text.getvalue()


def describe_place(file: Path | None, keys: Sequence[str | int]) -> str:
    """Such as `study.yaml, line 7, domains.fr.dev`."""
    where = [str(file), f"line {_line_of(file, keys)}"] if file else []
    return ", ".join(filter(None, [*where, ".".join(map(str, keys))]))


@contextmanager
def blame(file: Path | None, *keys: str | int) -> Iterator[None]:
    """Put the place in a user's file in front of any InputError of the block."""
    try:
        yield
    except InputError as error:
        if place := describe_place(file, keys):
            raise InputError(f"{place}: {error}") from None
        raise


def _line_of(file: Path, keys: Sequence[str | int]) -> int:
    """The line of the deepest of the keys that the file has."""
    node, line = YAML(typ="safe", pure=True).compose(read_text(file)), 0
    for key in keys:
        children = {}
        if isinstance(node, MappingNode):
            children = {str(name.value): (name, value) for name, value in node.value}
        elif isinstance(node, SequenceNode):
            children = {str(index): (item, item) for index, item in enumerate(node.value)}
        if str(key) not in children:
            break
        marked, node = children[str(key)]
        line = marked.start_mark.line
    return line + 1
