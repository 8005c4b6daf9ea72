"""The `output_dir` of Transformers' `Trainer`."""

import logging
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from evomerge.checkpoints.runs.run import Saved, TrainingRun, direction_of
from evomerge.files import read_json

_STATE = "trainer_state.json"
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")
_OTHER_MODELS = ("*.pt", "*.pth", "*.ckpt", "*.gguf", "*.nemo")


def trainer_run(folder: Path) -> TrainingRun | None:
    steps = _checkpoints(folder)
    return _run(folder, steps, _latest_state(folder, steps)) if steps else None


def model_of_run(folder: Path) -> Path:
    """Its final weights, else its best checkpoint, else its last. Any other folder stands for itself."""
    steps = _checkpoints(folder)
    if not steps:
        return folder
    if _holds(folder, *_WEIGHTS, *_OTHER_MODELS):
        chosen, what = folder, "its final weights"
    else:
        chosen, reason = _best_or_last(folder, steps)
        what = f"{chosen.name}, {reason}"
    _say_once(f"{folder.resolve()} is a Trainer's folder, and stands for {what}.")
    return chosen


def _best_or_last(folder: Path, steps: Mapping[int, Path]) -> tuple[Path, str]:
    state = _latest_state(folder, steps)
    best, run = _best_step(state), _run(folder, steps, state)
    metric = run.monitored
    if metric and metric == run.metric() and (direction_of(metric) is not None or metric in run.lower_is_better):
        chosen = run.ranked(metric)[0]
        own = {one.path: one.metrics.get(metric) for one in run.checkpoints}
        if best is not None and best in steps and own[steps[best]] in (own[chosen], None):
            chosen = steps[best]
        return chosen, f"which has the {'lowest' if run.falls(metric) else 'highest'} {metric}"
    if best is not None and best in steps:
        return steps[best], "its best"
    return steps[max(steps)], "its last" if best is None else f"its last, since checkpoint-{best}, its best, is gone"


def _checkpoints(folder: Path) -> dict[int, Path]:
    """By step. One without weights is still being written, or has been emptied."""
    named = ((_CHECKPOINT.fullmatch(path.name), path) for path in folder.glob("checkpoint-*"))
    return dict(sorted((int(match[1]), path) for match, path in named if match and _holds(path, *_WEIGHTS)))


def _holds(folder: Path, *patterns: str) -> bool:
    return any(not file.name.startswith(".") for pattern in patterns for file in folder.glob(pattern))


def _latest_state(folder: Path, steps: Mapping[int, Path]) -> dict[str, Any]:
    """The run's own is written when training ends, so a resumed run may have passed it."""
    files = [path / _STATE for path in steps.values() if (path / _STATE).is_file()][-1:]
    files += [folder / _STATE] if (folder / _STATE).is_file() else []
    states = list(map(read_json, files))
    return max(reversed(states), key=lambda state: _number(state.get("global_step")) or 0, default={})


def _best_step(state: Mapping[str, Any]) -> int | None:
    """The path may be that of another machine, or of Windows."""
    found = _CHECKPOINT.findall(str(state.get("best_model_checkpoint")))
    return int(found[-1]) if found else None


def _run(folder: Path, steps: Mapping[int, Path], state: Mapping[str, Any]) -> TrainingRun:
    logged = _evaluations(state)
    checkpoints = [Saved(path, logged.get(step, {})) for step, path in steps.items()]
    # The state has the best value, but not the metric's name or direction.
    best, step = _number(state.get("best_metric")), _best_step(state)
    likeliest_first = [logged.get(-1 if step is None else step, {}), *logged.values()]  # That step may be unsaved.
    monitored = next((name for metrics in likeliest_first for name, value in metrics.items() if value == best), None)
    if monitored is None or best is None:
        return TrainingRun(str(folder), checkpoints)
    values = [metrics[monitored] for metrics in logged.values() if monitored in metrics]
    directions = {monitored: best == min(values)} if (best == min(values)) != (best == max(values)) else {}
    return TrainingRun(str(folder), checkpoints, monitored, directions)


def _evaluations(state: Mapping[str, Any]) -> dict[float, dict[str, float]]:
    """By step. The first counts, since a script may evaluate its best model again at the last step."""
    history = state.get("log_history")
    logged: dict[float, dict[str, float]] = {}
    for entry in history if isinstance(history, list) else ():
        step = _number(entry.get("step")) if isinstance(entry, dict) else None
        if step is None:
            continue
        for name, value in entry.items():
            if name.startswith("eval_") and _number(value) is not None:
                logged.setdefault(step, {}).setdefault(name, value)
    return logged


def _number(value: object) -> float | None:
    return value if isinstance(value, int | float) else None


@cache
def _say_once(message: str) -> None:
    logging.getLogger("evomerge").warning(message)
