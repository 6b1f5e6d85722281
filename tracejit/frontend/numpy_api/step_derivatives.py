"""The derivatives of library steps. Each is written with steps that have one too, so any order can be taken.

`library.tangents` has the form of a rule. A routine that reads one triangle of a matrix is differentiated as the
function that it is: the other triangle has no effect.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tracejit import migrations
from tracejit.frontend.core.registry import Registry
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.library.device_forms import solutions
from tracejit.frontend.library.linalg import eigenpairs, singular_triples, solution
from tracejit.frontend.library.patterns import FixedPart, Instance, Leaf, ValuePattern, pattern_of
from tracejit.frontend.library.small_matrices import are_small, solution_or_nan
from tracejit.frontend.library.steps import call_step
from tracejit.frontend.library.tangents import NoDerivative, require_fixed, require_options, require_real
from tracejit.frontend.library.vectorizing import solve_examples
from tracejit.frontend.numpy_api.matrices import counting, eye, tri
from tracejit.frontend.operands import as_array, as_value, shape_of
from tracejit.ir import ops
from tracejit.ir.dtypes import is_inexact
from tracejit.ir.graph import INT64, ArrayType, Node, Shape, Value
from tracejit.ir.ops.library import DeviceForm, Library, Routine, Tangents

derivative_of = Registry()

DerivativeRule = Callable[..., Any]

_ROUNDINGS = 16


def _is_complex(*arrays: Any) -> bool:
    return any(as_array(array).dtype.kind == "c" for array in arrays)


def _require_one_system(a: Any, b: Any, x: Any) -> None:
    if x.shape != as_array(b).shape or as_array(a).ndim != 2:
        raise NoDerivative("for a stack of matrices")


def _lower_mask(a: Any, diagonal: int = 0) -> Any:
    return tri(a.shape[-1], k=diagonal, dtype=bool)


def _triangle(a: Any, lower: Any, diagonal: int = 0) -> Any:
    mask = _lower_mask(a, diagonal)
    return np.where(np.where(lower, mask, mask.T), a, 0)


def mirrored(a: Any, lower: Any) -> Any:
    """Return the symmetric matrix that one triangle stands for."""
    return _triangle(a, lower) + _triangle(a, lower, -1).mT


@dataclass(frozen=True)
class _Solve(Routine):
    """The routine that solves a stack of linear systems, giving NaN for the singular ones."""

    def run(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return solution(a, b)

    def on_device(self, first: ArrayType) -> DeviceForm:
        return solutions

    def vectorized(self, is_batched: tuple[bool, ...], size: int) -> Callable[..., Any]:
        return partial(solve_examples, solution, is_batched)

    def in_loop(self, *operands: Value) -> list[Value] | None:
        return [solution_or_nan(*operands)] if are_small(operands) else None


def _solve_tangent(node: Node, tangents: Tangents) -> Tangents:
    (a, _), (da, db), x = map(Tracer.holding, node.inputs), tangents, Tracer.holding(node.outputs[0])
    change = 0 if da is None else -(Tracer.holding(da) @ x)
    return [
        solved(a, change if db is None else Tracer.holding(db) if da is None else Tracer.holding(db) + change).read()
    ]


def _solve_transposed(node: Node, cotangent: Value, position: int) -> Value:
    assert position == 1
    return solved(Tracer.holding(node.inputs[0]).mT, Tracer.holding(cotangent)).read()


def solved(a: Any, b: Any) -> Any:
    """Return the solution of a x = b.

    Linear in `b`, which is a stack of matrices.
    """
    dtype, batch = np.result_type(a.dtype, b.dtype, np.float32), ops.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (as_value(x, dtype, batch + x.shape[-2:]) for x in (a, b))
    return Tracer.holding(Library("solve", _Solve(), (b.type,), _solve_tangent, _solve_transposed, len(batch))(a, b))


def _change_of_solution(a: Any, da: Any, x: Any, db: Any) -> Any:
    if db.ndim > 1:
        return solved(a, db - da @ x)
    return solved(a, db[..., None] - da @ x[..., None])[..., 0]


@derivative_of(np.linalg.solve)
def _solve(x: Any, d: Any, a: Any, b: Any) -> Any:
    return _change_of_solution(as_array(a), d(a), x, d(b))


@derivative_of("scipy.linalg.solve")
def _scipy_solve(x: Any, d: Any, a: Any, b: Any, lower: Any = False, *, assume_a: Any = None, **options: Any) -> Any:
    require_options(options, transposed=(False,))
    _require_one_system(a, b, x)
    if assume_a in (None, "gen", "general"):
        return _solve(x, d, a, b)
    require_options({"assume_a": assume_a}, assume_a=("pos", "sym", "positive definite", "symmetric"))
    require_real(a)
    return _change_of_solution(mirrored(as_array(a), lower), mirrored(d(a), lower), x, d(b))


@derivative_of("scipy.linalg.solve_triangular")
def _solve_triangular(
    x: Any, d: Any, a: Any, b: Any, trans: Any = 0, lower: Any = False, unit_diagonal: Any = False, **options: Any
) -> Any:
    require_fixed(trans=trans, unit_diagonal=unit_diagonal)
    _require_one_system(a, b, x)
    matrix, change = (_triangle(part, lower, -bool(unit_diagonal)) for part in (as_array(a), d(a)))
    matrix = matrix + eye(matrix.shape[0], dtype=matrix.dtype) if unit_diagonal else matrix
    if trans not in (0, "N"):
        matrix, change = (part.mT.conj() if trans in (2, "C") else part.mT for part in (matrix, change))
    return _change_of_solution(matrix, change, x, d(b))


@derivative_of("scipy.linalg.cho_solve")
def _cholesky_solve(x: Any, d: Any, factored: Any, b: Any, **options: Any) -> Any:
    c, lower = factored
    require_real(c)
    _require_one_system(c, b, x)
    factor, change = (_triangle(np.where(lower, part, part.mT), True) for part in (as_array(c), d(c)))
    half = change @ factor.mT
    return _change_of_solution(factor @ factor.mT, half + half.mT, x, d(b))


@derivative_of(np.linalg.inv, "scipy.linalg.inv")
def _inverse(x: Any, d: Any, a: Any, **options: Any) -> Any:
    require_options(options, assume_a=(None,))
    return -(x @ d(a) @ x)


def inverse_of(a: Any) -> Any:
    return solved(a, as_array(eye(a.shape[-1], dtype=a.dtype)))


@derivative_of(np.linalg.slogdet)
def _log_determinant(result: Any, d: Any, a: Any) -> Any:
    change = (inverse_of(as_array(a)).mT * d(a)).sum((-2, -1))
    return (result[0] * 1j * change.imag, change.real) if _is_complex(a) else (None, change)


def _cholesky(factor: Any, change: Any, lower: Any) -> Any:
    require_real(factor)
    factor, size = _triangle(factor if lower else factor.mT, True), factor.shape[-1]
    inner = solved(factor, solved(factor, mirrored(change, lower)).mT)
    result = _triangle(factor @ (inner * (tri(size) - eye(size) / 2).astype(inner.dtype)), True)
    return result if lower else result.mT


@derivative_of(np.linalg.cholesky)
def _numpy_cholesky(factor: Any, d: Any, a: Any, *, upper: Any = False) -> Any:
    require_fixed(upper=upper)
    return _cholesky(factor, d(a), not upper)


@derivative_of("scipy.linalg.cholesky", "scipy.linalg.cho_factor")
def _scipy_cholesky(result: Any, d: Any, a: Any, lower: Any = False, **options: Any) -> Any:
    """Return the tangent of SciPy's Cholesky factor.

    What `cho_factor` leaves in the other triangle is unspecified.
    """
    factor = result[0] if type(result) is tuple else result
    require_fixed(lower=lower)
    return _cholesky(factor, d(a), lower)


def _resolution(values: Any) -> Any:
    """Return the least gap that tells two values apart.

    Eigenvalues or singular values that are closer than this may be equal ones that rounding has split.
    """
    return abs(values).max(-1, keepdims=True, initial=0)[..., None] * (_ROUNDINGS * float(np.finfo(values.dtype).eps))


def _reciprocal_gaps(values: Any) -> Any:
    """Return 1 / (values[j] - values[i]) at (i, j), and 0 on the diagonal.

    It is infinite for values that may be equal.
    """
    gaps = values[..., None, :] - values[..., :, None]
    reciprocals = np.where(abs(gaps) <= _resolution(values), np.inf, 1 / gaps)
    return np.where(eye(values.shape[-1], dtype=bool), 0, reciprocals)


def _undefined(gaps: Any, moved: Any, also: Any = False) -> Any:
    """Return a row with NaN for each vector whose value is repeated, and else 0.

    Such a vector has no derivative, and a cotangent that merely happens to be zero must not hide that. In a product
    it does not, whereas a vector that is never read still does no harm.
    """
    marks = np.where(np.isinf(gaps).any(-2, keepdims=True) | also, np.nan, np.zeros_like(moved))
    return np.einsum("...ij,...ij->...j", marks, moved)[..., None, :]


@derivative_of(np.linalg.eigh, eigenpairs)
def _eigh(result: Any, d: Any, a: Any, UPLO: str = "L") -> Any:
    require_real(a)
    values, vectors = result
    moved, gaps = mirrored(d(a), UPLO.upper() == "L") @ vectors, _reciprocal_gaps(values)
    return (vectors * moved).sum(-2), vectors @ (gaps * (vectors.mT @ moved)) + _undefined(gaps, moved)


@derivative_of(np.linalg.eigvalsh)
def _eigenvalues(values: Any, d: Any, a: Any, UPLO: str = "L") -> Any:
    return _eigh(call_step("eigh", eigenpairs, (as_array(a), UPLO), {}, harmless=1), d, a, UPLO)[0]


@derivative_of("scipy.linalg.eigh", "scipy.linalg.eigvalsh")
def _scipy_eigh(result: Any, d: Any, a: Any, b: Any = None, *, lower: Any = True, **options: Any) -> Any:
    require_options({"b": b, **options}, b=(None,), type=(1,), subset_by_index=(None,), subset_by_value=(None,))
    require_fixed(lower=lower)
    return (_eigenvalues if type(result) is Tracer else _eigh)(result, d, a, "L" if lower else "U")


@derivative_of(np.linalg.svd, singular_triples, np.linalg.svdvals, "scipy.linalg.svd", "scipy.linalg.svdvals")
def _svd(result: Any, d: Any, a: Any, *args: Any, **options: Any) -> Any:
    require_options(dict(zip(["hermitian"], args[2:]), **options), hermitian=(False,))
    if type(result) is Tracer:
        u, _, vh = call_step("svd", singular_triples, (as_array(a),), {}, harmless=1)
        return (u.conj() * (d(a) @ vh.mT.conj())).sum(-2).real
    u, s, vh = result
    require_real(a)
    if u.shape[-1] != vh.shape[-2]:  # the vectors beyond the rank are arbitrary
        raise NoDerivative("with `full_matrices=True`")
    right, left = d(a) @ vh.mT, d(a).mT @ u
    inner, gaps, row, column = u.mT @ right, _reciprocal_gaps(s), s[..., None, :], s[..., :, None]
    # The gaps between the squares are taken as two factors, since a square could leave the dtype's range.
    share = np.where(eye(s.shape[-1], dtype=bool), 0, row / (row + column))
    du = u @ (gaps * (inner * share + inner.mT * share.mT))
    dv = vh.mT @ (gaps * (inner * share.mT + inner.mT * share))
    if u.shape[-2] > u.shape[-1]:
        du = du + (right - u @ inner) / row
    if vh.shape[-1] > vh.shape[-2]:
        dv = dv + (left - vh.mT @ inner.mT) / row
    is_null = row <= _resolution(s)
    du, dv = (dx + _undefined(gaps, x, is_null & (x.shape[-2] > x.shape[-1])) for dx, x in ((du, right), (dv, left)))
    return du, (u * right).sum(-2), dv.mT


@dataclass(frozen=True)
class _SparseProduct(Routine):
    """The product of the matrix that all but the last operand make up, or its transpose, and the last."""

    matrix: Instance
    transposed: bool

    def run(self, *operands: np.ndarray) -> np.ndarray:
        matrix = self.matrix.build(operands)
        return (matrix.T if self.transposed else matrix) @ operands[-1]


def _sparse_product(function: _SparseProduct, parts: Sequence[Value], x: Value, result: ArrayType) -> Value:
    wide = ArrayType(result.shape, np.result_type(x.dtype, *[part.dtype for part in parts if is_inexact(part.dtype)]))
    op = Library("matmul", function, (wide,), _sparse_tangent, _sparse_transposed)
    return ops.cast(op(*parts, x), result.dtype)


def _sparse_tangent(node: Node, tangents: Tangents) -> Tangents:
    op: Any = node.op
    if any(tangents[:-1]) or tangents[-1] is None:
        return op.unknown_tangents(node, tangents, "with respect to a sparse matrix")
    return [op(*node.inputs[:-1], tangents[-1])]


def _sparse_transposed(node: Node, cotangent: Value, position: int) -> Value:
    function = node.op.routine  # type: ignore[attr-defined]
    *parts, x = node.inputs
    return _sparse_product(replace(function, transposed=not function.transposed), parts, cotangent, x.type)


@derivative_of(operator.matmul)
def _sparse_matmul(result: Any, d: Any, left: Any, right: Any) -> Any:
    """Return the tangent of a sparse product in its dense operand.

    The values of a matrix are differentiated by `nn.sparse_conv`.
    """
    is_right = type(left) is Tracer
    matrix, dense = (right, left) if is_right else (left, right)
    if type(dense) is not Tracer or type(result) is not Tracer or len(matrix.shape) != 2 or dense.ndim > 2:
        raise NoDerivative("except for a sparse matrix and a dense vector or matrix")
    if not is_inexact(matrix.data.dtype):
        raise NoDerivative(f"for a sparse matrix of {matrix.data.dtype}")
    if d.varies(matrix.data):
        raise NoDerivative("with respect to a sparse matrix")
    parts: list[Value] = []

    def describe(x: Any) -> ValuePattern:
        if type(x) is not Tracer:
            return FixedPart.of(x)
        parts.append(x.read())
        return Leaf(len(parts) - 1, np.ndarray, parts[-1].type)

    function = _SparseProduct(Instance(type(matrix), pattern_of(vars(matrix), describe), None), is_right)  # type: ignore[arg-type]
    change, wanted = (np.transpose(x) if is_right else x for x in (d(dense), as_array(result)))
    product = Tracer.holding(_sparse_product(function, parts, as_array(change).read(), as_array(wanted).read().type))
    return product.T if is_right else product


def _picked(x: Any, *positions: Any) -> Any:
    """Return x[positions], without the check that indexing makes: a rule must leave the trace's tests alone."""
    shape = ops.broadcast_shapes(*[shape_of(position) for position in positions])
    return Tracer.holding(ops.Gather()(x.read(), *[as_value(position, INT64, shape) for position in positions]))


