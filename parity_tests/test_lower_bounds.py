"""The versions that `make lowest-test` installs are the lowest that the package declares."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[1]


def versions(lines, operator):
    return {
        (canonicalize_name(requirement.name), Version(clause.version))
        for requirement in (Requirement(line) for line in lines if not line.startswith("#"))
        for clause in requirement.specifier
        if clause.operator == operator
    }


def test_every_dependency_has_a_lower_bound_and_is_pinned_there():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = set(project["dependencies"]).union(*project["optional-dependencies"].values())
    bounds = versions(declared, ">=")
    assert len(bounds) == len(declared)
    assert bounds <= versions((ROOT / "constraints-lowest.txt").read_text().splitlines(), "==")
