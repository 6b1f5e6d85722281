"""The derivatives of library steps that sort, select and interpolate. `library.tangents` has the form of a rule."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tracejit import migrations
from tracejit.frontend.core.registry import Registry
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.library.patterns import FixedPart, Instance, Leaf, ValuePattern, pattern_of
from tracejit.frontend.library.tangents import NoDerivative, require_options
from tracejit.frontend.numpy_api.linalg.parts import picked
from tracejit.frontend.numpy_api.matrices import counting
from tracejit.frontend.operands import as_array, shape_of
from tracejit.ir import ops
from tracejit.ir.dtypes import is_inexact
from tracejit.ir.graph import INT64, ArrayType, Node, Shape, Value
from tracejit.ir.ops.library import Library, Routine, Tangents

derivative_of = Registry()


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


def _in_order(change: Any, a: Any, axis: Any) -> tuple[Any, Shape]:
    """Return `change`, in the order that sorts `a` along `axis` (which may be several), as columns; and the
    other axes.
    """
    axes = tuple(range(a.ndim)) if axis is None else normalize_axis_tuple(axis, a.ndim)
    others = tuple(extent for number, extent in enumerate(a.shape) if number not in axes)
    shape = math.prod(a.shape[number] for number in axes), math.prod(others)
    a, change = (np.moveaxis(x, axes, range(len(axes))).reshape(shape) for x in (a, change))
    return picked(change, np.argsort(a, 0, kind="stable"), counting(shape[1])), others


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
    return np.moveaxis(picked(columns, ranks, counting(ranks.shape[1])).reshape(ranks.shape[0], *others), 0, axis or 0)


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
    (low, high), (dlow, dhigh) = ([picked(x, below[:, 0] + n) for n in (0, min(last, 1))] for x in (ordered, change))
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
    (x0, x1), (f0, f1), (dx0, dx1), (df0, df1) = ([picked(y, after - n) for n in (1, 0)] for y in (xp, fp, dxp, dfp))
    inside = (x >= x0) & (x <= x1) & (x1 > x0)
    width = np.where(inside, x1 - x0, 1)
    share = np.where(inside, (x - x0) / width, x >= x1)
    return df0 + share * (df1 - df0) + np.where(inside, (f1 - f0) / width, 0) * (dx - dx0 - share * (dx1 - dx0))


__getattr__ = migrations.finder(__name__)