def _in_order(change: Any, a: Any, axis: Any) -> tuple[Any, Shape]:
    """Return `change`, in the order that sorts `a` along `axis` (which may be several), as columns; and the
    other axes.
    """
    axes = tuple(range(a.ndim)) if axis is None else normalize_axis_tuple(axis, a.ndim)
    others = tuple(extent for number, extent in enumerate(a.shape) if number not in axes)
    shape = math.prod(a.shape[number] for number in axes), math.prod(others)
    a, change = (np.moveaxis(x, axes, range(len(axes))).reshape(shape) for x in (a, change))
    return _picked(change, np.argsort(a, 0, kind="stable"), counting(shape[1])), others


@derivative_of(np.sort)
def _sort(result: Any, d: Any, a: Any, axis: Any = -1, *args: Any, **options: Any) -> Any:
    require_options(options, descending=(None, False))
    columns, others = _in_order(d(a), as_array(a), axis)
    return np.moveaxis(columns.reshape(columns.shape[0], *others), 0, axis or 0)


@derivative_of(np.partition)
def _partition(result: Any, d: Any, a: Any, kth: Any, axis: Any = -1, *args: Any, **options: Any) -> Any:
    """Return the tangent of `np.partition`.

    The order within each part is the library's own, so elements are matched by their ranks.
    """
    columns, others = _in_order(d(a), as_array(a), axis)
    lines = np.moveaxis(result, axis or 0, 0).reshape(columns.shape)
    ranks = np.argsort(np.argsort(lines, 0, kind="stable"), 0)
    return np.moveaxis(_picked(columns, ranks, counting(ranks.shape[1])).reshape(ranks.shape[0], *others), 0, axis or 0)


