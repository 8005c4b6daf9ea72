"""The scripts in `experiments/` keep up with the package, and stand without the tests."""

import ast
import subprocess
import sys

from tiny import ROOT

SCRIPTS = sorted((ROOT / "experiments").rglob("*.py"))


def imported_packages(script):
    for node in ast.walk(ast.parse(script.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
            yield from (name.partition(".")[0] for name in names)


def test_no_script_imports_the_tests():
    forbidden = {"tests", *(file.stem for file in (ROOT / "tests").rglob("*.py"))}
    assert [script.name for script in SCRIPTS if forbidden.intersection(imported_packages(script))] == []


def test_every_script_can_be_imported():
    """But for those of ESPnet, which has an environment of its own."""
    modules = [".".join(script.relative_to(ROOT).with_suffix("").parts) for script in SCRIPTS]
    program = "import " + ", ".join(name for name in modules if not name.startswith("experiments.espnet"))
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
