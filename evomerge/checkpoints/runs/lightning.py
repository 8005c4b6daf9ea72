"""A folder of Lightning's `.ckpt` files. Each holds its step, and the scores that `ModelCheckpoint` had then."""

import re
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from evomerge.checkpoints.formats.weight_files import WeightFile
from evomerge.checkpoints.runs.run import Saved, TrainingRun
from evomerge.errors import InputError

_IN_NAME = re.compile(r"(?<![a-z_])((?:val|valid|dev|eval)_\w+)=(-?\d+(?:\.\d+)?)", re.IGNORECASE)


def lightning_run(folder: Path) -> TrainingRun | None:
    files = _files(folder) or _files(folder / "checkpoints")
    if not files:
        return None
    states = {file: WeightFile(file).trainer_state for file in files}
    if lacking := [file for file, state in states.items() if not isinstance(state.get("global_step"), int)]:
        raise InputError(f"{lacking[0]} has no `global_step`, so its place in the run is unknown. List the files.")
    # A score is in the files of its own step and later. `last.ckpt` repeats a step, and gives way.
    files.sort(key=lambda file: (states[file]["global_step"], file.stem.endswith("last")))
    scores = {file.name: {name: float(value) for name, value in _IN_NAME.findall(file.stem)} for file in files}
    directions: dict[str, bool] = {}
    for file in files:
        for key, callback in _monitors(states[file]).items():
            directions[callback["monitor"]] = "'mode': 'max'" not in key
            for path, score in callback["best_k_models"].items():
                if isinstance(score, float):
                    scores.get(PureWindowsPath(str(path)).name, {})[callback["monitor"]] = score
    by_step: dict[int, Saved] = {}
    for file in files:
        first = by_step.setdefault(states[file]["global_step"], Saved(file, {}))
        by_step[states[file]["global_step"]] = Saved(first.path, {**scores[file.name], **first.metrics})
    return TrainingRun(str(folder), list(by_step.values()), next(iter(directions), None), directions)


def _files(folder: Path) -> list[Path]:
    """NeMo keeps a copy with averaged weights beside each."""
    return [
        file
        for file in sorted(folder.glob("*.ckpt"))
        if file.is_file() and not file.name.startswith(".") and not file.stem.endswith("-EMA")
    ]


def _monitors(state: Mapping[str, Any]) -> dict[str, Any]:
    callbacks = state.get("callbacks")
    return {
        str(key): one
        for key, one in (callbacks.items() if isinstance(callbacks, dict) else ())
        if isinstance(one, dict) and isinstance(one.get("monitor"), str) and isinstance(one.get("best_k_models"), dict)
    }
