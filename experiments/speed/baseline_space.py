"""What the baseline loop searches: TIES, with settings of its own for the encoder and for the decoder."""

from collections.abc import Mapping, Sequence
from typing import Any

from optuna.distributions import FloatDistribution

MODULES = ("encoder", "decoder")
Parameters = Mapping[str, float]

# Optuna's CMA-ES starts at the centre of each range, so the centres are the TIES paper's settings.
_RANGES = {
    "lambda": FloatDistribution(0.5, 1.5),
    "weight": FloatDistribution(0.1, 1.9),
    "density": FloatDistribution(0.04, 1.0, log=True),
}
_CENTRES = {"lambda": 1.0, "weight": 1.0, "density": 0.2}


def ranges(models: Sequence[str]) -> dict[str, FloatDistribution]:
    suffixes = ["lambda", *(f"{model}.{kind}" for model in models for kind in ("weight", "density"))]
    return {f"{module}.{suffix}": _RANGES[suffix.rpartition(".")[2]] for module in MODULES for suffix in suffixes}


def start(models: Sequence[str]) -> dict[str, float]:
    return {name: _CENTRES[name.rpartition(".")[2]] for name in ranges(models)}


def recipe(models: Sequence[str], parameters: Parameters) -> dict[str, Any]:
    def entry(module: str, model: str) -> dict[str, Any]:
        values = {kind: parameters[f"{module}.{model}.{kind}"] for kind in ("weight", "density")}
        return {"model": model, "parameters": values}

    modules = {
        module: {
            "parameters": {"lambda": parameters[f"{module}.lambda"]},
            "models": [entry(module, model) for model in models],
        }
        for module in MODULES
    }
    return {"merge_method": "ties", "base_model": "base", "modules": modules}
