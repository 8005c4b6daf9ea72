"""The merge methods, and what it takes to add one."""

from dataclasses import dataclass
from pathlib import Path

from evomerge.config.plugins import STRATEGIES, PythonFile, file_plugins, load_file, plugin_names
from evomerge.strategies import registry
from evomerge.strategies.parameters import Parameter
from evomerge.strategies.strategy import MergeStrategy


@dataclass(frozen=True)
class Method:
    """The description of a merge method."""

    name: str
    aliases: tuple[str, ...]
    summary: str
    needs_base: bool
    parameters: tuple[Parameter, ...]


def methods() -> list[Method]:
    """The merge methods and their parameters."""
    return [_describe(strategy) for strategy in registry.all_strategies()]


def load_methods(source: str | Path) -> list[Method]:
    """Add the plug-ins of a Python file, which is run, or the installed method of this name. Returns the methods."""
    if source in plugin_names(STRATEGIES):
        return [_describe(registry.load_installed(str(source)))]
    file = PythonFile.read(Path(source))
    load_file(file)
    return [_describe(registry.find_strategy(own.kind.name)) for own in file_plugins(STRATEGIES) if own.file == file]


def unload_method(name: str) -> None:
    """Remove a plug-in's method from this process."""
    registry.unload(name)


def _describe(strategy: MergeStrategy) -> Method:
    needs_base = strategy.base_role == "origin"
    return Method(strategy.name, strategy.aliases, strategy.summary, needs_base, tuple(strategy.parameters))
