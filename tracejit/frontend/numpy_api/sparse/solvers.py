"""The derivatives of sparse and iterative solvers, found from the equations that their results satisfy.

So no iteration is differentiated or saved, and a first guess or a preconditioner has no derivative. A rule takes the
solver, its result and its arguments, and returns the solution with its derivative.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tracejit.frontend.core.registry import Registry
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.library.extents import without_sizes
from tracejit.frontend.library.patterns import FixedPart, Instance, Leaf, ValuePattern, pattern_of
from tracejit.frontend.library.steps import SparseStandIn
from tracejit.frontend.library.tangents import NoDerivative, require_options
from tracejit.frontend.numpy_api.derivatives import call_with_tangent, constant_option, held
from tracejit.frontend.numpy_api.linalg.solves import unless_failed
from tracejit.frontend.numpy_api.linalg.systems import System
from tracejit.frontend.numpy_api.sparse.assembly import as_expression, of_blocks
from tracejit.frontend.numpy_api.sparse.expressions import (
    Expression,
    SparseArgument,
    Sum,
    diagonal_matrix,
    tangent_of,
    values_in,
)
from tracejit.frontend.numpy_api.sparse.tangents import without_derivative
from tracejit.frontend.operands import as_array
from tracejit.ir.graph import Value

solves = Registry()

_KRYLOV = "bicg bicgstab cg cgs gcrotmk gmres lgmres minres qmr tfqmr".split()
_LENGTHS = ("restart", "inner_m", "outer_k", "m", "k")  # the options that say how many vectors a method keeps
_UNFINISHED = (3, 6, 7)  # the statuses with which LSQR and LSMR stop short of a solution
_ROUNDS = 10  # of as many iterations as there are rows, which is the limit of SciPy's other methods


def _direct(a: Any, b: np.ndarray, permc_spec: Any = None) -> np.ndarray:
    """Return the solutions by an LU factorization, or NaN if the matrix is singular."""
    try:
        factors = sys.modules["scipy.sparse.linalg"].splu(sys.modules["scipy.sparse"].csc_array(a), permc_spec)
    except RuntimeError:
        return np.full_like(b, np.nan)
    return factors.solve(b)


def _substituted(a: Any, b: np.ndarray, lower: bool, unit_diagonal: bool) -> np.ndarray:
    """Return the solutions by substitution, or NaN unless the matrix is triangular: SciPy reads the other part too."""
    entries = a.tocoo()
    if entries.data[entries.col > entries.row if lower else entries.col < entries.row].any():
        return np.full_like(b, np.nan)
    try:
        return sys.modules["scipy.sparse.linalg"].spsolve_triangular(a.tocsr(), b, lower, unit_diagonal=unit_diagonal)
    except np.linalg.LinAlgError:
        return np.full_like(b, np.nan)


def _iterated(a: Any, b: np.ndarray, name: str, rtol: np.ndarray, shift: np.ndarray, **options: Any) -> np.ndarray:
    """Return the solutions by a Krylov method, from zero and to a relative tolerance.

    The method may break down on a right side that the user never chose, such as a unit vector. A factorization then
    takes its place, and if the system has no solution the result is NaN.
    """
    sparse, solver = sys.modules["scipy.sparse"], getattr(sys.modules["scipy.sparse.linalg"], name)
    a, x = a - shift[()] * sparse.eye_array(len(b), dtype=b.dtype) if shift else a, np.zeros_like(b)
    for column, scale in enumerate(abs(b).max(0)):
        if not np.isfinite(scale):
            x[:, column] = np.nan
        elif scale:
            side = b[:, column] / scale  # since the tests for a breakdown are absolute
            found, info = solver(a, side, rtol=float(rtol), **options)
            if info or not np.isfinite(found).all():
                found, allowed = _direct(a, side), max(rtol, np.finfo(b.dtype).eps ** 0.5)
                found = found if np.linalg.norm(a @ found - side) <= allowed * np.linalg.norm(side) else np.nan
            x[:, column] = found * scale
    return x


def _fitted(
    a: Any, b: np.ndarray, damp: np.ndarray, name: str, atol: Any, btol: Any, is_transposed: bool
) -> np.ndarray:
    """Return the least solutions of least squares by LSQR or LSMR, or NaN where those do not converge.

    Damping is a further block of rows, which a transposed matrix has as columns.
    """
    sparse, solver = sys.modules["scipy.sparse"], getattr(sys.modules["scipy.sparse.linalg"], name)
    damping = damp[()] * sparse.eye_array(a.shape[not is_transposed])
    a = (sparse.hstack if is_transposed else sparse.vstack)([sparse.csr_array(a), damping], format="csr")
    x = np.zeros((a.shape[1], b.shape[1]), b.dtype)
    for column, side in enumerate(b.T):
        found, status, *_ = solver(a, side, 0, float(atol), float(btol), 0, _ROUNDS * max(a.shape))
        x[:, column] = np.nan if status in _UNFINISHED else found
    return x


@dataclass(frozen=True)
class _SparseSystem(System):
    """The routine method(a, b, **options). Its coefficients are the leaves of the patterns."""

    method: Callable[..., np.ndarray]
    matrix: ValuePattern
    options: ValuePattern
    expression: ValuePattern
    is_transposed: bool = False

    def run(self, *operands: np.ndarray) -> np.ndarray:
        a, options, b = self.matrix.build(operands), self.options.build(operands), operands[-1]
        if not b.size:
            return np.zeros((self.result_rows(len(b)), b.shape[1]), b.dtype)
        if self.is_transposed:
            a = a.T
            options |= {key: options[key].T for key in options.keys() & {"M"}}
            options |= {key: not options[key] for key in options.keys() & {"lower", "is_transposed"}}
        with np.errstate(all="ignore"):  # SciPy sorts a matrix in place, so it gets a copy
            return np.asarray(self.method(a.copy().astype(b.dtype, copy=False), np.array(b), **options), b.dtype)

    def transposed(self, coefficients: Sequence[Any], cotangent: Any) -> Any:
        return replace(self, is_transposed=not self.is_transposed)(*coefficients, cotangent)

    def change(self, coefficients: Sequence[Any], tangents: Sequence[Any], x: Any) -> Any:
        da = self._matrices(coefficients, tangents)[1]
        return da and da.times(x)

    def _matrices(self, coefficients: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        """Return the expressions of the system's matrix and of its tangent."""
        a = self.expression.build(coefficients)
        da = tangent_of(a, self.expression.build(tangents))
        return (a.transposed(), da and da.transposed()) if self.is_transposed else (a, da)


