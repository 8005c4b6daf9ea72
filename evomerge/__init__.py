"""Search for the best weight merge of fine-tuned speech recognisers.

The names in `__all__` are the public API. They are imported on first use, which keeps torch out of `evomerge --help`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from evomerge.api.checks import CheckReport, check
    from evomerge.api.comparisons import compare
    from evomerge.api.espnet import espnet_export, espnet_rebuild, espnet_split
    from evomerge.api.merges import blend, merge
    from evomerge.api.models import add_model, find_model, list_models, remove_model, save_task_vector
    from evomerge.api.scoring import evaluate
    from evomerge.api.searches import demo, export, report, search
    from evomerge.api.starting import init, schema
    from evomerge.api.strategies import Method, load_methods, methods, unload_method
    from evomerge.building.blending import BlendReport
    from evomerge.calibration.grams import GramRecorder
    from evomerge.calibration.protocols import LayerResidual, SupportsRefit, SupportsStatistics
    from evomerge.calibration.tracing import trace_linear_layers
    from evomerge.checkpoints.family import Family
    from evomerge.errors import InputError, RunError
    from evomerge.evaluation.evaluator import Evaluator, Proxy, SupportsProxies, Transcript
    from evomerge.evaluation.single_model import Evaluation
    from evomerge.recipes.recipe import Recipe
    from evomerge.scoring.monitor import SearchInterrupted
    from evomerge.searching.progress import Progress
    from evomerge.searching.samplers.sampler import Opening, Sampler
    from evomerge.searching.trials import Trial
    from evomerge.store.comparison import Comparison
    from evomerge.store.model_registry import RegisteredModel
    from evomerge.store.summary import Summary
    from evomerge.strategies.parameters import Parameter, SearchRange
    from evomerge.strategies.strategy import MergeStrategy
    from evomerge.study.space import Categorical, Continuous, SearchSpace, Start

__all__ = [
    "BlendReport",
    "Categorical",
    "CheckReport",
    "Comparison",
    "Continuous",
    "Evaluation",
    "Evaluator",
    "Family",
    "GramRecorder",
    "InputError",
    "LayerResidual",
    "MergeStrategy",
    "Method",
    "Opening",
    "Parameter",
    "Progress",
    "Proxy",
    "Recipe",
    "RegisteredModel",
    "RunError",
    "Sampler",
    "SearchInterrupted",
    "SearchRange",
    "SearchSpace",
    "Start",
    "Summary",
    "SupportsProxies",
    "SupportsRefit",
    "SupportsStatistics",
    "Transcript",
    "Trial",
    "add_model",
    "blend",
    "check",
    "compare",
    "demo",
    "espnet_export",
    "espnet_rebuild",
    "espnet_split",
    "evaluate",
    "export",
    "find_model",
    "init",
    "list_models",
    "load_methods",
    "merge",
    "methods",
    "remove_model",
    "report",
    "save_task_vector",
    "schema",
    "search",
    "trace_linear_layers",
    "unload_method",
]

_HOMES = {
    "api.checks": ("CheckReport", "check"),
    "api.comparisons": ("Comparison", "compare"),
    "api.espnet": ("espnet_export", "espnet_rebuild", "espnet_split"),
    "api.merges": ("BlendReport", "Recipe", "blend", "merge"),
    "api.models": ("RegisteredModel", "add_model", "find_model", "list_models", "remove_model", "save_task_vector"),
    "api.scoring": ("Evaluation", "evaluate"),
    "api.searches": ("Progress", "Summary", "demo", "export", "report", "search"),
    "api.starting": ("init", "schema"),
    "api.strategies": ("Method", "load_methods", "methods", "unload_method"),
    "checkpoints.family": ("Family",),
    "calibration.grams": ("GramRecorder",),
    "calibration.protocols": ("LayerResidual", "SupportsRefit", "SupportsStatistics"),
    "calibration.tracing": ("trace_linear_layers",),
    "errors": ("InputError", "RunError"),
    "evaluation.evaluator": ("Evaluator", "Proxy", "SupportsProxies", "Transcript"),
    "scoring.monitor": ("SearchInterrupted",),
    "searching.samplers.sampler": ("Opening", "Sampler", "Trial"),
    "study.space": ("Categorical", "Continuous", "SearchSpace", "Start"),
    "strategies.parameters": ("Parameter", "SearchRange"),
    "strategies.strategy": ("MergeStrategy",),
}


def __getattr__(name: str) -> object:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"evomerge.{home}"), name)
    raise AttributeError(f"module 'evomerge' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
