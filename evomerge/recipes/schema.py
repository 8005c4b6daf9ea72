"""What a JSON Schema says of the parts of a recipe that the merge methods declare."""

from collections import defaultdict
from typing import Any

from evomerge.config.schemas import number, switch
from evomerge.strategies.parameters import Parameter
from evomerge.strategies.registry import all_strategies

_NAMED_USERS = 4


def method_meanings() -> dict[str, str]:
    return {name: method.summary for method in all_strategies() for name in (method.name, *method.aliases)}


def parameters_schema() -> dict[str, Any]:
    """Those of any method."""
    users: dict[str, dict[str, Parameter]] = defaultdict(dict)
    for method in all_strategies():
        for parameter in method.parameters:
            users[parameter.name][method.name] = parameter
    properties = {name: {"description": _meanings(own), **_values(list(own.values()))} for name, own in users.items()}
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _meanings(parameters: dict[str, Parameter]) -> str:
    methods = defaultdict(list)
    for method, parameter in parameters.items():
        methods[parameter.meaning].append(method)
    return "\n".join(
        f"{', '.join(names[:_NAMED_USERS])}{' and others' * (len(names) > _NAMED_USERS)}: {meaning}."
        for meaning, names in methods.items()
    )


def _values(parameters: list[Parameter]) -> dict[str, Any]:
    """As `rules.py` reads them."""
    scalars = [switch() if is_switch else number() for is_switch in sorted({one.is_switch for one in parameters})]
    knots = [*scalars, {"type": "array", "items": {"anyOf": scalars}, "minItems": 1}]
    rule = {
        "type": "object",
        "properties": {
            "filter": {"type": ["string", "number", "null"], "description": "Text that a tensor's name must hold."},
            "value": {"anyOf": knots, "description": "One value, or a gradient from the first layer to the last."},
        },
        "required": ["value"],
        "additionalProperties": False,
    }
    return {"anyOf": [*knots, rule, {"type": "array", "items": rule, "minItems": 1}]}
