"""Convolution whose weight is a sparse matrix: each output map is a weighted sum of a few shifted input maps."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from tracejit.frontend.capture.sparse import CapturedMatrix, MatrixSource, source_of
from tracejit.frontend.core.poison import is_poison
from tracejit.frontend.core.trace import current_trace, refuse
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.numpy_api.derivatives import call_with_tangent
from tracejit.frontend.operands import as_array, as_value, python_type
from tracejit.ir import ops
from tracejit.ir.dtypes import is_float, working_dtype
from tracejit.ir.graph import INT64, ArrayType, Shape, Value
from tracejit.nn.arguments import (
    floating,
    like,
    operator_function,
    paddings,
    per_axis,
    per_channel,
    spatial_rank,
    window_counts,
)
from tracejit.nn.sparsity import Outline, pattern_of


@operator_function
def sparse_conv(
    x: Any, matrix: Any, b: Any = None, *, size: Any = 1, stride: Any = 1, padding: Any = 0, values: Any = None
) -> Any:
    """Return `conv` with w = matrix.toarray().reshape(F, C, *size), at a cost that follows the stored entries.

    `matrix` is SciPy's CSR, or BSR with square blocks. `values` takes the place of matrix.data, and has a gradient.
    """
    x, origin = floating("x", x), _origin(matrix)
    rank = spatial_rank(x)
    sizes, strides = per_axis("size", size, rank), per_axis("stride", stride, rank)
    pairs = paddings(padding, x.shape[2:], sizes, strides)
    counts = window_counts(x.shape[2:], sizes, strides, pairs)
    outline, tables = _pattern(origin)
    if outline.shape[1] != x.shape[1] * math.prod(sizes):
        raise ValueError(
            f"x of shape {x.shape} and size {sizes} need a matrix with {x.shape[1] * math.prod(sizes)} columns, "
            f"one for each channel and tap, but it has shape {outline.shape}."
        )
    stored = origin.array("data")
    values = stored if values is None else as_array(values)
    if values.shape != stored.shape:
        raise ValueError(f"values must have the shape {stored.shape} of matrix.data, but has shape {values.shape}.")
    dtype = np.result_type(*[working_dtype(array.dtype) for array in (x, values) if is_float(array.dtype)])
    weights = values.reshape(-1)[: outline.entries].astype(dtype)

    windows = Tracer.holding(ops.Window(sizes, strides)(_whole_maps(x, pairs, dtype)))
    taps, places = range(2 + rank, 2 + 2 * rank), range(2, 2 + rank)
    maps = windows.transpose(0, *taps, 1, *places).reshape(outline.shape[1], len(x), *counts)
    y = Tracer.holding(_product(outline, tables, weights, maps)).swapaxes(0, 1)
    y = Tracer.holding(y.read(), like(x, y.shape))
    if b is not None:
        y = y + per_channel("b", floating("b", b), y, y.shape[1])
    return y.astype(x.dtype, copy=False)


def _whole_maps(x: Any, pairs: list[tuple[int, int]], dtype: np.dtype) -> Value:
    """Return x, padded and as (C, N, *spatial), in memory where each map is one run.

    Entries then read it without masks.
    """
    maps = as_value(x.swapaxes(0, 1), dtype)
    if x.read().node is None and x.element_strides[-1] == 1 and not any(map(any, pairs)):
        return maps
    shape = (*maps.shape[:2], *[extent + sum(pair) for extent, pair in zip(maps.shape[2:], pairs)])
    maps = ops.Pad(ops.Section.box((0, 0, *[before for before, _ in pairs]), maps.shape), shape)(maps)
    # A computed value may lie channels-last. A concatenation is stored, and in row-major order if it starts with zeros.
    stored = ops.concat([ops.full(0, maps.type.with_shape((1, *shape[1:]))), maps], 0)
    return ops.Slice(ops.Section.along(stored.shape, 0, 1, shape[0]))(stored)


def _origin(matrix: Any) -> MatrixSource:
    wanted = "matrix must be a SciPy sparse matrix in CSR or BSR format"
    if type(matrix) is not CapturedMatrix:
        kind = matrix.__class__ if is_poison(matrix) else python_type(matrix)
        raise TypeError(f"{wanted}, not {kind.__name__}. Convert it with scipy.sparse.csr_array.")
    origin = source_of(matrix)
    if origin.real.format not in ("csr", "bsr"):
        raise TypeError(f"{wanted}, not {origin.real.format.upper()}. Convert it with tocsr().")
    if origin.real.dtype.kind not in "biuf":
        raise TypeError(f"matrix must hold real numbers, not {origin.real.dtype}.")
    return origin


def _pattern(origin: MatrixSource) -> tuple[Outline, Any]:
    """Return the sparsity pattern of a matrix.

    The tables are constants if the matrix is frozen. Otherwise each call looks them up, and they are an input.
    """
    outline, tables = pattern_of(origin.real)
    structure = [origin.array("indices"), origin.array("indptr")]
    if any(array.storage.written_at for array in structure):
        refuse("this matrix's structure was changed earlier in the function. Change it outside the function.")
    if all(array.known for array in structure):
        origin.fixed("shape")
        return outline, Tracer.holding(ops.constant(tables))
    trace = current_trace()
    name = trace.guard_function.assign(f"{trace.guard_function.constant(pattern_of)}({origin.name})")
    trace.guard_function.require(f"{name}.outline == {trace.guard_function.constant(outline)}")
    return outline, Tracer.holding(trace.input(f"{name}.tables", ArrayType(tables.shape, INT64), (1,)))


class _SiteRows(NamedTuple):
    places: Value
    groups: list[tuple[Value, Value]]  # the entry in each slot, and its column


def _unpacked(outline: Outline, tables: Any) -> tuple[Value, Value, _SiteRows, _SiteRows]:
    """Return each entry's row, each entry's column, the rows of the matrix, and those of its transpose."""
    start = 0

    def table(*shape: int) -> Value:
        nonlocal start
        start += math.prod(shape)
        return tables[start - math.prod(shape) : start].reshape(shape).read()

    def rows(count: int, shapes: tuple[Shape, ...]) -> _SiteRows:
        return _SiteRows(table(count), [(table(*shape), table(*shape)) for shape in shapes])

    entries, (height, width) = outline.entries, outline.shape
    return table(entries), table(entries), rows(height, outline.by_row), rows(width, outline.by_column)


def _product(outline: Outline, tables: Any, weights: Any, maps: Any) -> Value:
    """Return the matrix times `maps`, along their first axis.

    The adjoint of a gather is a scatter, which takes its indices one by one. So the tangent is written in scatters,
    and the backward pass is then made of gathers and sums as the forward pass is.
    """
    zeros = ops.full(0, ArrayType((outline.shape[0], *maps.shape[1:]), maps.dtype))
    if not outline.entries:
        return zeros

    def sparse_conv(tables: Any, weights: Any, maps: Any) -> list[Any]:
        _, _, by_row, _ = _unpacked(outline, tables)
        return [Tracer.holding(_gathered(by_row, weights.read(), maps.read()))]

    def tangent(tables: Any, weights: Any, maps: Any, y: Any, _: Any, dweights: Any, dmaps: Any) -> list[Any]:
        rows, columns, _, by_column = _unpacked(outline, tables)
        terms = ops.Gather()(maps.read(), columns)
        terms = _spread(dweights.read(), terms.shape) * terms
        dy = ops.Scatter(accumulate=True)(ops.full(0, zeros.type), terms, rows)
        return [Tracer.holding(_scattered(by_column, weights.read(), dmaps.read(), dy))]

    (y,) = call_with_tangent(sparse_conv, tangent, tables, weights, maps)
    return y


def _spread(table: Value, shape: Shape) -> Value:
    """Broadcast over trailing axes."""
    return ops.broadcast(ops.reshape(table, table.shape + (1,) * (len(shape) - len(table.shape))), shape)


def _weighted(slots: Value, weights: Value, terms: Value) -> Value:
    """Return the weighted sum of terms.

    Padding is masked, since a weight of zero would not cancel an infinity.
    """
    factors = _spread(ops.Gather()(weights, slots), terms.shape)
    return ops.where(_spread(slots >= 0, terms.shape), terms * factors, 0)


def _gathered(rows: _SiteRows, weights: Value, maps: Value) -> Value:
    """Return the matrix of these rows, times `maps`."""
    total = ops.Reduce("add", (1,))
    sums = [total(_weighted(slots, weights, ops.Gather()(maps, columns))) for slots, columns in rows.groups]
    return ops.Gather()(ops.concat(sums, 0), rows.places) if sums[1:] else sums[0]


def _scattered(rows: _SiteRows, weights: Value, maps: Value, total: Value) -> Value:
    """Return `total` plus the transpose of that matrix times `maps`: the steps of `_gathered`, transposed."""
    add, start = ops.Scatter(accumulate=True), 0
    if rows.groups[1:]:
        maps = add(ops.full(0, maps.type), maps, rows.places)
    for slots, columns in rows.groups:
        count, rest = slots.shape[0], maps.shape[1:]
        part = ops.reshape(ops.Slice(ops.Section.along(maps.shape, 0, start, count))(maps), (count, 1, *rest))
        total = add(total, _weighted(slots, weights, ops.broadcast(part, slots.shape + rest)), columns)
        start += count
    return total
