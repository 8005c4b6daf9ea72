"""The scripts in `experiments/` keep up with the package, and stand without the tests."""

import ast
import subprocess
import sys

import pytest

from tiny import ROOT

SCRIPTS = sorted((ROOT / "experiments").rglob("*.py"))
PREAMBLE = """\
import sys
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

sys.path.append("experiments/speed")  # The user's own loop is run as a script, beside its space.
for name in ("faster_whisper", "onnxruntime", "piper"):  # These are installed by hand.
    sys.modules[name] = MagicMock(__spec__=ModuleSpec(name, None))
"""


def imported_packages(script):
    for node in ast.walk(ast.parse(script.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
            yield from (name.partition(".")[0] for name in names)


def test_no_script_imports_the_tests():
    forbidden = {"tests", *(file.stem for file in (ROOT / "tests").rglob("*.py"))}
    assert [script.name for script in SCRIPTS if forbidden.intersection(imported_packages(script))] == []


@pytest.mark.slow
def test_every_script_can_be_imported():
    modules = [".".join(script.relative_to(ROOT).with_suffix("").parts) for script in SCRIPTS]
    program = PREAMBLE + "import " + ", ".join(modules)
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
