"""YAML files that people write: reading them into models, and saying where they are wrong."""

import io
import re
import unicodedata
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

from evomerge.config.yaml_extent import check_extent
from evomerge.config.yaml_numbers import Constructor, Representer
from evomerge.errors import InputError, suggest
from evomerge.files import read_text
from evomerge.limits import DOCUMENT_BYTES, DOCUMENT_VALUES
from evomerge.printing import printable

Keys = tuple[str | int, ...]

ANY_CASE = BeforeValidator(lambda name: str(name).lower())
"""For a `Literal` of names."""

_WORDING = {
    "missing": "this key is required. Add it.",
    "model_type": "expected `key: value` entries here.",
    "dict_type": "expected `key: value` entries here.",
    "list_type": "expected a list here, such as [a, b].",
    "too_short": "it is empty. Add an entry.",
    "string_too_short": "it is empty. Fill it in.",
}
_LOOKALIKE = re.compile("[\u00a0\u00ad\u2000-\u2015\u2018-\u201f\u202a-\u202f\u2060\u2212\u3000\ufeff\uff01-\uff5e]")
"""What word processors, web pages and input methods put in place of spaces, quotes, hyphens and letters."""

_REMEDIES = {
    "character '\\t'": "Replace the tab with spaces.",
    "character '`'": "Remove the ``` lines round the text.",
    "duplicate key": "Write each key once.",
    "another document": "Remove the `---` line.",
    "escape": "Put single quotes round a path with backslashes.",
    "decimal comma": "Write 0.5 with a point, or put a space after every comma.",
    "": "Indent alike, start a title or note with #, and put single quotes round text with special signs.",
}
"""By a part of the parser's complaint."""

_ESCAPED = re.compile("[\x00-\x1f\x85\xa0\u2028\u2029]")


NO_FILE = "<mapping>"
"""The name that stands for the file of a document which a program has given. Its folder is where paths start."""


class FieldError(ValueError):
    """What a validator found wrong, and under which keys of its section."""

    def __init__(self, message: str, *keys: str | int) -> None:
        super().__init__(message)
        self.keys = keys


def lower_keys(content: Any, but: Container[str] = ()) -> Any:
    """Of a mapping whose keys are ours, and not the user's own names. Of two that come to be the same, neither is."""
    if not isinstance(content, Mapping):
        return content
    keys = [key.lower() if isinstance(key, str) and key not in but else key for key in content]
    uses = Counter(keys)
    return {new if uses[new] == 1 else old: content[old] for old, new in zip(content, keys, strict=True)}


class Section(BaseModel):
    """A mapping in a user's file. An unknown key is an error, but letter case is free. A blank counts as absent.

    A field's docstring is what an editor shows of it, by way of the JSON Schema.
    """

    model_config = ConfigDict(
        frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False, str_min_length=1, use_attribute_docstrings=True
    )

    unsupported: ClassVar[Mapping[str, str]] = {}
    """Keys that other tools know, each with the remedy."""

    never_blank: ClassVar[tuple[str, ...]] = ()
    """Optional keys whose absence changes so much that a blank is more likely a slip."""

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, content: Any) -> Any:
        if not isinstance(content, Mapping):
            return content
        content = lower_keys(content)
        for key in content:
            if key in cls.unsupported:
                raise FieldError(f"this key is not supported. {cls.unsupported[key]}", key)
            if key not in cls.model_fields:
                raise FieldError(_unknown(str(key), content[key], list(cls.model_fields)), key)
            if key in cls.never_blank and content[key] is None:
                raise FieldError("it has no value. Give it one, or remove the key.", key)
        return {key: value for key, value in content.items() if value is not None}

    @classmethod
    def parse(cls, content: object, file: Path | None = None) -> Self:
        try:
            return cls.model_validate(content)
        except ValidationError as failure:
            error = failure.errors()[0]
            keys = error["loc"]
            cause = error.get("ctx", {}).get("error")
            if isinstance(cause, FieldError):
                keys += cause.keys
                message = str(cause)
            else:
                message = _WORDING.get(error["type"]) or _misfit(error["type"], error["msg"], error["input"])
            if content is None:
                message = f"the file is empty: {message}"
            place = describe_place(file, keys) or cls.__name__.lower()
            raise InputError(f"{place}: {message}{_hidden_cause(file, keys)}") from None


def _unknown(key: str, value: object, known: Sequence[str]) -> str:
    if key.lower() in known:
        return "this key is there twice, in different letter case. Remove one."
    if value is None and ":" in key:
        return "unknown key. Put a space after the colon."
    if value is None and key.isdigit():
        return "unknown key. If it is part of a number, write that with a point and no comma, as in 1200.5."
    return f"unknown key. {suggest(key, known)}"


