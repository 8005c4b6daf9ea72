"""Quick, real searches on the benchmarks' toy recogniser, whose four experts `m0`… suit the domains `d0`…"""

import json
from contextlib import contextmanager

import numpy as np
import pytest
import soundfile
import yaml

from experiments.cluster.sleeper import write_study
from tiny import ROOT

PLAIN = {"methods": ["linear", "task_arithmetic", "ties"]}
"""A space that starts from the soup."""


@contextmanager
def sleepy(folder):
    """Yields a function that saves the study, with other values for some top-level keys."""
    usual = yaml.safe_load(write_study(folder, (0, 0), 64).read_text())
    generator = np.random.default_rng(1)
    for number, domain in enumerate(usual["domains"].values()):
        rows = [{"audio_filepath": f"test-{number}-{clip}.wav", "text": "yes " * 8} for clip in range(24)]
        for row in rows:
            soundfile.write(folder / row["audio_filepath"], generator.uniform(-1, 1, 400), 4000)
        domain["test"] = f"test-{number}.jsonl"
        (folder / domain["test"]).write_text("".join(json.dumps(row) + "\n" for row in rows))

    def study(name, **changes):
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(usual | changes, sort_keys=False))
        return folder / f"{name}.yaml"

    study.domains = usual["domains"]
    study.evaluator = usual["evaluator"]
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setenv("PYTHONPATH", f"{folder}:{ROOT}")
        yield study
