import json
import subprocess
import sys

import pytest

from tiny import ROOT


@pytest.mark.slow
def test_random_recipes_give_what_mergekit_yaml_gives():
    """With filters, gradients, slices and every level of parameters, on a tiny float32 Llama."""
    command = [sys.executable, ROOT / "experiments" / "peer_agreement.py", "--recipes", "2"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    largest = {row["method"]: row["largest"] for row in map(json.loads, run.stdout.splitlines())}
    assert {"linear", "slerp", "ties", "passthrough"} <= largest.keys()
    assert max(largest.values()) < 2e-6, largest
