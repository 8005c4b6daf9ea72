"""Others' code: by entry point, which finds our evaluators and search spaces too, or in a file that a user names."""

import inspect
import sys
import traceback
from abc import ABC
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, Self

from evomerge.config.imports import OUR_PACKAGES, Imports
from evomerge.errors import InputError, suggest
from evomerge.files import hash_file, hash_values, read_text

EVALUATORS = "evomerge.evaluators"
SAMPLERS = "evomerge.samplers"
SEARCH_SPACES = "evomerge.search_spaces"
STRATEGIES = "evomerge.strategies"

_TEXT = "__evomerge_text__"
"""The attribute in which a module that was run from a PythonFile keeps its source."""

_imported: dict[str, str] = {}
"""The hash of each of the user's modules, as it was when a PythonFile that imports it was last run."""

_bases: dict[str, type["Plugin"]] = {}
"""The public class of each group."""

_reserved: dict[str, set[str]] = {}
"""The names of what is built in without an entry point, by group."""

_from_files: list["FilePlugin"] = []


class Plugin(ABC):
    """What the public classes of merge methods, search spaces, evaluators and samplers derive from."""

    plugin_group: ClassVar[str]
    """The group of entry points for this kind of plug-in."""

    name: ClassVar[str]
    """What a study calls it, in lower case. A class in a plug-in file counts only if it has one."""

    aliases: ClassVar[tuple[str, ...]] = ()
    """Other names of a merge method."""

    def __init_subclass__(cls) -> None:
        if "plugin_group" in vars(cls):
            _bases[cls.plugin_group] = cls

    @classmethod
    def unmet_needs(cls) -> Iterator[str]:
        """What the class lacks, each in words that follow "needs"."""
        for method in sorted(cls.__abstractmethods__):
            arguments = ", ".join(inspect.signature(getattr(cls, method)).parameters)
            yield f"a method `{method}({arguments})`"


def reserve(group: str, names: Iterable[str]) -> None:
    """Keep plug-ins from taking the names of what is built in."""
    _reserved.setdefault(group, set()).update(names)


def plugin_names(group: str) -> list[str]:
    """Those of the loaded files come first."""
    own = [plugin.kind.name for plugin in file_plugins(group)]
    return list(dict.fromkeys(own + sorted(entry_points(group=group).names)))


def load_plugin(group: str, name: str) -> Any:
    """The class of this name, from a loaded file or else from an installed package."""
    for plugin in file_plugins(group):
        if plugin.kind.name == name:
            return plugin.kind
    if name not in plugin_names(group):
        remedy = suggest(name, [*_reserved.get(group, ()), *plugin_names(group)])
        raise InputError(f"unknown kind '{name}'. {remedy} For one of your own, name its file as a plug-in.")
    try:
        kind = entry_points(group=group)[name].load()
        # An installed class need not derive from the public one.
        for attribute in inspect.get_annotations(base := _bases.get(group, Plugin)):
            if hasattr(base, attribute) and not hasattr(kind, attribute):
                setattr(kind, attribute, getattr(base, attribute))
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"the plug-in '{name}' fails to load ({cause}). Mend it, or uninstall it.") from None
    if inspect.isabstract(kind) and issubclass(kind, Plugin):
        raise InputError(f"the installed plug-in '{name}' needs {next(kind.unmet_needs())}.")
    return kind


def check_classes(kinds: Iterable[type[Plugin]], place: object, others: Iterable[type[Plugin]] = ()) -> None:
    """That each is complete, and has a name of its own beside the `others` and what is built in."""
    known = list(others)
    for kind in kinds:
        if not (isinstance(kind.name, str) and kind.name and kind.name == kind.name.lower().strip()):
            raise InputError(f"{place}: {kind.__name__} needs a `name` in lower case.")
        for need in kind.unmet_needs():
            raise InputError(f"{place}: {kind.__name__} needs {need}.")
        group = kind.plugin_group
        taken = {name for other in known if other.plugin_group == group for name in (other.name, *other.aliases)}
        taken |= {entry.name for entry in entry_points(group=group) if entry.module.split(".")[0] in OUR_PACKAGES}
        for name in (kind.name, *kind.aliases):
            if name in taken or name in _reserved.get(group, ()):
                raise InputError(f"{place}: the name '{name}' is taken. Choose another.")
        known.append(kind)


def check_attributes(plugin: object, base: type[Plugin]) -> None:
    """That a new instance has all that its public class declares."""
    for attribute in inspect.get_annotations(base):
        if not hasattr(plugin, attribute):
            raise InputError(f"{type(plugin).__name__} needs `{attribute}`. Set it in the class, or in `__init__`.")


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
    """A user's file of Python. It carries its text, so that every worker runs the same code."""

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


@dataclass(frozen=True)
class FilePlugin:
    """A plug-in that a loaded file defines."""

    kind: Any
    file: PythonFile
    version: str


def load_file(file: PythonFile) -> None:
    """Add its plug-ins, in place of those of an earlier version of the file. It is run unless it is loaded."""
    same = [plugin for plugin in _from_files if plugin.file == file]
    module = sys.modules[same[0].kind.__module__] if same else file.run()
    classes = dict.fromkeys(filter(inspect.isclass, vars(module).values()))
    own = [kind for kind in classes if issubclass(kind, Plugin) and kind.__module__ == module.__name__]
    named = [kind for kind in own if "name" in vars(kind)]
    if not named:
        raise InputError(
            f"{file.path}: it has no plug-in. "
            "Derive a class from MergeStrategy, SearchSpace, Sampler or Evaluator, and give it a `name`."
        )
    others = [plugin for plugin in _from_files if plugin.file.path != file.path]
    check_classes(named, file.path, [plugin.kind for plugin in others])
    version = code_version(module, alone=file.version)
    _from_files[:] = others + [FilePlugin(kind, file, version) for kind in named]


def loaded_files() -> tuple[PythonFile, ...]:
    """What another process must load to have the same plug-ins, and to unpickle them."""
    return tuple(dict.fromkeys(plugin.file for plugin in _from_files))


def file_plugins(group: str) -> list[FilePlugin]:
    return [plugin for plugin in _from_files if plugin.kind.plugin_group == group]


def unload_plugin(group: str, name: str) -> None:
    _from_files[:] = [one for one in _from_files if (one.kind.plugin_group, one.kind.name) != (group, name)]


def _imports_of(text: str, path: Path) -> dict[str, str]:
    return Imports(text, "", [path.parent]).digests()
