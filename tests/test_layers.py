"""Imports run one way, and the pure parts stay pure."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MAY_IMPORT = {
    "services": {"actors", "control", "engine", "comms", "loader", "ray"},
    "actors": {"control", "engine", "comms", "loader", "ray"},
    "control": {"comms", "loader"},
    "engine": {"comms", "loader"},
    "loader": {"comms"},
    "comms": set(),
}


def imported(path):
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield [*(package[: len(package) + 1 - node.level] if node.level else ()), *(node.module or "").split(".")][
                0
            ]


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_run_one_way(package):
    forbidden = {*MAY_IMPORT, "ray", "embermesh"} - {package} - MAY_IMPORT[package]
    assert not [(path, name) for path in (ROOT / package).rglob("*.py") for name in imported(path) if name in forbidden]


def test_decisions_need_neither_ray_nor_torch():
    modules = [f"embermesh.control.{path.stem}" for path in (ROOT / "control").glob("[a-z]*.py")]
    code = f"import sys, embermesh.engine.scheduler, {', '.join(modules)}; print({{'ray', 'torch'}} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_every_package_is_in_the_wheel():
    listed = (ROOT / "pyproject.toml").read_text()
    packages = [path.parent.relative_to(ROOT) for top in MAY_IMPORT for path in (ROOT / top).rglob("__init__.py")]
    assert not [package for package in packages if f'"embermesh.{".".join(package.parts)}"' not in listed]
