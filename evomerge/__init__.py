"""Search for the best weight merge of fine-tuned speech recognisers.

The names in `__all__` are the public API. They are imported on first use, which keeps torch out of `evomerge --help`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from evomerge.api import Method, demo, evaluate, export, merge, methods, search
    from evomerge.errors import InputError, RunError
    from evomerge.evaluation.single_model import Evaluation
    from evomerge.merging.recipe import Recipe
    from evomerge.searching.interrupts import SearchInterrupted
    from evomerge.searching.progress import Progress
    from evomerge.store.summary import Summary

__all__ = [
    "Evaluation",
    "InputError",
    "Method",
    "Progress",
    "Recipe",
    "RunError",
    "SearchInterrupted",
    "Summary",
    "demo",
    "evaluate",
    "export",
    "merge",
    "methods",
    "search",
]

_HOMES = {"RunError": "evomerge.errors", "SearchInterrupted": "evomerge.searching.interrupts"}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'evomerge' has no attribute '{name}'")
    return getattr(import_module(_HOMES.get(name, "evomerge.api")), name)


def __dir__() -> list[str]:
    return __all__
