"""Runs this folder's other tests on the stand-in for a GPU, which needs a process of its own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tiny import ROOT

pytestmark = pytest.mark.skipif(
    torch.backends.cuda.is_built() and not os.environ.get("CI"), reason="the stand-in needs a CPU-only PyTorch"
)


@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_the_cuda_path_passes_on_the_stand_in_and_nothing_is_skipped(marks):
    here = Path(__file__)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "experiments.gpu.stand_in", "-m", marks]
    own = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    done = subprocess.run([*command, here.parent, "--ignore", here], cwd=ROOT, env=own, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:]
    assert re.fullmatch(r"\d+ passed, \d+ deselected in .*", done.stdout.splitlines()[-1])
