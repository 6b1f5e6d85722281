"""Imports run one way, so that each part can be read, and replaced, without the ones above it."""

import ast

import pytest

from tests.support import ROOT

PACKAGE = ROOT / "tracejit"
OPEN_TO_ALL = {"config", "errors", "foreign", "tree"}
ALLOWED = {
    **{name: set() for name in OPEN_TO_ALL},
    "ir": set(),
    "frontend": {"ir"},
    "passes": {"ir"},
    "codegen": {"ir"},
    "runtime": {"ir"},
    "nn": {"ir", "frontend", "compiled"},
    "optim": {"frontend", "nn"},
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("part", sorted(ALLOWED))
def test_imports_run_one_way(part):
    paths = [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]
    used = {name.split(".")[1] for path in paths for name in imports(path) if name.startswith("tracejit.")}
    assert paths
    assert used <= ALLOWED[part] | OPEN_TO_ALL | {part}


def test_only_the_two_compiler_modules_import_numba():
    users = [path.name for path in PACKAGE.rglob("*.py") if any(name.startswith("numba") for name in imports(path))]
    assert users == ["compiler.py", "compiler.py"]
