"""Search for the best weight merge of fine-tuned speech recognisers.

The names in `__all__` are the public API. They are imported on first use, which keeps torch out of `evomerge --help`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from evomerge.api.merges import merge
    from evomerge.api.scoring import evaluate
    from evomerge.api.searches import demo, export, search
    from evomerge.api.strategies import Method, methods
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

_HOMES = {
    "api.checks": ("CheckReport", "check"),
    "api.espnet": ("espnet_export", "espnet_rebuild", "espnet_split"),
    "api.merges": ("BlendReport", "Recipe", "blend", "merge"),
    "api.models": ("RegisteredModel", "add_model", "find_model", "list_models", "save_task_vector"),
    "api.scoring": ("Evaluation", "evaluate"),
    "api.searches": ("Progress", "Summary", "demo", "export", "search"),
    "api.strategies": (
        "MergeStrategy",
        "Method",
        "Parameter",
        "SearchRange",
        "load_methods",
        "methods",
        "unload_method",
    ),
    "errors": ("InputError", "RunError"),
    "searching.interrupts": ("SearchInterrupted",),
}


def __getattr__(name: str) -> object:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"evomerge.{home}"), name)
    raise AttributeError(f"module 'evomerge' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
