"""Time and peak memory of one merge from file to file, by either tool."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from evomerge.config.documents import format_yaml
from evomerge.strategies.registry import find_strategy

_VALUES = {"weight": 0.5, "density": 0.2, "t": 0.3, "select_topk": 0.2, "keep": 0.9}


def recipe(method: str, files: Sequence[Path]) -> dict[str, Any]:
    """For the base and as many of the fine-tunes as the method takes. Both tools read it."""
    strategy, (base, *models) = find_strategy(method), map(str, files)
    models = models[: strategy.model_count]
    values = {p.name: _VALUES[p.name] for p in strategy.parameters if p.name in _VALUES}
    if method == "karcher":
        del values["weight"]
    origin = {"none": {}, "first": {"base_model": models[0]}}.get(strategy.base_role, {"base_model": base})
    return {"merge_method": method, **origin, "parameters": values, "models": [{"model": model} for model in models]}


def measure(tool: str, content: dict[str, Any], flags: Sequence[str] = ()) -> dict[str, Any]:
    """`own_gigabytes` leaves out the pages of mapped files, which the system can drop; `all_gigabytes` has them."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "recipe.yaml").write_text(format_yaml(content))
        start = [sys.executable, "-m", "evomerge", "merge"] if tool == "evomerge" else [_mergekit()]
        # Its own home, so that no hash of a parent is known beforehand.
        environment = {**os.environ, "EVOMERGE_HOME": str(folder / "home")}
        own = everything = 0
        with (folder / "log").open("w") as log:
            started = time.perf_counter()
            command = [*start, str(folder / "recipe.yaml"), str(folder / "out"), *flags]
            process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
            while process.poll() is None:
                status = Path(f"/proc/{process.pid}/status").read_text()
                sizes = {key: int(value) * 1024 for key, value in re.findall(r"(\w+):\s+(\d+) kB", status)}
                own = max(own, sizes.get("RssAnon", 0) + sizes.get("RssShmem", 0))
                everything = max(everything, sizes.get("VmHWM", 0))
                time.sleep(0.01)
            seconds = time.perf_counter() - started
        if process.returncode:
            raise RuntimeError(f"{tool} failed on {content['merge_method']}:\n{(folder / 'log').read_text()[-2000:]}")
    figures = {"seconds": seconds, "own_gigabytes": own / 1e9, "all_gigabytes": everything / 1e9}
    return {key: round(value, 2) for key, value in figures.items()}


def _mergekit() -> str:
    return shutil.which("mergekit-pytorch", path=Path(sys.executable).parent) or "mergekit-pytorch"
