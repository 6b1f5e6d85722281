"""A loop is rolled only from source that compiles to the code which is running."""

import ast
import linecache
import runpy

import pytest

from tests.frontend.rolling.outcomes import assert_rolled, traces_of
from tests.support import normal

SOURCE = """\
import math

SCALE = 2


def total(x):
    found = 0.0
    for v in x:
        if v > 0:
            found += SCALE * math.sqrt(v)
    return found
"""


def reasons(function):
    """Check the function against Python, and return why its loops are unrolled."""
    (recording,) = traces_of(function, (normal(14),))
    assert not recording.rolled
    return " ".join(recording.unrolled.values())


def loaded(path):
    path.write_text(SOURCE)
    return runpy.run_path(str(path))["total"]


def test_a_file(tmp_path):
    assert_rolled(loaded(tmp_path / "module.py"), (normal(14),))


def test_a_notebook_cell(monkeypatch):
    name, namespace = "<ipython-input-3-5d1c>", {"__name__": "__main__"}
    monkeypatch.setitem(linecache.cache, name, (len(SOURCE), None, SOURCE.splitlines(keepends=True), name))
    for statement in ast.parse(SOURCE).body:  # as IPython runs them
        exec(compile(ast.Module([statement], []), name, "exec"), namespace)
    assert_rolled(namespace["total"], (normal(14),))


@pytest.mark.parametrize(
    "edited",
    [
        SOURCE.replace("+=", "-="),
        SOURCE.replace("v > 0", "v > 1"),
        SOURCE.replace("0.0", "0"),
        "\n" + SOURCE,
        "def (",
        "",
    ],
    ids=["operator", "constant", "type of a constant", "moved", "broken", "emptied"],
)
def test_a_file_that_has_been_edited(tmp_path, edited):
    function = loaded(path := tmp_path / "module.py")
    path.write_text(edited)
    assert "is not the code that was loaded" in reasons(function)


def test_a_file_that_has_been_edited_and_loaded_again(tmp_path):
    assert_rolled(loaded(path := tmp_path / "module.py"), (normal(14),))
    path.write_text(SOURCE.replace("SCALE * ", "1 - "))
    assert_rolled(runpy.run_path(str(path))["total"], (normal(14),))


def test_no_source():
    exec(SOURCE, namespace := {"__name__": "made"})
    assert "source of its function is missing" in reasons(namespace["total"])
