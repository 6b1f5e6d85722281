"""The derivatives of the Cholesky, QR and LU factorizations."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from tracejit.frontend.core.registry import Registry
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.library.tangents import NoDerivative, require_fixed, require_options
from tracejit.frontend.numpy_api.linalg.parts import adjoint, mirrored, reordered, triangle, with_diagonal
from tracejit.frontend.numpy_api.linalg.systems import Triangular, solved
from tracejit.frontend.numpy_api.matrices import counting
from tracejit.frontend.operands import as_array
from tracejit.ir.graph import INT64, ArrayType
from tracejit.ir.ops.library import Library, Routine

derivative_of = Registry()


def _cholesky(factor: Any, change: Any, lower: Any) -> Any:
    factor = triangle(factor if lower else adjoint(factor), True)
    inner = solved(factor, adjoint(solved(factor, mirrored(change, lower))))
    result = triangle(factor @ with_diagonal(triangle(inner, True), inner.real / 2), True)
    return result if lower else adjoint(result)


@derivative_of(np.linalg.cholesky)
def _numpy_cholesky(factor: Any, d: Any, a: Any, *, upper: Any = False) -> Any:
    require_fixed(upper=upper)
    return _cholesky(factor, d(a), not upper)


@derivative_of("scipy.linalg.cholesky", "scipy.linalg.cho_factor")
def _scipy_cholesky(result: Any, d: Any, a: Any, lower: Any = False, *args: Any, **options: Any) -> Any:
    """Return the tangent of SciPy's Cholesky factor.

    What `cho_factor` leaves in the other triangle is unspecified.
    """
    require_fixed(lower=lower)
    return _cholesky(result if type(result) is Tracer else result[0], d(a), lower)


def _qr(a: Any, da: Any, q: Any, r: Any) -> tuple[Any, Any]:
    """Return the tangents of q and r, where a = q r and the diagonal of r is real. Without `q`, it is found from r."""
    rank, rows = min(a.shape[-2:]), r.shape[-2]
    if q is not None and rows != rank:  # the columns beyond the rank are arbitrary
        raise NoDerivative("for the complete `q` of a matrix with more rows than columns")
    square, rest = r[..., :rank, :rank], r[..., :rank, rank:]
    q = solved(square.mT, a[..., :rank].mT).mT if q is None else q
    moved = solved(square.mT, da[..., :rank].mT).mT
    inner = adjoint(q) @ moved
    upper = triangle(with_diagonal(inner + adjoint(inner), inner.real), False)
    dq, dr = moved - q @ upper, triangle(upper @ square, False)
    if rest.shape[-1]:
        dr = np.concatenate([dr, adjoint(q) @ (da[..., rank:] - dq @ rest)], -1)
    return dq, np.pad(dr, [*[(0, 0)] * (dr.ndim - 2), (0, rows - rank), (0, 0)])


@derivative_of(np.linalg.qr)
def _numpy_qr(result: Any, d: Any, a: Any, mode: str = "reduced") -> Any:
    require_options({"mode": mode}, mode=("reduced", "complete", "r"))
    return _qr(as_array(a), d(a), None, result)[1] if mode == "r" else _qr(as_array(a), d(a), *result)


@derivative_of("scipy.linalg.qr")
def _scipy_qr(result: Any, d: Any, a: Any, *args: Any, **options: Any) -> Any:
    given = dict(zip(("mode", "pivoting"), args[2:]), **options)
    require_options(given, mode=("full", "economic", "r"), pivoting=(False, True))
    matrix, change = (reordered(x.mT, result[-1]).mT if given.get("pivoting") else x for x in (as_array(a), d(a)))
    return _qr(matrix, change, None, result[0])[1] if given.get("mode") == "r" else _qr(matrix, change, *result[:2])


@dataclass(frozen=True)
class _RowOrders(Routine):
    """The routine that turns LAPACK's exchanges of rows into the order that they leave, and its inverse."""

    def run(self, pivots: np.ndarray, rows: np.ndarray) -> list[np.ndarray]:
        orders = np.empty((*pivots.shape[:-1], len(rows)), INT64)
        for place in np.ndindex(pivots.shape[:-1]):
            order = rows.tolist()
            for row, other in zip(rows.tolist(), np.clip(pivots[place], 0, len(rows) - 1).tolist()):
                order[row], order[other] = order[other], order[row]
            orders[place] = order
        return [orders, np.argsort(orders)]


def row_orders(pivots: Any, rows: int) -> list[Any]:
    """Return the order of rows for which a[order] = l u, given the pivots of `lu_factor`, and its inverse."""
    types = (ArrayType((*pivots.shape[:-1], rows), INT64),) * 2
    return [*map(Tracer.holding, Library("lu", _RowOrders(), types).results(pivots.read(), counting(rows).read()))]


@dataclass(frozen=True)
class _LuRows(Routine):
    """The routine that gives the rows for which a = l[rows] u in `scipy.linalg.lu`."""

    def run(self, a: np.ndarray) -> np.ndarray:
        return sys.modules["scipy.linalg"].lu(a, p_indices=True, check_finite=False)[0].astype(INT64)


def _lu(lower: Any, upper: Any, change: Any) -> tuple[Any, Any]:
    """Return the tangents of l and u from that of their product. The other triangle of each is not read."""
    rank = min(change.shape[-2:])
    first, second = lower[..., :rank, :rank], upper[..., :rank, :rank]
    left, right = Triangular(True, unit=True), Triangular(True)
    inner = right.solved(second.mT, left.solved(first, change[..., :rank, :rank]).mT).mT
    dl = triangle(left.applied(first, triangle(inner, True, strict=True)), True, strict=True)
    du = triangle(triangle(inner, False) @ triangle(second, False), False)
    if change.shape[-1] > rank:
        return dl, np.concatenate([du, left.solved(first, change[..., rank:] - dl @ upper[..., rank:])], -1)
    if change.shape[-2] > rank:
        rest = change[..., rank:, :] - lower[..., rank:, :] @ du
        return np.concatenate([dl, right.solved(second.mT, rest.mT).mT], -2), du
    return dl, du


@derivative_of("scipy.linalg.lu_factor")
def _lu_factor(result: Any, d: Any, a: Any, *args: Any, **options: Any) -> Any:
    lu, pivots = result
    parts = _lu(lu, lu, reordered(d(a), row_orders(pivots, lu.shape[-2])[0]))
    dl, du = (np.pad(part, [(0, whole - own) for whole, own in zip(lu.shape, part.shape)]) for part in parts)
    return dl + du


@derivative_of("scipy.linalg.lu")
def _scipy_lu(result: Any, d: Any, a: Any, *args: Any, **options: Any) -> Any:
    *p, lower, upper = result
    if not upper.size:
        d.ignore(a)
        return None
    if not p:
        matrix = as_array(a).read()
        rows = Tracer.holding(Library("lu", _LuRows(), (ArrayType(matrix.shape[:-1], INT64),))(matrix))
    else:
        rows = p[0] if p[0].ndim < lower.ndim else np.argmax(p[0], -1)
    order = np.argsort(rows)
    dl, du = _lu(lower if p else reordered(lower, order), upper, reordered(d(a), order))
    return (None, dl, du) if p else (reordered(dl, rows), du)
