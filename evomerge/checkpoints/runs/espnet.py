"""An ESPnet experiment's folder: `Nepoch.pth`, with the validation results in `train.log`."""

import re
from pathlib import Path

from evomerge.checkpoints.formats.espnet_config import config_beside
from evomerge.checkpoints.runs.run import Saved, TrainingRun

_EPOCH = re.compile(r"(\d+)epoch\.pth")
_RESULTS = re.compile(r"(\d+)epoch\s+results:.*\[valid\]\s([^\[]*)")
_VALUE = re.compile(r"(\w+)=(-?\d+\.\d+(?:e[-+]\d+)?)(?:,|\s*$)")


def espnet_run(folder: Path) -> TrainingRun | None:
    named = ((_EPOCH.fullmatch(path.name), path) for path in folder.glob("*epoch.pth"))
    epochs = sorted((int(match[1]), path) for match, path in named if match)
    if not epochs:
        return None
    logged, criteria = _logged(folder), _criteria(folder)
    checkpoints = [Saved(path, logged.get(epoch, {})) for epoch, path in epochs]
    return TrainingRun(str(folder), checkpoints, next(iter(criteria), None), criteria)


def _logged(folder: Path) -> dict[int, dict[str, float]]:
    """On a resume the recipes rename `train.log` to `train.1.log`, and that to `train.2.log`. The latest counts."""
    logs = sorted(folder.glob("train*.log"), key=lambda log: -int("".join(filter(str.isdecimal, log.name)) or 0))
    logged = {}
    for log in logs:
        with log.open(encoding="utf-8", errors="replace") as lines:
            for match in filter(None, map(_RESULTS.search, lines)):
                logged[int(match[1])] = {name: float(value) for name, value in _VALUE.findall(match[2])}
    return logged


def _criteria(folder: Path) -> dict[str, bool]:
    """Those of `best_model_criterion` that are measured on validation data, with whether lower is better."""
    config = config_beside(folder)
    written = config.get("best_model_criterion") if config else None
    criteria = {}
    for criterion in written if isinstance(written, list) else ():
        match criterion:
            case ["valid", str(name), mode]:
                criteria[name] = mode == "min"
    return criteria
