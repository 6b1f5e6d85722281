"""Write the tables of docs/reference/numpy.md from what the front end has registered."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
import scipy.special

import tracejit  # noqa: F401 (registers the functions)
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.numpy_api import polynomials, special
from tracejit.frontend.numpy_api.assembling import SUBSCRIPTED
from tracejit.frontend.numpy_api.methods import ARRAY_ATTRIBUTES
from tracejit.frontend.numpy_api.reductions import COMBINES
from tracejit.frontend.numpy_api.sparse.assembly import assembles
from tracejit.frontend.numpy_api.sparse.solvers import solves
from tracejit.frontend.numpy_api.stats import densities, families
from tracejit.frontend.numpy_api.tables import DERIVATIVES, FUNCTIONS, SCIPY_FUNCTIONS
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
    if isinstance(ufunc := getattr(function, "__self__", None), np.ufunc):
        return f"{ufunc.__name__}.{function.__name__}"
    for prefix, module in (("", np), ("linalg.", np.linalg), ("fft.", np.fft), ("", np.lib.stride_tricks)):
        if getattr(module, function.__name__, None) is function:
            return prefix + function.__name__
    return None


def within(module: str, names: Iterable[Any]) -> list[str]:
    """Return the rest of each full name that begins with a module's."""
    return [name.removeprefix(f"{module}.") for name in names if str(name).startswith(f"{module}.")]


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
        "`scipy.special`": (theirs | {*within("scipy.special", SCIPY_FUNCTIONS)}) - {*special.SLOPES, "polygamma"},
        "`scipy.integrate`": within("scipy.integrate", SCIPY_FUNCTIONS),
        "`scipy.optimize`": within("scipy.optimize", SCIPY_FUNCTIONS),
        "`np.polynomial`, for each of its six bases": [
            name.replace("cheb", "*") for name in (f.__name__ for f in polynomials.implements) if "cheb" in name
        ],
        "`scipy.stats.norm`": densities.NORMAL,
        "Methods and attributes": [name for name in dir(np.ndarray) if name[0] != "_" and name in attributes],
    }


def differentiable_steps() -> dict[str, Iterable[str | None]]:
    names = [name for name in map(name_of, DERIVATIVES) if name and name not in SCIPY_FUNCTIONS]
    in_sparse = [name for name in assembles if hasattr(scipy.sparse, name)] + [f"linalg.{name}" for name in solves]
    names += [f"scipy.sparse.{name}" for name in in_sparse]
    packages = sorted({name.split(".")[1] for name in names if name.startswith("scipy.")})
    rows: dict[str, Any] = {f"`scipy.{package}`": within(f"scipy.{package}", names) for package in packages}
    compiled_ufuncs = special.SPECIAL_UFUNCS.keys() - special.SLOPES.keys() | {"erf", "erfc"}
    rows["`scipy.special`"] = {*rows["`scipy.special`"], "polygamma"} - compiled_ufuncs
    methods = [name for name in rows["`scipy.stats`"] if "." in name]
    rows["`scipy.stats`"] = {*rows["`scipy.stats`"]} - {*methods}
    univariate = {*families.CONTINUOUS, *families.DISCRETE}
    return {
        "NumPy": [name for name in names if not name.startswith("scipy.")],
        "`np.polynomial`": ["*der", "*int", "polyvalfromroots"],
        **rows,
        "`scipy.stats`: the density or mass, `cdf`, `sf`, their logarithms, `ppf`, `isf`, `median`, `interval`, "
        "`mean`, `var`, `std`, `stats` and `entropy`": {
            *univariate,
            "loguniform",
        },
        "`scipy.stats`: the density or mass and its logarithm": {name.split(".")[0] for name in methods} - univariate,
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
