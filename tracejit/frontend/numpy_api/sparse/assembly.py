"""The results of SciPy's functions and methods of sparse matrices, in terms of their arguments' expressions.

A rule takes the shape of the result that SciPy gave, and the call's own arguments with an expression for each sparse
one. It returns an expression if the result is sparse, and otherwise an array with its elements. SciPy has checked the
arguments by then.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate
from typing import Any

import numpy as np

from tracejit.frontend.core.registry import Registry
from tracejit.frontend.library.tangents import NoDerivative
from tracejit.frontend.numpy_api.derivatives import constant_option, gathered
from tracejit.frontend.numpy_api.matrices import counting, eye
from tracejit.frontend.numpy_api.sparse.expressions import (
    Dense,
    Entries,
    Expression,
    Extents,
    Kronecker,
    SparseArgument,
    Sum,
    added,
    added_at,
    diagonal_matrix,
    mapped,
    product,
    stored,
)
from tracejit.frontend.operands import as_array, shape_of

assembles = Registry()

_ELEMENTWISE = {"copy": np.positive, "neg": np.negative, "conj": np.conj}
_CONSTRUCTORS = [f"{form}_{kind}" for form in ("bsr", "coo", "csc", "csr", "dia") for kind in ("array", "matrix")]


def as_expression(x: Any) -> Expression:
    """Return the expression for an argument that may be sparse or dense."""
    if isinstance(x, Expression):
        return x
    array = np.atleast_2d(as_array(x)).copy()
    return Dense(array.shape, array)


def stored_values(name: str, form: str, args: Sequence[Any], options: dict[str, Any]) -> Any:
    """Return the values that a call's result stores, if those are an argument's one for one, and else None.

    Each sparse argument is a `SparseArgument` whose tangent follows its stored values.
    """
    first, *others = sorted(args, key=lambda x: type(x) is not SparseArgument) or [options.get("arg1")]
    if name in _CONSTRUCTORS and type(first) is tuple and (len(first) == 3 or form in ("coo", "dia")):
        return as_array(first[0])
    if type(first) is not SparseArgument:
        return None
    values = type(first.matrix).parts(first.matrix)[1]["data"]
    if name == "mul" and type(others[0]) is not SparseArgument and not shape_of(others[0]):
        return values * others[0]
    return _ELEMENTWISE[name](values) if name in _ELEMENTWISE else None


def _identity(size: int) -> Entries:
    return diagonal_matrix(as_array(np.ones(size, np.float32)))


@assembles("tocsr", "tocsc", "tocoo", "todia", "tobsr", "asformat", "copy", "astype")
def _converted(shape: Extents, a: Expression, *args: Any, **options: Any) -> Expression:
    return a


@assembles(*_CONSTRUCTORS)
def _constructed(extents: Extents, /, arg1: Any, *args: Any, **options: Any) -> Expression:
    if type(arg1) is not tuple:
        return as_expression(arg1)
    values, (rows, columns) = arg1  # the other tuples are stored as they are given
    return Entries(extents, as_array(rows).copy(), as_array(columns).copy(), as_array(values).copy())


@assembles("diags", "diags_array")
def _diagonals(extents: Extents, /, diagonals: Any, offsets: Any = 0, *args: Any, **options: Any) -> Expression:
    places = constant_option("offsets", offsets)
    if not np.ndim(places):
        places, diagonals = [places], diagonals if shape_of(diagonals[0]) else [diagonals]
    terms: list[Expression] = []
    for number, offset in enumerate(map(int, places)):
        length = min(extents[0] + offset, extents[1] - offset, *extents)
        values = np.broadcast_to(np.atleast_1d(as_array(diagonals[number]))[:length], (length,)).copy()
        terms.append(Entries(extents, counting(length) + max(-offset, 0), counting(length) + max(offset, 0), values))
    return reduce(added, terms)


@assembles("spdiags")
def _stored_diagonals(shape: Extents, data: Any, diags: Any, *args: Any, **options: Any) -> Expression:
    return stored("dia", shape, {"data": np.atleast_2d(as_array(data)), "offsets": np.atleast_1d(as_array(diags))}.get)


@assembles("transpose")
def _transposed(shape: Extents, a: Expression, *args: Any, **options: Any) -> Expression:
    return a.transposed()


@assembles("conj", "conjugate")
def _conjugated(shape: Extents, a: Expression, *args: Any, **options: Any) -> Expression:
    return mapped(a, np.conj, in_each_factor=True)


@assembles("neg")
def _negated(shape: Extents, a: Any) -> Any:
    return mapped(a, lambda values: values * np.int8(-1)) if isinstance(a, Expression) else -as_array(a)


@assembles("add")
def _added(shape: Extents, a: Any, b: Any) -> Any:
    a, b = (a, b) if isinstance(a, Expression) else (b, a)
    if isinstance(b, Expression):
        return added(a, b)
    return _dense(shape, a) + b if shape_of(b) else a  # the only number that can be added is zero


@assembles("sub")
def _subtracted(shape: Extents, a: Any, b: Any) -> Any:
    return _added(shape, a, _negated(shape, b))


@assembles("mul", "multiply")
def _multiplied(shape: Extents, a: Any, b: Any) -> Expression:
    a, b = (a, b) if isinstance(a, Expression) else (b, a)
    if isinstance(b, Expression) or a.shape != shape:
        raise NoDerivative("for two sparse matrices, or one that is broadcast")
    factors = np.atleast_2d(as_array(b)).copy()
    if factors.size == 1:
        return mapped(a, lambda values: values * factors[0, 0])
    if factors.shape[0] == 1:
        return product(a, diagonal_matrix(factors[0]))
    if factors.shape[1] == 1:
        return product(diagonal_matrix(factors[:, 0]), a)
    entries = a.entries()
    return entries._replace(values=entries.values * gathered(factors, entries.rows, entries.columns))


@assembles("truediv")
def _divided(shape: Extents, a: Any, b: Any) -> Expression:
    if isinstance(b, Expression) or shape_of(b):
        raise NoDerivative("for a sparse matrix, unless it is divided by a number")
    return _multiplied(shape, a, 1 / as_array(b))


@assembles("matmul")
def matrix_product(shape: Any, a: Any, b: Any) -> Any:
    if isinstance(a, Expression) and isinstance(b, Expression):
        return product(a, b)
    if not isinstance(a, Expression):
        return matrix_product(shape, b.transposed(), as_array(a).T).T
    if (b := as_array(b)).ndim > 2:
        raise NoDerivative("for a sparse matrix and a stack of dense ones")
    return a.times(b) if b.ndim == 2 else a.times(b[:, None]).reshape(a.shape[0])


@assembles("matrix_power")
def _power(shape: Extents, A: Expression, power: Any) -> Expression:
    count = int(constant_option("power", power))
    return reduce(product, [A] * count) if count else _identity(shape[0])


@assembles("kron")
def _kronecker(shape: Extents, A: Any, B: Any, format: Any = None) -> Expression:
    return Kronecker(shape, as_expression(A), as_expression(B))


@assembles("kronsum")
def _kronecker_sum(shape: Extents, A: Any, B: Any, format: Any = None) -> Expression:
    a, b = as_expression(A), as_expression(B)
    return Sum(shape, Kronecker(shape, _identity(b.shape[0]), a), Kronecker(shape, b, _identity(a.shape[0])))


def _selection(positions: Any, extent: int) -> Entries:
    """Return the matrix that picks these rows of one that has `extent` of them."""
    return _identity(count := positions.shape[0])._replace(shape=(count, extent), columns=positions)


def _placed(shape: Extents, a: Expression, row: int, column: int) -> Expression:
    rows, columns = (_selection(counting(n) + start, whole) for n, start, whole in zip(a.shape, (row, column), shape))
    return product(rows.transposed(), product(a, columns))


@assembles("bmat", "block_array")
def of_blocks(shape: Extents, blocks: Any, *args: Any, **options: Any) -> Expression:
    given = {(i, j): as_expression(x) for i, row in enumerate(blocks) for j, x in enumerate(row) if x is not None}
    extents = [{place[axis]: a.shape[axis] for place, a in given.items()} for axis in (0, 1)]
    rows, columns = ([0, *accumulate(each.get(n, 0) for n in range(max(each)))] for each in extents)
    return reduce(added, [_placed(shape, a, rows[i], columns[j]) for (i, j), a in given.items()])


assembles("hstack")(lambda shape, blocks, *args, **options: of_blocks(shape, [blocks]))
assembles("vstack")(lambda shape, blocks, *args, **options: of_blocks(shape, [[block] for block in blocks]))
assembles("block_diag")(lambda shape, mats, *_, **__: of_blocks(shape, [[None] * n + [a] for n, a in enumerate(mats)]))


@assembles("getitem")
def _indexed(shape: Any, a: Expression, key: Any) -> Any:
    keys = (*key, slice(None))[:2] if type(key) is tuple else (key, slice(None))
    if any(x is None or x is ... or isinstance(x, Expression) for x in keys):
        raise NoDerivative("with this subscript of a sparse matrix")
    rows, columns = (as_array(counting(extent)[x]).reshape(-1) for extent, x in zip(a.shape, keys))
    if shape and shape != (rows.shape[0], columns.shape[0]):
        raise NoDerivative("for single elements of a sparse matrix that arrays pick")
    chosen = product(_selection(rows, a.shape[0]), product(a, _selection(columns, a.shape[1]).transposed()))
    return chosen if shape else _summed(shape, chosen)


@assembles("tril")
def _lower(shape: Extents, A: Any, k: Any = 0, format: Any = None) -> Expression:
    entries = as_expression(A).entries()
    return entries.where(entries.columns - entries.rows <= k)


@assembles("triu")
def _upper(shape: Extents, A: Any, k: Any = 0, format: Any = None) -> Expression:
    entries = as_expression(A).entries()
    return entries.where(entries.columns - entries.rows >= k)


@assembles("toarray", "todense")
def _dense(shape: Extents, a: Expression, order: Any = None, out: Any = None) -> Any:
    if out is not None:
        raise NoDerivative("with `out`")
    try:
        entries = a.entries()
    except NoDerivative:
        if a.shape[0] < a.shape[1]:  # so that nothing is square in the longer side
            return a.transposed().times(eye(a.shape[0], dtype=np.float32)).T
        return a.times(eye(a.shape[1], dtype=np.float32))
    return added_at(a.shape, entries.values, entries.rows, entries.columns)


@assembles("sum")
def _summed(shape: Any, a: Expression, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
    if out is not None:
        raise NoDerivative("with `out`")
    axes = {n % 2 for n in np.ravel([0, 1] if axis is None else constant_option("axis", axis))}
    sums = matrix_product(shape, a.transposed() if 0 in axes else a, np.ones(a.shape[0 not in axes], np.float32))
    return sums.sum() if len(axes) == 2 else sums


@assembles("mean")
def _mean(shape: Any, a: Expression, *args: Any, **options: Any) -> Any:
    sums = as_array(_summed(shape, a, *args, **options))
    return sums * (sums.size / (a.shape[0] * a.shape[1]))


@assembles("diagonal")
def _diagonal(shape: Any, a: Expression, k: Any = 0) -> Any:
    entries = a.entries()
    values = entries.where(entries.columns - entries.rows == k).values
    return added_at(shape, values, np.minimum(entries.rows, entries.columns))


@assembles("trace")
def _trace(shape: Any, a: Expression, offset: Any = 0) -> Any:
    entries = a.entries()
    return entries.where(entries.columns - entries.rows == offset).values.sum()
