"""The files in `experiments/results`."""

import json
import os
import re
from pathlib import Path
from typing import Any


def processor() -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} x {names[0] if names else 'unknown'}"


def write_result(path: Path, result: dict[str, Any]) -> None:
    """With a line for each key."""
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in result.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
