"""The merge methods."""

from dataclasses import dataclass

from evomerge.strategies.parameters import Parameter
from evomerge.strategies.registry import all_strategies


@dataclass(frozen=True)
class Method:
    name: str
    aliases: tuple[str, ...]
    summary: str
    needs_base: bool
    parameters: tuple[Parameter, ...]


def methods() -> list[Method]:
    """The merge methods and their parameters."""
    return [Method(s.name, s.aliases, s.summary, s.base_role == "origin", s.parameters) for s in all_strategies()]
