"""Run by `make test-lowest` alone. A bound that another package pushes up would go untested."""

import tomllib
from importlib.metadata import version

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tiny import ROOT

DEPENDENCIES = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]


@pytest.mark.parametrize("requirement", list(map(Requirement, DEPENDENCIES)), ids=str)
def test_the_installed_release_is_the_lower_bound(requirement):
    [bound] = [one.version for one in requirement.specifier if one.operator == ">="]
    assert Version(Version(version(requirement.name)).base_version) == Version(bound)
