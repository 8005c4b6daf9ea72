"""Others' code: by entry point, which finds our evaluators and search spaces too, or in a file that a user names."""

import sys
import traceback
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from evomerge.errors import InputError, suggest
from evomerge.files import hash_values, read_text

EVALUATORS = "evomerge.evaluators"
SEARCH_SPACES = "evomerge.search_spaces"
STRATEGIES = "evomerge.strategies"


def plugin_names(group: str) -> list[str]:
    return sorted(entry_points(group=group).names)


def load_plugin(group: str, name: str) -> Any:
    if name not in plugin_names(group):
        raise InputError(f"unknown kind '{name}'. {suggest(name, plugin_names(group))}")
    try:
        return entry_points(group=group)[name].load()
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"the plug-in '{name}' fails to load ({cause}). Mend it, or uninstall it.") from None


@dataclass(frozen=True)
class PythonFile:
    """It carries its text, so that every worker runs the same code, whatever becomes of the file."""

    path: Path
    text: str

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls(path.resolve(), read_text(path))

    @property
    def version(self) -> str:
        return hash_values(self.text)

    def run(self) -> ModuleType:
        module = sys.modules[f"evomerge_plugin_{self.version}"] = ModuleType(f"evomerge_plugin_{self.version}")
        module.__file__ = str(self.path)
        try:
            exec(compile(self.text, self.path, "exec"), vars(module))
        except Exception as error:
            lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame[0] == str(self.path)]
            place = f"{self.path}, line {lines[-1]}" if lines else self.path
            raise InputError(f"{place}: the plug-in fails to load ({type(error).__name__}: {error}).") from None
        return module
