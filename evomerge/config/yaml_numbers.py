"""Where YAML's own reading of numbers and dates would silently change what a person wrote."""

from itertools import pairwise
from typing import Any

from ruamel.yaml.constructor import ConstructorError, SafeConstructor
from ruamel.yaml.nodes import Node, ScalarNode, SequenceNode
from ruamel.yaml.representer import RoundTripRepresenter

_TAG = "tag:yaml.org,2002:"


class _Spelt:
    """A number that keeps its spelling, since where text is wanted `1.10` and `007` are not `1.1` and `7`."""

    spelling: str

    def __str__(self) -> str:
        return self.spelling


class _SpeltInt(_Spelt, int):
    """A whole number that keeps its spelling."""


class _SpeltFloat(_Spelt, float):
    """A float that keeps its spelling."""


class Constructor(SafeConstructor):
    """A YAML reader that keeps the spelling of numbers and dates, and refuses decimal commas."""

    def construct_number(self, node: ScalarNode) -> object:
        is_whole = str(node.tag).endswith("int")
        number = self.construct_yaml_int(node) if is_whole else self.construct_yaml_float(node)
        if str(number) == node.value:
            return number
        spelt = _SpeltInt(number) if is_whole else _SpeltFloat(number)
        spelt.spelling = node.value
        return spelt

    def construct_sequence(self, node: Any, deep: bool = False) -> Any:
        """`[0,3, 0,9]` would be four whole numbers."""
        pairs = list(pairwise(node.value)) if isinstance(node, SequenceNode) else []
        tight = [(a, b) for a, b in pairs if b.start_mark.index == a.end_mark.index + 1]
        if len(tight) < len(pairs) and any(a.tag == b.tag == f"{_TAG}int" for a, b in tight):
            raise ConstructorError(problem="this list seems to have a decimal comma", problem_mark=node.start_mark)
        return super().construct_sequence(node, deep)


class Representer(RoundTripRepresenter):
    """A YAML writer that spells numbers as they were read."""

    def represent_spelt(self, number: _Spelt) -> Node:
        return self.represent_scalar(f"{_TAG}{'int' if isinstance(number, int) else 'float'}", number.spelling)


Constructor.add_constructor(f"{_TAG}int", Constructor.construct_number)
Constructor.add_constructor(f"{_TAG}float", Constructor.construct_number)
Constructor.add_constructor(f"{_TAG}timestamp", Constructor.construct_yaml_str)
Representer.add_representer(_SpeltInt, Representer.represent_spelt)
Representer.add_representer(_SpeltFloat, Representer.represent_spelt)
