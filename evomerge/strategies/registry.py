"""The merge methods, by name."""

from evomerge.documents import Keys, Mistake
from evomerge.errors import suggest
from evomerge.strategies.interpolation import Linear, Slerp
from evomerge.strategies.regmean import RegMean
from evomerge.strategies.strategy import MergeStrategy
from evomerge.strategies.task_vectors import Dare, DareLinear, DareTies, TaskArithmetic, Ties, TiesDare

_STRATEGIES = (Linear(), Slerp(), TaskArithmetic(), Ties(), Dare(), DareLinear(), DareTies(), TiesDare(), RegMean())


def all_strategies() -> tuple[MergeStrategy, ...]:
    return _STRATEGIES


def find_strategy(name: str, keys: Keys = ()) -> MergeStrategy:
    """By name or alias, in any letter case. `keys` say where in a file the name stands."""
    known = {spelling: strategy for strategy in _STRATEGIES for spelling in (strategy.name, *strategy.aliases)}
    if name.lower() not in known:
        raise Mistake(f"unknown merge method '{name}'. {suggest(name, known)}", *keys)
    return known[name.lower()]
