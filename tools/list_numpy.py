"""Write the tables of docs/reference/numpy.md from what the front end has registered."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import scipy.special

import tracejit  # noqa: F401 (registers the functions)
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.numpy_api import densities, special
from tracejit.frontend.numpy_api.assembling import SUBSCRIPTED
from tracejit.frontend.numpy_api.methods import ARRAY_ATTRIBUTES
from tracejit.frontend.numpy_api.reductions import COMBINES
from tracejit.frontend.numpy_api.tables import DERIVATIVES, FUNCTIONS
from tracejit.frontend.numpy_api.ufuncs import UFUNCS

PAGE = Path(__file__).resolve().parents[1] / "docs/reference/numpy.md"
MARK = "<!-- tools/list_numpy.py writes the rest of this page. -->\n"

# By the module that implements them.
KINDS = {
    "creation": "Creation",
    "shapes": "Shapes and views",
    "windows": "Windows",
    "joining": "Joining",
    "assembling": "Joining",
    "ufuncs": "Elementwise and choosing",
    "choosing": "Elementwise and choosing",
    "masked_functions": "Masks",
    "complex_numbers": "Complex numbers",
    "reductions": "Reductions and statistics",
    "statistics": "Reductions and statistics",
    "products": "Products and linear algebra",
    "einsum": "Products and linear algebra",
    "linear_algebra": "Products and linear algebra",
    "matrices": "Diagonals, triangles and grids",
}


def name_of(function: Any) -> str | None:
    """As it is reached from `np`, or by its full name. None for a helper of our own."""
    if isinstance(function, str):
        return function.removeprefix("numpy.")
    for prefix, module in (("", np), ("linalg.", np.linalg), ("fft.", np.fft), ("", np.lib.stride_tricks)):
        if getattr(module, function.__name__, None) is function:
            return prefix + function.__name__
    return None


def table(rows: dict[str, Iterable[str | None]]) -> str:
    cells = {kind: ", ".join(f"`{name}`" for name in sorted(set(filter(None, names)))) for kind, names in rows.items()}
    return "| Kind | Names |\n|---|---|\n" + "".join(
        f"| {kind} | {names} |\n" for kind, names in cells.items() if names
    )


def compiled() -> dict[str, Iterable[str | None]]:
    rows: dict[str, list[str | None]] = defaultdict(list, {kind: [] for kind in KINDS.values()})
    for function, implementation in FUNCTIONS.items():
        if getattr(function, "__module__", None) == "math":
            rows["`math`"].append(function.__name__)
        elif not (isinstance(function, type) and issubclass(function, np.generic)):
            module = getattr(implementation, "func", implementation).__module__.rpartition(".")[2]
            rows[KINDS.get(module, "Others")].append(name_of(function))
    rows["Joining"] += [name for name in np.__all__ if id(vars(np).get(name)) in SUBSCRIPTED]
    ours = {name for name in UFUNCS if isinstance(vars(np).get(name), np.ufunc)}
    theirs = {name for name in UFUNCS.keys() - ours if hasattr(scipy.special, name)}
    attributes = {*vars(Tracer), *ARRAY_ATTRIBUTES}
    return {
        "Ufuncs": ours,
        "Ufuncs with `.reduce` and `.accumulate`": [ufunc.__name__ for ufunc in COMBINES],
        **rows,
        "`scipy.special`": (theirs | special._FUNCTIONS.keys()) - special.SLOPES.keys() - {"polygamma"},
        "`scipy.stats.norm`": densities.NORMAL,
        "Methods and attributes": [name for name in dir(np.ndarray) if name[0] != "_" and name in attributes],
    }


def differentiable_steps() -> dict[str, Iterable[str | None]]:
    names = [name for name in map(name_of, DERIVATIVES) if name]
    methods = {name for name in names if name.startswith("scipy.stats.")}
    return {
        "NumPy": [name for name in names if not name.startswith("scipy.")],
        "SciPy": [name.removeprefix("scipy.") for name in names if name.startswith("scipy.") and name not in methods],
        "`scipy.stats`, the density or mass and its logarithm": [name.split(".")[2] for name in methods],
        "`scipy.special`": [*special.SLOPES, "polygamma"],
    }


def page() -> str:
    prose, _, _ = PAGE.read_text().partition(MARK)
    generated = """
        ## Compiled into kernels

        {}
        ## Library steps with derivatives

        {}"""
    return prose + MARK + textwrap.dedent(generated).format(table(compiled()), table(differentiable_steps()))


if __name__ == "__main__":
    PAGE.write_text(page())