@dataclass(frozen=True)
class _LeastSquares(_SparseSystem):
    """The routine that multiplies by the pseudoinverse of a matrix. Its derivative holds while the rank is constant."""

    name = "lsqr"

    def result_rows(self, rows: int) -> int:
        return self.expression.parts[0].build(())[not self.is_transposed]  # type: ignore[union-attr]

    def vectorized(self, is_batched: tuple[bool, ...], size: int) -> None:
        return None

    def tangent(self, operands: Sequence[Any], tangents: Sequence[Any], result: Any) -> Any:
        (*coefficients, b), db = operands, tangents[-1]
        a, da = self._matrices(coefficients, tangents[:-1])
        if da is None:
            return None if db is None else self(*coefficients, db)

        def through_adjoint(y: Any) -> Any:
            return self.transposed(coefficients, as_array(y.conj(), b.dtype)).conj()

        pull, free = (da.transposed().times(y.conj()).conj() for y in (b - a.times(result), through_adjoint(result)))
        side = through_adjoint(pull) - da.times(result) - a.times(free)
        return self(*coefficients, as_array(side if db is None else side + db, b.dtype)) + free


def _solution(x: Any, info: Any, method: Any, matrix: Any, expression: Expression, b: Any, **options: Any) -> Any:
    """Return x, with the derivative of the solution of a x = b, which `method` finds for other right sides."""
    if type(x) is not Tracer or type(b) is SparseArgument:
        raise NoDerivative("for a sparse right side")
    leaves: dict[Value, Leaf] = {}

    def describe(item: Any) -> ValuePattern:
        if issubclass(type(item), SparseStandIn):
            kind, attributes = type(item).parts(item)
            attributes = attributes | {"data": held(attributes["data"])}  # the tangent follows the expression
            return Instance(kind, pattern_of(attributes, describe), None)  # type: ignore[arg-type]
        if type(item) is not Tracer:
            return FixedPart.of(item)
        return leaves.setdefault(value := item.read(), Leaf(len(leaves), np.ndarray, without_sizes(value.type)))

    patterns = [pattern_of(part, describe) for part in (matrix, options, expression)]
    system = (_LeastSquares if method is _fitted else _SparseSystem)(method, patterns[0], patterns[1], patterns[2])
    count, (rows, unknowns) = len(leaves), expression.shape
    columns = x.size // max(unknowns, 1)

    def solve(*operands: Any) -> list[Any]:
        return [operands[-1]]

    def tangent(*given: Any) -> list[Any]:
        (*coefficients, b, info, _, x), (*changes, db, _, _) = given[: count + 4], given[count + 4 :]
        change = system.tangent([*coefficients, b], [*changes, db], x.reshape(unknowns, columns))
        return [unless_failed(info, change).reshape(x.shape)]

    sides = as_array(b, x.dtype).reshape(rows, columns)
    (value,) = call_with_tangent(solve, tangent, *map(Tracer.holding, leaves), sides, as_array(info), x)
    return Tracer.holding(value, x.element_strides)


