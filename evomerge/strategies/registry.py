"""The merge methods by name: ours, those of installed packages, and those of files that the user has named."""

from collections.abc import Iterable
from contextlib import suppress

from evomerge.config.documents import Keys, Mistake
from evomerge.config.plugins import STRATEGIES, plugin_names
from evomerge.errors import InputError, suggest
from evomerge.strategies import dropping, interpolation, selective, spherical, subspaces, task_vectors
from evomerge.strategies.loading import PluginFile, from_entry_point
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

_added: dict[str, tuple[MergeStrategy, PluginFile | None]] = {}
_unloaded: set[str] = set()
"""Installed methods that are not to come back unasked."""


def _spellings(strategies: Iterable[MergeStrategy]) -> dict[str, MergeStrategy]:
    return {spelling: strategy for strategy in strategies for spelling in (strategy.name, *strategy.aliases)}


def _loaded() -> tuple[MergeStrategy, ...]:
    return *_OURS, *(strategy for strategy, _ in _added.values())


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
        raise Mistake(
            f"unknown merge method '{name}'. {remedy} For one of your own, name its file as a plug-in.", *keys
        )
    try:
        return load_installed(name.lower())
    except InputError as error:
        raise Mistake(str(error), *keys) from None


def load_installed(name: str) -> MergeStrategy:
    _add([strategy := from_entry_point(name)], None)
    _unloaded.discard(name)
    return strategy


def load_file(file: PluginFile) -> list[MergeStrategy]:
    """Its methods replace those of an earlier version of the file."""
    if same := [strategy for strategy, source in _added.values() if source == file]:
        return same
    _add(strategies := file.strategies(), file)
    return strategies


def unload(name: str) -> None:
    name = name.lower()
    if name in _spellings(_OURS):
        raise InputError(f"{name} is built in, and cannot be unloaded.")
    if name not in _added and name not in _waiting():
        raise InputError(f"no plug-in has a method '{name}'.")
    _added.pop(name, None)
    _unloaded.add(name)


def loaded_files() -> tuple[PluginFile, ...]:
    """What another process must load to have the same methods, beside the installed packages."""
    return tuple(dict.fromkeys(file for _, file in _added.values() if file))


def _add(strategies: list[MergeStrategy], file: PluginFile | None) -> None:
    replaced = [name for name, (_, source) in _added.items() if file and source and source.path == file.path]
    replaced += [s.name for s in strategies if not file and s.name in _added and not _added[s.name][1]]
    taken = set(_spellings(strategy for strategy in _loaded() if strategy.name not in replaced))
    for spelling in (spelling for strategy in strategies for spelling in (strategy.name, *strategy.aliases)):
        if spelling in taken:
            raise InputError(f"{file.path if file else 'a plug-in'}: the name '{spelling}' is taken. Choose another.")
        taken.add(spelling)
    for name in replaced:
        del _added[name]
    _added.update({strategy.name: (strategy, file) for strategy in strategies})
