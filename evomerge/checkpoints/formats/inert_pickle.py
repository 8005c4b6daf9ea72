"""Reading a pickle without running it: nothing that it names is imported or called."""

import pickle
import pickletools
from collections import OrderedDict
from typing import IO, Any, ClassVar, Self


class Inert(dict[Any, Any]):
    """A stand-in for an object that a pickle asks for. It keeps its arguments, its state and any items."""

    origin: ClassVar[str] = ""
    """The class or function that was named, such as `argparse.Namespace`."""

    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, /, *arguments: Any, **_: Any) -> Self:
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __init__(self, /, *_: Any, **__: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, /, *_: Any, **__: Any) -> "Inert":
        return Inert()

    append = extend = add = __call__
    __hash__ = object.__hash__  # type: ignore[assignment]


class Reference(Inert):
    """Something stored outside the pickle. `arguments` is its persistent id."""


class _Unpickler(pickle.Unpickler):
    """An unpickler that gives an `Inert` class for whatever the pickle names."""

    references: list[Reference]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if name == "getattr":  # How old protocols name a class within a class, which must come back as a class.
            return lambda *_: self.find_class("", "attribute")
        return type("Inert", (Inert,), {"origin": f"{module}.{name}"})

    def persistent_load(self, pid: Any) -> Any:
        if pid[0] == "module":  # PyTorch's old form stores a module's class with its source.
            return pid[1]
        self.references.append(Reference(*pid))
        return self.references[-1]


def load_inert(file: IO[bytes]) -> tuple[Any, list[Reference]]:
    """The next pickle in a file, and every reference in it."""
    start = file.tell()
    # The unpickler takes memory for whatever length or number in its memo the file states. This pass takes none.
    for count, (operation, argument, _) in enumerate(pickletools.genops(file)):
        if operation.name.endswith("PUT") and int(argument or 0) > count:
            raise pickle.UnpicklingError("its pickle is damaged")
    file.seek(start)
    unpickler = _Unpickler(file, encoding="utf-8", errors="replace")
    unpickler.references = []
    return unpickler.load(), unpickler.references
