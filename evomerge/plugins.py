"""Plug-ins are found by entry point: our evaluators and search spaces exactly as a third party's."""

from importlib.metadata import entry_points
from typing import Any

from evomerge.errors import InputError, suggest

EVALUATORS = "evomerge.evaluators"
SEARCH_SPACES = "evomerge.search_spaces"
STRATEGIES = "evomerge.strategies"


def plugin_names(group: str) -> list[str]:
    return sorted(entry_points(group=group).names)


def load_plugin(group: str, name: str) -> Any:
    if name not in plugin_names(group):
        raise InputError(f"unknown kind '{name}'. {suggest(name, plugin_names(group))}")
    return entry_points(group=group)[name].load()
