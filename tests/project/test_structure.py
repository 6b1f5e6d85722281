"""Imports run one way, so that each part can be read, and replaced, without the ones above it.

The table of parts in docs/internals/architecture.md is the rule, so the page cannot disagree with the code.
"""

import ast
import functools
import graphlib
import inspect
import re

import pytest

import tracejit
from tests.support import ROOT

PACKAGE = ROOT / "tracejit"
OPEN_TO_ALL = {"config", "errors", "foreign", "launcher", "tree"}


def read_table():
    """What each part may import, in the order of the rows."""
    section = (ROOT / "docs/internals/architecture.md").read_text().partition("## The parts")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `(\w+)(?:/|\.py)` \|.*\|(.*)\|$", section, re.MULTILINE)
    return {part: set(re.findall(r"`(\w+)`", allowed)) for part, allowed in rows}


ALLOWED = read_table()


@functools.cache
def tree_of(path):
    return ast.parse(path.read_text())


def imports(path):
    """Full dotted names, wherever in the file they are imported."""
    for node in ast.walk(tree_of(path)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = path.relative_to(ROOT).parts[: -node.level] if node.level else ()
            yield from (".".join(filter(None, [*package, node.module, alias.name])) for alias in node.names)


def part_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def test_every_module_is_in_the_table():
    assert {part_of(path) for path in PACKAGE.rglob("*.py")} == {*ALLOWED, "__init__"}


def test_the_table_lets_a_part_import_only_those_above_it():
    for number, (part, allowed) in enumerate(ALLOWED.items()):
        assert allowed <= set(list(ALLOWED)[:number]), part
    # These four stand side by side, and meet only in the data of `ir`.
    assert all(ALLOWED[part] == {"ir"} for part in ("frontend", "passes", "codegen", "runtime"))


@pytest.mark.parametrize("part", ALLOWED)
def test_imports_run_one_way(part):
    paths = [path for path in PACKAGE.rglob("*.py") if part_of(path) == part]
    names = [f"{name}.__init__".split(".") for path in paths for name in imports(path)]
    used = {name[1] for name in names if name[0] == "tracejit"} - {part}
    assert used - (set() if part in OPEN_TO_ALL else OPEN_TO_ALL) <= ALLOWED[part]


def test_no_modules_import_each_other_as_they_load():
    paths = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    needs = {
        module: {
            name
            for node in tree_of(path).body
            if isinstance(node, ast.ImportFrom)
            for name in [node.module, *[f"{node.module}.{alias.name}" for alias in node.names]]
            if name in paths
        }
        for module, path in paths.items()
    }
    graphlib.TopologicalSorter(needs).prepare()  # raises CycleError, which lists the modules


def test_only_the_two_compiler_modules_import_numba():
    users = [path.name for path in PACKAGE.rglob("*.py") if any(name.startswith("numba") for name in imports(path))]
    assert users == ["compiler.py", "compiler.py"]


def is_public(name):
    value = tracejit
    for attribute in name.split(".")[1:]:
        if not inspect.ismodule(value):
            break
        if attribute not in [*value.__all__, *["distributed"] * (value is tracejit)]:
            return False
        value = getattr(value, attribute)
    return True


@pytest.mark.parametrize("folder", ["examples", "benchmarks"])
def test_programs_use_only_the_public_interface(folder):
    for path in (ROOT / folder).rglob("*.py"):
        attributes = [ast.unparse(node) for node in ast.walk(tree_of(path)) if type(node) is ast.Attribute]
        used = [name for name in [*imports(path), *attributes] if re.fullmatch(r"tracejit(\.\w+)+", name)]
        assert not [name for name in used if not is_public(name)], path