def _as_operand(a: Any) -> tuple[Any, Expression]:
    return a if type(a) is SparseArgument else (as_array(a), as_expression(a))


@solves("spsolve")
def _spsolve(name: str, x: Any, A: Any, b: Any, permc_spec: Any = None, use_umfpack: Any = True) -> Any:
    return _solution(x, 0, _direct, *_as_operand(A), b, permc_spec=permc_spec)


@solves("spsolve_triangular")
def _spsolve_triangular(name: str, x: Any, A: Any, b: Any, *args: Any, **options: Any) -> Any:
    given = dict(zip(("lower", "overwrite_A", "overwrite_b", "unit_diagonal"), args), **options)
    if given.get("overwrite_A") or given.get("overwrite_b") or type(A) is not SparseArgument:
        raise NoDerivative("for a dense matrix, or when it writes to an argument")
    lower, unit = (bool(constant_option(key, given.get(key, key == "lower"))) for key in ("lower", "unit_diagonal"))
    matrix, expression = A
    if unit:
        expression = (entries := expression.entries()).where(entries.rows != entries.columns)
    return _solution(x, 0, _substituted, matrix, expression, b, lower=lower, unit_diagonal=unit)


@solves(*_KRYLOV)
def _krylov(name: str, result: Any, A: Any, b: Any, x0: Any = None, **options: Any) -> Any:
    """Return the result of a Krylov method, whose derivative is NaN if it did not converge.

    An absolute tolerance and a limit on the iterations suit only the user's right side and first guess. So the former
    becomes a relative one, and the latter is dropped.
    """
    (x, info), (matrix, expression) = result, _as_operand(A)
    rtol, atol, shift = (as_array(options.get(key, 1e-5 * (key == "rtol")), float) for key in ("rtol", "atol", "shift"))
    loosest = float(np.finfo(x.dtype).eps) ** 0.5
    rtol = np.maximum(rtol, np.where(atol > 0, np.fmin(atol / np.linalg.norm(as_array(b)), loosest), 0))
    if "shift" in options:
        expression = Sum(expression.shape, expression, diagonal_matrix(np.broadcast_to(-shift, x.shape)))
    kept = {key: constant_option(key, options[key]) for key in _LENGTHS if key in options}
    if (preconditioner := options.get("M")) is not None:
        if name == "tfqmr":  # which then reports success for what is no solution
            raise NoDerivative("with `M`")
        kept["M"] = _as_operand(preconditioner)[0]
    return _solution(x, info, _iterated, matrix, expression, b, name=name, rtol=rtol, shift=shift, **kept), info


@solves("lsqr", "lsmr")
def _least_squares(name: str, result: Any, A: Any, b: Any, *args: Any, **options: Any) -> Any:
    """Return the result of LSQR or LSMR, of which only the solution has a derivative."""
    given = {"damp": 0.0, "atol": 1e-6, "btol": 1e-6} | dict(zip(("damp", "atol", "btol"), args), **options)
    require_options(dict(zip(["x0"], args[6 + (name == "lsqr") :]), **options), x0=(None,))
    (x, status, *rest), (matrix, a) = result, _as_operand(A)
    damp, atol, btol = (as_array(given[key], float) for key in ("damp", "atol", "btol"))
    (rows, unknowns), damping = a.shape, diagonal_matrix(np.broadcast_to(damp, x.shape))
    stacked = of_blocks((rows + unknowns, unknowns), [[a], [damping]])
    sides, failed = np.pad(as_array(b).reshape(-1), (0, unknowns)), sum(status == code for code in _UNFINISHED)
    settings = {"damp": damp, "name": name, "atol": atol, "btol": btol, "is_transposed": False}
    causes = [sides, *values_in(stacked)]
    rest = [without_derivative(y, name, "for its estimates", causes) if type(y) is Tracer else y for y in rest]
    return _solution(x, failed, _fitted, matrix, stacked, sides, **settings), status, *rest