def _misfit(kind: str, rule: str, value: object) -> str:
    if kind == "string_type" and value is None:
        return "it has no value. Give it one."
    if kind == "string_type":
        return f"expected text, not {value!r:.60}. Put quotes round text such as '{{model}}', '[a]' or 'true'."
    return f"{rule}, not {value!r:.60}."


def read_yaml(path: Path) -> Any:
    return parse_yaml(_text_of(path), path)


def parse_yaml(text: str, path: Path | str) -> Any:
    """As YAML 1.2, in which `no` is Norwegian, `1e-3` a number, a date text and a repeated key an error."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = Constructor
    try:
        check_extent(YAML(typ="safe", pure=True).parse(text), path, DOCUMENT_VALUES, DOCUMENT_BYTES)
        return yaml.load(text)
    except InputError:
        raise
    except MarkedYAMLError as error:
        problem = re.sub(r" with value .*", "", error.problem, flags=re.DOTALL)
        line = error.problem_mark.line
        remedy = next(remedy for part, remedy in _REMEDIES.items() if part in problem)
        cause = _lookalike(text, line, line - 1)
        raise InputError(f"{path}, line {line + 1}: not valid YAML ({problem}). {remedy}{cause}") from None
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(
            f"{path}, line {line}: it holds the control character U+{error.character:04X}. Save it as plain UTF-8 text."
        ) from None
    except Exception as error:  # Tags and directives can make the parser raise nearly anything.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(f"{path}: not valid YAML ({cause}). Save it as plain text.") from None


def _text_of(path: Path) -> str:
    """YAML allows tabs at the end of a line and before a comment, but its parser does not."""
    return re.sub(r"(?<![ \t])( *+)\t[ \t]*+(?=#|$)", r"\1 ", read_text(path, DOCUMENT_BYTES), flags=re.MULTILINE)


def format_yaml(content: object) -> str:
    yaml = YAML()
    yaml.width = 4096
    yaml.Representer = Representer
    text = io.StringIO()
    yaml.dump(content, text)
    return text.getvalue()


def describe_place(file: Path | None, keys: Sequence[str | int]) -> str:
    """Such as `study.yaml, line 7, domains.fr.dev`."""
    where = [str(file), f"line {_find(file, keys)[0] + 1}"] if file and file.name != NO_FILE else []
    return printable(", ".join(filter(None, [*where, ".".join(map(str, keys))])))


@contextmanager
def blame(file: Path | None, *keys: str | int) -> Iterator[None]:
    """Put the place in a user's file in front of any InputError of the block."""
    try:
        yield
    except InputError as error:
        if place := describe_place(file, keys):
            raise InputError(f"{place}: {error}{_hidden_cause(file, keys)}") from None
        raise


def _find(file: Path, keys: Sequence[str | int]) -> tuple[int, Node | None]:
    """The line, from 0, and the value of the deepest of the keys that the file has."""
    node = YAML(typ="safe", pure=True).compose(_text_of(file))
    line = 0
    for key in map(str, keys):
        children = {}
        if isinstance(node, MappingNode):
            children = {str(name.value): (name, value) for name, value in node.value}
        elif isinstance(node, SequenceNode):
            children = {str(index): (item, item) for index, item in enumerate(node.value)}
        if not (child := children.get(key) or lower_keys(children).get(key)):
            break
        line, node = child[0].start_mark.line, child[1]
    return line, node


def _hidden_cause(file: Path | None, keys: Sequence[str | int]) -> str:
    """A sentence on what the eye would miss at a place that is refused, or nothing."""
    if not file or file.name == NO_FILE:
        return ""
    line, node = _find(file, keys)
    values = [value for _, value in node.value] if isinstance(node, MappingNode) else [node]
    if any(isinstance(one, ScalarNode) and one.style == '"' and _ESCAPED.search(one.value) for one in values):
        return " Between double quotes a backslash starts an escape: use single quotes, or forward slashes."
    return _lookalike(read_text(file), line)


def _lookalike(text: str, *numbers: int) -> str:
    lines = dict(enumerate(text.split("\n")))
    for number in numbers:
        if found := _LOOKALIKE.search(lines.get(number, "").partition(" #")[0]):
            sign = f"U+{ord(found[0]):04X}, {unicodedata.name(found[0]).lower()}"
            return f" Line {number + 1} has an unusual character in column {found.start() + 1} ({sign})."
    return ""
