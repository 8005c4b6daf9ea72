"""What a piece of Python imports, directly or through the user's other modules, found without running any of it."""

import ast
import json
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import Distribution, distribution, packages_distributions
from importlib.util import find_spec, resolve_name
from pathlib import Path

from evomerge.files import hash_file

OUR_PACKAGES = ("evomerge", "evomerge_evaluators", "evomerge_search_spaces")
_INSTALL_FOLDERS = {"site-packages", "dist-packages"}


class Imports:
    """The user's modules and the libraries that some source imports, at its top or inside its functions."""

    def __init__(
        self, source: str | bytes, package: str, folders: Sequence[Path], home: str = "", runs_here: bool = True
    ) -> None:
        """`package` is where its relative imports start. `folders` are searched for what this Python would not find,
        or for everything if another Python runs the source.

        `home` is a top-level package that counts as the user's, however it was installed.
        """
        self.files: dict[str, Path] = {}
        """The user's modules, by name."""

        self.libraries: dict[str, str] = {}
        """The release of each, by name."""

        self._folders = [str(folder) for folder in folders]
        self._home = home
        self._runs_here = runs_here
        self._specs: dict[str, ModuleSpec | None] = {}
        self._unread = [(source, package)]
        while self._unread:
            for name in _imported_names(*self._unread.pop()):
                self._visit(name)

    def digests(self) -> dict[str, str]:
        return {name: hash_file(file) for name, file in self.files.items()}

    def _visit(self, name: str) -> ModuleSpec | None:
        """None unless it is a module of the user's."""
        if name not in self._specs:
            spec = self._specs[name] = self._find(name)
            if spec and spec.origin and Path(spec.origin).is_file():
                self._add(name, Path(spec.origin), spec.submodule_search_locations is not None)
        return self._specs[name]

    def _add(self, name: str, file: Path, is_package: bool) -> None:
        self.files[name] = file
        if file.suffix == ".py":
            self._unread.append((file.read_bytes(), name if is_package else name.rpartition(".")[0]))

    def _find(self, name: str) -> ModuleSpec | None:
        parent, _, last = name.rpartition(".")
        if parent:
            outer = self._visit(parent)
            places = outer.submodule_search_locations if outer else None
            return PathFinder.find_spec(last, list(places)) if places else None
        if name in OUR_PACKAGES or name == "__main__":
            return None
        spec = (self._runs_here and _installed(name)) or PathFinder.find_spec(name, self._folders)
        if spec is None or name == self._home:
            return spec
        place = Path(spec.origin or next(iter(spec.submodule_search_locations or ()), ""))
        if _INSTALL_FOLDERS.isdisjoint(place.parts):
            return None if place.is_relative_to(sysconfig.get_path("stdlib")) else spec
        if not self._runs_here:
            return None
        owners = [distribution(owner) for owner in _owners(tuple(sys.path)).get(name, ())]
        if not owners or any(map(_is_from_a_folder, owners)):
            return spec
        self.libraries |= {owner.name: _release(owner) for owner in owners}
        return None


@cache
def _owners(search_path: tuple[str, ...]) -> Mapping[str, list[str]]:
    """The distributions of each top-level package. Finding them reads the records of all that are installed."""
    return packages_distributions()


def _installed(name: str) -> ModuleSpec | None:
    with suppress(ValueError):  # It was made in memory.
        return find_spec(name)
    return None


def _origin(library: Distribution) -> dict[str, dict[str, str]]:
    """PEP 610's record. Conda leaves one that names the folder in which a package was built."""
    if (library.read_text("INSTALLER") or "").strip() == "conda":
        return {}
    return json.loads(library.read_text("direct_url.json") or "{}")


def _is_from_a_folder(library: Distribution) -> bool:
    """As by `pip install .`, which people repeat without raising the version."""
    return "dir_info" in _origin(library)


def _release(library: Distribution) -> str:
    return library.version + _origin(library).get("vcs_info", {}).get("commit_id", "")


def _imported_names(source: str | bytes, package: str) -> Iterator[str]:
    """In full. Some may be attributes of a module."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return  # It cannot be imported either.
    for node in ast.walk(tree):
        for name in _named_by(node):
            with suppress(ImportError):  # It is relative, and leads out of the package.
                yield resolve_name(name, package)


def _named_by(node: ast.AST) -> list[str]:
    match node:
        case ast.Import(names):
            return [alias.name for alias in names]
        case ast.ImportFrom(module, names, level):
            start = "." * level + (f"{module}." if module else "")
            return [start + alias.name for alias in names]
        case ast.Call(
            ast.Name("import_module" | "__import__") | ast.Attribute(_, "import_module"), [ast.Constant(str(name)), *_]
        ):
            return [name] if name else []
    return []
