"""Imports run one way, so that each part can be read, and replaced, without the ones above it.

The tables in docs/internals/architecture.md are the rule, so the page cannot disagree with the code.
"""

import ast
import collections
import functools
import graphlib
import inspect
import re

import pytest

import tracejit
from tests.support import ROOT

PACKAGE = ROOT / "tracejit"
OPEN_TO_ALL = {"config", "errors", "foreign", "launcher", "migrations", "tree"}


def read_table(heading):
    """The last cell of each row under a heading, by the module or folder that the row names."""
    section = (ROOT / "docs/internals/architecture.md").read_text().partition(f"## {heading}")[2].partition("\n## ")[0]
    return dict(re.findall(r"^\| `(\w+)(?:/|\.py)` (?:\|.*)?\|(.*)\|$", section, re.MULTILINE))


ALLOWED = {part: set(re.findall(r"`(\w+)`", cell)) for part, cell in read_table("The parts").items()}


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


def part_of(path, within=PACKAGE):
    return path.relative_to(within).parts[0].removesuffix(".py")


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


@pytest.mark.parametrize("part", ["frontend", "passes"])
def test_no_layer_imports_one_that_is_built_on_it(part):
    layers = list(read_table(f"The layers of `{part}`"))
    paths = {
        path: path.relative_to(PACKAGE / part).parts[0].removesuffix(".py") for path in (PACKAGE / part).rglob("*.py")
    }
    assert {*paths.values()} == {*layers, "__init__"}
    for path, layer in paths.items():
        used = {name.split(".")[2] for name in imports(path) if name.startswith(f"tracejit.{part}.")}
        assert used <= set(layers[: layers.index(layer) + 1] if layer in layers else ()), path


def test_the_root_has_at_most_ten_modules():
    assert len([*PACKAGE.glob("*.py")]) <= 10


def test_the_tests_mirror_the_package():
    across_the_package = {"benchmarks", "emulator", "examples", "programs", "project"}
    folders = {path.parent.relative_to(ROOT / "tests") for path in (ROOT / "tests").rglob("test_*.py")}
    mirrored = {folder for folder in folders if across_the_package.isdisjoint(folder.parts[:1])}
    assert not [folder for folder in mirrored if not (PACKAGE / folder).is_dir()]
    parts = {path.name for path in PACKAGE.iterdir() if (path / "__init__.py").exists()}
    assert parts == {folder.parts[0] for folder in mirrored if folder.parts}


def test_nothing_is_imported_for_its_effect():
    """ruff reports an unused import, unless it is told not to."""
    assert not [path for path in PACKAGE.rglob("*.py") if "F401" in path.read_text()]


def test_each_class_name_has_one_meaning():
    classes = [node for path in PACKAGE.rglob("*.py") for node in tree_of(path).body if isinstance(node, ast.ClassDef)]
    counts = collections.Counter(node.name.lstrip("_") for node in classes)
    assert not [name for name, count in counts.items() if count > 1]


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
