"""A parameter's value in a recipe: a scalar, a gradient over the layers, or either under name filters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pydantic import FiniteFloat, TypeAdapter, ValidationError

from evomerge.config.documents import FieldError, Keys, lower_keys
from evomerge.strategies.parameters import Parameter, Value

_SWITCH = TypeAdapter(bool)
_NUMBER = TypeAdapter(FiniteFloat)
_SHARES = ("density", "gamma", "select_topk")


@dataclass(frozen=True)
class Rule:
    """A parameter's values for tensors whose names hold `filter`, spread evenly from the first layer to the last."""

    filter: str
    knots: tuple[Value, ...]
    is_share: bool = False
    """Of a tensor's entries. It is floored to a count, so even its last bit must be as in mergekit."""

    def at(self, position: float) -> Value:
        index, share = divmod(position * (len(self.knots) - 1), 1)
        left = self.knots[int(index)]
        if share == 0 or isinstance(left, bool):
            return left
        right = self.knots[int(index) + 1]
        return (1 - share) * left + share * right if self.is_share else left + share * (right - left)


def value_for(rules: Sequence[Rule], name: str, position: float) -> Value | None:
    """By the first rule that applies to a tensor. `position` is 0 at the first layer and 1 at the last."""
    return next((rule.at(position) for rule in rules if rule.filter in name), None)


def general(rules: Sequence[Rule]) -> Rule:
    """The one that applies where no filter does."""
    return next((rule for rule in rules if not rule.filter), rules[0])


def parse_rules(written: object, parameter: Parameter, keys: Keys) -> list[Rule]:
    items = written if isinstance(written, list) else [written]
    is_share = parameter.name in _SHARES
    if not any(isinstance(item, Mapping) for item in items):
        return [Rule("", _parse_knots(written, parameter, keys), is_share)]
    rules = []
    for item in map(lower_keys, items):
        if not isinstance(item, Mapping) or set(item) - {"filter"} != {"value"}:
            raise FieldError(f"write each entry as {{filter: TEXT, value: VALUE}}, not {item!r}.", *keys)
        text = "" if item.get("filter") in (None, "*") else str(item["filter"])
        rules.append(Rule(text, _parse_knots(item["value"], parameter, keys), is_share))
    return rules


def _parse_knots(written: object, parameter: Parameter, keys: Keys) -> tuple[Value, ...]:
    items = written if isinstance(written, list) and written else [written]
    try:
        knots = tuple((_SWITCH if parameter.is_switch else _NUMBER).validate_python(item) for item in items)
    except ValidationError:
        expected = "true or false" if parameter.is_switch else "a number such as 0.5, or a list of numbers"
        raise FieldError(f"expected {expected}, not {written!r}.", *keys) from None
    low, high = parameter.limits
    if not all(low <= knot <= high for knot in knots):
        raise FieldError(f"it must lie between {low} and {high}, not {written!r}.", *keys)
    return knots
