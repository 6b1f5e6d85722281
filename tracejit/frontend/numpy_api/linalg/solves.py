"""The derivatives of dense solves and inverses, and of solves with the factors of a matrix."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracejit.frontend.core.registry import Registry
from tracejit.frontend.library.tangents import NoDerivative, require_fixed, require_options
from tracejit.frontend.numpy_api.linalg.factorizations import row_orders
from tracejit.frontend.numpy_api.linalg.parts import adjoint, is_complex, mirrored, reordered, triangle
from tracejit.frontend.numpy_api.linalg.systems import General, Triangular, inverse_of
from tracejit.frontend.numpy_api.matrices import tri
from tracejit.frontend.operands import as_array

derivative_of = Registry()

# For each of SciPy's `assume_a`, the matrix that it takes an array for, given which triangle is to be read.
_STRUCTURES: dict[Any, Any] = {
    **dict.fromkeys((None, "gen", "general", "banded"), lambda a, lower: a),
    **dict.fromkeys(("pos", "positive definite", "her", "hermitian"), mirrored),
    **dict.fromkeys(("sym", "symmetric"), lambda a, lower: triangle(a, lower) + triangle(a, lower, strict=True).mT),
    "diagonal": lambda a, lower: triangle(triangle(a, True), False),
    "tridiagonal": lambda a, lower: np.where((near := tri(a.shape[-1], k=1, dtype=bool)) & near.T, a, 0),
    "lower triangular": lambda a, lower: triangle(a, True),
    "upper triangular": lambda a, lower: triangle(a, False),
}


def factors_only(count: int, change: Any) -> tuple[Any, ...]:
    """Return the tangents of a LAPACK driver's results, in which `count` factors come before the solution."""
    return *[NoDerivative("for the factors that it returns")] * count, change


def converted(x: Any, *arrays: Any) -> list[Any]:
    """Return the arguments of one of LAPACK's routines, which converts them all to the dtype of its solution x."""
    return [as_array(array if x.dtype.kind == "c" else as_array(array).real, x.dtype) for array in arrays]


def unless_failed(info: Any, change: Any) -> Any:
    """Return the tangent of a solution, or NaN if the solver's status code says that it is none."""
    return change * np.where(info == 0, 1, np.nan).astype(change.real.dtype)


def _structured(assume_a: Any, lower: Any, *arrays: Any) -> list[Any]:
    require_options({"assume_a": assume_a}, assume_a=tuple(_STRUCTURES))
    if as_array(arrays[0]).ndim < 2:
        raise NoDerivative("for a matrix with fewer than two axes")
    return [_STRUCTURES[assume_a](as_array(a), lower) for a in arrays]


@derivative_of(np.linalg.solve)
def _solve(x: Any, d: Any, a: Any, b: Any) -> Any:
    return General().change_of_solution(as_array(a), d(a), x, d(b))


@derivative_of("scipy.linalg.solve")
def _scipy_solve(x: Any, d: Any, a: Any, b: Any, lower: Any = False, *args: Any, **options: Any) -> Any:
    if as_array(a).size == 1:  # SciPy then divides, whatever the shapes
        return (d(b).reshape(x.shape) - d(a).reshape(()) * x) / as_array(a).reshape(())
    given = dict(zip(("assume_a", "transposed"), args[3:]), **options)
    require_fixed(transposed=(transposed := given.get("transposed")))
    matrix, change = (part.mT if transposed else part for part in _structured(given.get("assume_a"), lower, a, d(a)))
    return General().change_of_solution(matrix, change, x, d(b))


@derivative_of("scipy.linalg.lapack.?gesv")
def _general_driver(result: Any, d: Any, a: Any, b: Any, *args: Any, **options: Any) -> Any:
    *_, x, info = result
    matrix, change, db = converted(x, a, d(a), d(b))
    return factors_only(2, unless_failed(info, General().change_of_solution(matrix, change, x, db)))


