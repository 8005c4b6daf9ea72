"""Merge methods that others have written."""

import inspect
from pathlib import Path

from evomerge.config.plugins import STRATEGIES, PythonFile, code_version, load_plugin
from evomerge.errors import InputError
from evomerge.files import hash_values
from evomerge.strategies.parameters import Parameter
from evomerge.strategies.strategy import MergeStrategy

_ROLES = ("none", "origin", "optional", "first")


class PluginFile(PythonFile):
    def strategies(self) -> list[MergeStrategy]:
        """Runs the file. Each class of its own that derives from MergeStrategy and has a `name` is a method."""
        module = self.run()
        kinds = dict.fromkeys(kind for kind in vars(module).values() if inspect.isclass(kind))
        own = [kind for kind in kinds if issubclass(kind, MergeStrategy) and kind.__module__ == module.__name__]
        if not (named := [kind for kind in own if "name" in vars(kind)]):
            raise InputError(f"{self.path}: it has no method. Derive a class from MergeStrategy, and give it a `name`.")
        version = code_version(module, alone=self.version)
        return [_checked(kind, version, str(self.path)) for kind in named]


def from_entry_point(name: str) -> MergeStrategy:
    place = f"the installed method '{name}'"
    try:
        kind = load_plugin(STRATEGIES, name)
        version = code_version(kind, alone=hash_values(Path(inspect.getfile(kind)).read_bytes().hex()))
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{place} fails to load ({type(error).__name__}: {error}). Install it again.") from None
    if not (inspect.isclass(kind) and issubclass(kind, MergeStrategy) and getattr(kind, "name", None) == name):
        raise InputError(f"{place}: its entry point must name a MergeStrategy whose `name` is '{name}'.")
    return _checked(kind, version, place)


def _checked(kind: type[MergeStrategy], version: str, place: str) -> MergeStrategy:
    parameters = getattr(kind, "parameters", None)
    needs = {
        "a `name` in lower case": isinstance(kind.name, str) and kind.name == kind.name.lower().strip() != "",
        "a `summary`": isinstance(getattr(kind, "summary", None), str),
        f"a `base_role`, one of {', '.join(_ROLES)}": getattr(kind, "base_role", None) in _ROLES,
        "`parameters`, a tuple of Parameter": isinstance(parameters, tuple | list)
        and all(isinstance(parameter, Parameter) for parameter in parameters),
        "a method `merge(self, parents, settings)`": not inspect.isabstract(kind)
        and len(inspect.signature(kind.merge).parameters) == 3,
    }
    for need, met in needs.items():
        if not met:
            raise InputError(f"{place}: {kind.__name__} needs {need}.")
    strategy = kind()
    strategy.version = version
    return strategy
