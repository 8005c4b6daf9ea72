"""The merge methods by name: ours, those of installed packages, and those of files that the user has named."""

import inspect
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from evomerge.config.documents import FieldError, Keys
from evomerge.config.plugins import (
    STRATEGIES,
    check_classes,
    code_version,
    file_plugins,
    load_plugin,
    plugin_names,
    reserve,
    unload_plugin,
)
from evomerge.errors import InputError, suggest
from evomerge.files import hash_values
from evomerge.strategies import dropping, interpolation, selective, spherical, subspaces, task_vectors
from evomerge.strategies.pcb import Pcb
from evomerge.strategies.regmean import RegMean
from evomerge.strategies.strategy import MergeStrategy

_OURS: tuple[MergeStrategy, ...] = (
    interpolation.Linear(),
    interpolation.Passthrough(),
    spherical.Slerp(),
    spherical.QuaternionSlerp(),
    spherical.NuSlerp(),
    spherical.MultiSlerp(),
    spherical.Karcher(),
    spherical.ModelStock(),
    task_vectors.TaskArithmetic(),
    task_vectors.Ties(),
    task_vectors.WholeModelTies(),
    task_vectors.Breadcrumbs(),
    task_vectors.BreadcrumbsTies(),
    dropping.Dare(),
    dropping.DareLinear(),
    dropping.DareTies(),
    dropping.TiesDare(),
    dropping.Della(),
    dropping.DellaLinear(),
    selective.Sce(),
    selective.NearSwap(),
    selective.ArceeFusion(),
    selective.Ram(),
    selective.RamPlus(),
    Pcb(),
    subspaces.IsoC(),
    subspaces.IsoCts(),
    subspaces.IsoCtsNewtonSchulz(),
    subspaces.TsvM(),
    subspaces.TsvMNewtonSchulz(),
    subspaces.BoostedTsvM(),
    RegMean(),
)

_installed: dict[str, MergeStrategy] = {}
_unloaded: set[str] = set()
"""Installed methods that are not to come back unasked."""


def _spellings(strategies: Iterable[MergeStrategy]) -> dict[str, MergeStrategy]:
    return {spelling: strategy for strategy in strategies for spelling in (strategy.name, *strategy.aliases)}


reserve(STRATEGIES, _spellings(_OURS))


@cache
def _instance(kind: type[MergeStrategy], version: str) -> MergeStrategy:
    strategy = kind()
    strategy.version = version
    return strategy


def _loaded() -> tuple[MergeStrategy, ...]:
    from_files = {own.kind.name: _instance(own.kind, own.version) for own in file_plugins(STRATEGIES)}
    return *_OURS, *(_installed | from_files).values()


def _waiting() -> list[str]:
    """An installed method is imported only when it is asked for, so a broken one spoils no other."""
    return [name for name in plugin_names(STRATEGIES) if name not in _unloaded and name not in _spellings(_loaded())]


def all_strategies() -> tuple[MergeStrategy, ...]:
    for name in _waiting():
        with suppress(InputError):
            load_installed(name)
    return _loaded()


def find_strategy(name: str, keys: Keys = ()) -> MergeStrategy:
    """By name or alias, in any letter case. `keys` say where in a file the name stands."""
    known = _spellings(_loaded())
    if name.lower() in known:
        return known[name.lower()]
    if name.lower() not in _waiting():
        remedy = suggest(name, [*known, *_waiting()])
        raise FieldError(
            f"unknown merge method '{name}'. {remedy} For one of your own, name its file as a plug-in.", *keys
        )
    try:
        return load_installed(name.lower())
    except InputError as error:
        raise FieldError(str(error), *keys) from None


def load_installed(name: str) -> MergeStrategy:
    place = f"the installed method '{name}'"
    kind = load_plugin(STRATEGIES, name)
    if not (inspect.isclass(kind) and issubclass(kind, MergeStrategy) and getattr(kind, "name", None) == name):
        raise InputError(f"{place}: its entry point must name a MergeStrategy whose `name` is '{name}'.")
    check_classes([kind], place, [type(other) for other in _loaded() if other.name != name])
    version = code_version(kind, alone=hash_values(Path(inspect.getfile(kind)).read_bytes().hex()))
    _installed[name] = _instance(kind, version)
    _unloaded.discard(name)
    return _installed[name]


def unload(name: str) -> None:
    name = name.lower()
    if name in _spellings(_OURS):
        raise InputError(f"{name} is built in, and cannot be unloaded.")
    if name not in [strategy.name for strategy in _loaded()] + _waiting():
        raise InputError(f"no plug-in has a method '{name}'.")
    unload_plugin(STRATEGIES, name)
    _installed.pop(name, None)
    _unloaded.add(name)