@derivative_of(np.median)
def _median(result: Any, d: Any, a: Any, axis: Any = None, *, keepdims: bool = False, **options: Any) -> Any:
    columns, _ = _in_order(d(a), as_array(a), axis)
    if not (count := columns.shape[0]):
        return columns.mean(0).reshape(result.shape)
    return (columns[(count - 1) // 2] * 0.5 + columns[count // 2] * 0.5).reshape(result.shape)


def _quantile(whole: int, result: Any, d: Any, a: Any, q: Any, axis: Any = None, *args: Any, **options: Any) -> Any:
    given = dict(zip(("out", "overwrite_input", "method"), args), **options)
    require_options(given, method=("linear",), weights=(None,))
    ordered, change = (_in_order(x, as_array(a), axis)[0] for x in (as_array(a), d(a)))
    last = ordered.shape[0] - 1
    place, moved = (x.reshape(-1, 1) * (as_array(last, float) / whole) for x in (as_array(q, float), d(q)))
    below = np.clip(np.floor(place), 0, max(last - 1, 0)).astype(INT64)
    (low, high), (dlow, dhigh) = ([_picked(x, below[:, 0] + n) for n in (0, min(last, 1))] for x in (ordered, change))
    return (dlow + (place - below) * (dhigh - dlow) + moved * (high - low)).reshape(result.shape)


derivative_of(np.quantile)(partial(_quantile, 1))
derivative_of(np.percentile)(partial(_quantile, 100))


@derivative_of(np.interp)
def _interp(result: Any, d: Any, x: Any, xp: Any, fp: Any, *args: Any, **options: Any) -> Any:
    given = dict(zip(("left", "right", "period"), args), **options)
    require_options(given, left=(None,), right=(None,), period=(None,))
    if shape_of(xp)[0] < 2:
        raise NoDerivative("for a single point")
    (dx, dxp, dfp), (x, xp, fp) = map(d, (x, xp, fp)), (as_array(x, float), as_array(xp, float), as_array(fp))
    after = np.clip(np.searchsorted(xp, x, side="right"), 1, xp.shape[0] - 1)
    (x0, x1), (f0, f1), (dx0, dx1), (df0, df1) = ([_picked(y, after - n) for n in (1, 0)] for y in (xp, fp, dxp, dfp))
    inside = (x >= x0) & (x <= x1) & (x1 > x0)
    width = np.where(inside, x1 - x0, 1)
    share = np.where(inside, (x - x0) / width, x >= x1)
    return df0 + share * (df1 - df0) + np.where(inside, (f1 - f0) / width, 0) * (dx - dx0 - share * (dx1 - dx0))


@derivative_of(np.linalg.pinv, "scipy.linalg.pinv")
def _pseudoinverse(x: Any, d: Any, a: Any, *args: Any, **options: Any) -> Any:
    """Return the tangent of the pseudoinverse.

    It holds wherever the rank is constant and only zeros are cut off.
    """
    if args or options:
        raise NoDerivative(f"with `{next(iter(options))}`" if options else "with a cutoff")
    require_real(a)
    a, turned = as_array(a), d(a).mT
    left, right = x @ (x.mT @ turned), turned @ (x.mT @ x)
    return left - (left @ a) @ x + right - x @ (a @ right) - x @ d(a) @ x


def _change_of_fit(a: Any, da: Any, b: Any, db: Any, x: Any, rank: Any) -> tuple[Any, Any, Any]:
    """Return the tangents of the least solution of least squares, the squared residuals and the singular values, while
    the rank holds.
    """
    u, s, vh = call_step("svd", singular_triples, (a,), {}, harmless=1)
    kept = counting(s.shape[0]) < rank
    inverse = (vh.T * np.where(kept, 1 / np.where(kept, s, 1), 0)) @ u.T
    residual, moved, free = b - a @ x, db - da @ x, da.T @ (inverse.T @ x)
    change = inverse @ (moved + inverse.T @ (da.T @ residual) - a @ free) + free
    return change, 2 * (residual * moved).sum(0), (u * (da @ vh.T)).sum(0)


@derivative_of(np.linalg.lstsq)
def _least_squares(result: Any, d: Any, a: Any, b: Any, rcond: Any = None) -> Any:
    require_real(a, b)
    require_options({"rcond": rcond}, rcond=(None, -1))
    x, residuals, rank, _ = result
    change, squares, singular = _change_of_fit(as_array(a, x.dtype), d(a), as_array(b), d(b), x, rank)
    return change, squares if residuals.size else np.zeros(0), 0, singular


@derivative_of(np.polyfit)
def _polyfit(result: Any, d: Any, x: Any, y: Any, deg: Any, *args: Any, **options: Any) -> Any:
    given = dict(zip(("rcond", "full", "w", "cov"), args), **options)
    require_options(given, rcond=(None,), full=(False,), w=(None,), cov=(False,))
    require_real(x, y)
    if result.shape[0] > shape_of(x)[0]:
        raise NoDerivative("with fewer points than coefficients")
    powers = np.vander(as_array(x, result.dtype), result.shape[0])
    slopes = np.pad(powers[:, 1:], [(0, 0), (0, 1)]) * counting(result.shape[0])[::-1]
    # As in NumPy, columns of unit length keep the problem well conditioned.
    lengths = np.linalg.norm(powers, axis=0)
    a, da = powers / lengths, slopes * d(x)[:, None] / lengths
    change, _, _ = _change_of_fit(a, da, as_array(y), d(y), (result.T * lengths).T, result.shape[0])
    _, s, _ = call_step("svd", singular_triples, (a,), {}, harmless=1)
    is_determined = s[-1] > s[0] * shape_of(x)[0] * np.finfo(s.dtype).eps
    return (change.T / np.where(is_determined, lengths, np.nan)).T


@derivative_of(np.linalg.qr)
def _qr(result: Any, d: Any, a: Any, mode: str = "reduced") -> Any:
    require_options({"mode": mode}, mode=("reduced",))
    require_real(a)
    if result[1].shape[-1] != result[1].shape[-2]:
        raise NoDerivative("for a matrix with more columns than rows")
    q, r = result
    moved = solved(r.mT, d(a).mT).mT
    inner = q.mT @ moved
    upper = inner - _triangle(inner, True, -1) + _triangle(inner, True, -1).mT
    return moved - q @ upper, _triangle(upper @ r, False)


__getattr__ = migrations.finder(__name__)
