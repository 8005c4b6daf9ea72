"""Others' code: by entry point, which finds our evaluators and search spaces too, or in a file that a user names."""

import sys
import traceback
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from evomerge.config.imports import OUR_PACKAGES, Imports
from evomerge.errors import InputError, suggest
from evomerge.files import hash_file, hash_values, read_text

EVALUATORS = "evomerge.evaluators"
SEARCH_SPACES = "evomerge.search_spaces"
STRATEGIES = "evomerge.strategies"

_TEXT = "__evomerge_text__"
"""The attribute in which a module that was run from a PythonFile keeps its source."""

_imported: dict[str, str] = {}
"""The hash of each of the user's modules, as it was when a PythonFile that imports it was last run."""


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


def code_version(thing: ModuleType | type, alone: str | None = None) -> str:
    """A hash of a user's module, of the user's modules that it imports, and of the releases of its libraries.

    It does not depend on where the files lie, and is empty for our own code. `alone` is the version to give where
    the module imports none of the user's: the hash of its one file, as stored results hold it.
    """
    module = thing if isinstance(thing, ModuleType) else sys.modules[thing.__module__]
    home = module.__name__.partition(".")[0]
    file = getattr(module, "__file__", None)
    if home in OUR_PACKAGES or not file:
        return ""
    path = Path(file)
    text = getattr(module, _TEXT, None)
    source = text or (path.read_bytes() if path.suffix == ".py" else "")
    imports = Imports(source, module.__package__ or "", [path.parent], home)
    if alone is not None and not imports.files:
        return alone
    return hash_values(text or hash_file(path), imports.digests(), imports.libraries)


@dataclass(frozen=True)
class PythonFile:
    """It carries its text, so that every worker runs the same code, whatever becomes of the file."""

    path: Path
    text: str
    imports: tuple[tuple[str, str], ...]
    """The name and the hash of each module of the user's that it imports. A worker refuses other versions of them."""

    @classmethod
    def read(cls, path: Path) -> Self:
        text = read_text(path)
        return cls(path.resolve(), text, tuple(_imports_of(text, path.resolve()).items()))

    @property
    def version(self) -> str:
        return hash_values(self.text)

    def run(self) -> ModuleType:
        self._refresh_imports()
        module = sys.modules[f"evomerge_plugin_{self.version}"] = ModuleType(f"evomerge_plugin_{self.version}")
        module.__file__ = str(self.path)
        setattr(module, _TEXT, self.text)
        try:
            exec(compile(self.text, self.path, "exec"), vars(module))
        except Exception as error:
            lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame[0] == str(self.path)]
            place = f"{self.path}, line {lines[-1]}" if lines else self.path
            raise InputError(f"{place}: the plug-in fails to load ({type(error).__name__}: {error}).") from None
        _imported.update(_imports_of(self.text, self.path))  # It may have added to `sys.path`.
        return module

    def _refresh_imports(self) -> None:
        """Python would go on with the modules that it imported before an edit."""
        imports = _imports_of(self.text, self.path)
        for name, digest in self.imports:
            if imports.get(name, digest) != digest:
                raise InputError(f"the module {name}, which {self.path} imports, has changed meanwhile. Restore it.")
        if any(_imported.get(name, digest) != digest for name, digest in imports.items()):
            for name in imports:
                sys.modules.pop(name, None)


def _imports_of(text: str, path: Path) -> dict[str, str]:
    return Imports(text, "", [path.parent]).digests()