@derivative_of("scipy.linalg.lapack.?posv")
def _definite_driver(result: Any, d: Any, a: Any, b: Any, lower: Any = False, *args: Any, **options: Any) -> Any:
    _, x, info = result
    matrix, change, db = converted(x, mirrored(as_array(a), lower), mirrored(d(a), lower), d(b))
    return factors_only(1, unless_failed(info, General().change_of_solution(matrix, change, x, db)))


@derivative_of(np.linalg.inv, "scipy.linalg.inv")
def _inverse(x: Any, d: Any, a: Any, *args: Any, assume_a: Any = None, lower: Any = False, **options: Any) -> Any:
    (change,) = _structured(assume_a, lower, d(a))
    return -(x @ change @ x)


@derivative_of(np.linalg.slogdet)
def _log_determinant(result: Any, d: Any, a: Any) -> Any:
    change = (inverse_of(as_array(a)).mT * d(a)).sum((-2, -1))
    return (result[0] * 1j * change.imag, change.real) if is_complex(a) else (None, change)


def _turned(trans: Any, *arrays: Any) -> tuple[Any, ...]:
    """Return matrices as LAPACK's option `trans` has them: as they are, transposed, or conjugated too."""
    require_fixed(trans=trans)
    return arrays if trans in (0, "N") else tuple(adjoint(a) if trans in (2, "C") else a.mT for a in arrays)


@derivative_of("scipy.linalg.solve_triangular")
def _solve_triangular(
    x: Any, d: Any, a: Any, b: Any, trans: Any = 0, lower: Any = False, unit_diagonal: Any = False, *_: Any, **__: Any
) -> Any:
    require_fixed(unit_diagonal=unit_diagonal)
    matrix, change = _turned(trans, as_array(a), d(a))
    lower = lower == (trans in (0, "N"))
    if type(lower) is bool:
        return Triangular(lower, bool(unit_diagonal)).change_of_solution(matrix, change, x, d(b))
    # Which triangle it is comes from the data, as it does from `cho_factor`.
    matrix, change = (triangle(part, lower, bool(unit_diagonal)) for part in (matrix, change))
    identity = np.eye(matrix.shape[-1], dtype=matrix.dtype) * bool(unit_diagonal)
    return General().change_of_solution(matrix + identity, change, x, d(b))


def _change_through_factors(units: tuple[bool, bool], factors: Any, changes: Any, x: Any, db: Any) -> Any:
    """Return the tangent of x in l u x = b, for triangular factors of which some have `units` on their diagonals."""
    lower, upper = Triangular(True, units[0]), Triangular(False, units[1])
    between = lower.change_of_solution(factors[0], changes[0], upper.applied(factors[1], x), db)
    return upper.change_of_solution(factors[1], changes[1], x, between)


@derivative_of("scipy.linalg.cho_solve")
def _cholesky_solve(x: Any, d: Any, c_and_lower: Any, b: Any, *args: Any, **options: Any) -> Any:
    c, lower = c_and_lower[0], as_array(c_and_lower[1]).ravel()[0]  # SciPy reads only the first flag of a stack
    factor, change = (np.where(lower, part, adjoint(part)) for part in (as_array(c), d(c)))
    columns, sides = (y[..., None] if d(b).ndim == 1 else y for y in (x, d(b)))
    factors, changes = (factor, adjoint(factor)), (change, adjoint(change))
    return _change_through_factors((False, False), factors, changes, columns, sides).reshape(x.shape)


@derivative_of("scipy.linalg.lu_solve")
def _lu_solve(x: Any, d: Any, lu_and_piv: Any, b: Any, trans: Any = 0, *args: Any, **options: Any) -> Any:
    lu, pivots = lu_and_piv
    factors, changes = ([part] * 2 for part in _turned(trans, as_array(lu), d(lu)))
    columns, sides = (y[..., None] if d(b).ndim == 1 else y for y in (x, d(b)))
    order, inverse = row_orders(as_array(pivots), columns.shape[-2])
    if not trans:
        change = _change_through_factors((True, False), factors, changes, columns, reordered(sides, order))
        return change.reshape(x.shape)
    change = _change_through_factors((False, True), factors, changes, reordered(columns, order), sides)
    return reordered(change, inverse).reshape(x.shape)
