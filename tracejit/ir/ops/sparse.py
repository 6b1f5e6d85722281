"""The product of a matrix in compressed rows with a dense one.

It is one op while derivatives and batches may still be taken. Simplification then writes it as loops, which become a
routine. Every position is clamped into range, so no pattern makes them read or write out of bounds.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from tracejit.ir.graph import INT64, ArrayType, Node, Op, Value, current_builder
from tracejit.ir.ops.constants import Iota, full
from tracejit.ir.ops.indexing import Gather, Scatter
from tracejit.ir.ops.movement import Pad, Section, Slice, concat, move_axis, reshape
from tracejit.ir.ops.prefixes import along
from tracejit.ir.ops.reduction import Cumulative, Reduce
from tracejit.ir.ops.scalar import apply, cast, where
from tracejit.ir.ops.scan import Scan
from tracejit.ir.regions import graph_of, types_of
from tracejit.ir.sizes import same, value_of

_POSITION, _UINT32, _UINT64 = ArrayType((), INT64), np.dtype(np.uint32), np.dtype(np.uint64)
_MANY_ENTRIES = 1 << 16  # from here on the cost of a call no longer matters, and rows are worth sharing among threads

Body = Callable[..., Sequence[Value]]


def _clamped(x: Value, most: int) -> Value:
    natural = cast(cast(x, _UINT32), INT64) if x.dtype == np.int32 else apply("maximum", cast(x, INT64), 0)
    return apply("minimum", natural, most)


def _column(index: Value, extent: int) -> Value:
    """Return an index, or the last column if it is out of range. Without a sign, that takes one comparison."""
    return cast(apply("minimum", cast(cast(index, INT64), _UINT64), extent - 1), INT64)


def _counting(count: int) -> Value:
    return Iota(ArrayType((count,), INT64))()


def rows_of_entries(starts: Value, count: int) -> Value:
    """Return the row of each of `count` stored entries. It is out of range for those that lie in no row."""
    marks = Scatter(accumulate=True)(
        full(0, ArrayType((count + 1,), INT64)), full(1, ArrayType(starts.shape, INT64)), cast(starts, INT64)
    )
    return Cumulative("add", 0)(Slice(Section.box((0,), (count,)))(marks)) - 1


def _for_each(count: int, body: Body, carried: Sequence[Value], shared: Sequence[Value]) -> Sequence[Value]:
    """Return the results of a loop whose `body` takes (counter, *carried, *shared), and may add rows to stack."""
    operands = [full(0, _POSITION), *carried, *shared]
    graph = graph_of(lambda n, *rest: [n + 1, *body(n, *rest)], types_of(operands), current_builder().source)
    return Scan(graph, count, 1 + len(carried), len(shared)).results(*operands)[1:]


def _over_row(row: Value, starts: Value, body: Body, total: Value, shared: Sequence[Value]) -> Value:
    """Return `total` after `total = body(entry, total, *shared)` for each of a row's entries, which `shared[0]` has."""
    first, stop = (_clamped(Gather()(starts, at), shared[0].shape[0]) for at in (row, row + 1))

    def iteration(_: Value, entry: Value, total: Value, stop: Value, *shared: Value) -> list[Value]:
        following = entry + 1
        return [following < stop, following, *body(entry, total, *shared)]

    operands = [first < stop, first, total, stop, *shared]
    graph = graph_of(iteration, types_of(operands), current_builder().source)
    return Scan(graph, None, 3, 1 + len(shared)).results(*operands)[2]


@dataclass(frozen=True)
class SparseProduct(Op):
    """The op (starts, indices, values, x) -> a @ x, or a.T @ x if it is `transposed`. The result has `extent` rows.

    Row i of a has values[k] in the column indices[k], for starts[i] <= k < starts[i + 1]. The result has the dtype of
    the matrix x, to which the values are converted. No operand is empty. With `in_parallel`, a transposed product is
    one scatter of all the entries, which a GPU can spread over its threads.
    """

    extent: int
    transposed: bool = False
    in_parallel: bool = False

    foldable = False  # the kernel rounds otherwise than NumPy

    def infer(self, starts: ArrayType, indices: ArrayType, values: ArrayType, x: ArrayType) -> ArrayType:
        assert starts.shape == (1 + (x.shape[0] if self.transposed else self.extent),) and indices.shape == values.shape
        return x.with_shape((self.extent, x.shape[1]))

    def evaluate(self, starts: np.ndarray, indices: np.ndarray, values: np.ndarray, x: np.ndarray) -> np.ndarray:
        bounds = np.clip(starts.astype(INT64), 0, len(values))
        counts = np.maximum(np.diff(bounds), 0)
        rows = np.repeat(np.arange(len(counts)), counts)
        entries = np.arange(len(rows)) + (bounds[1:] - np.cumsum(counts))[rows]
        columns = np.minimum(indices[entries].astype(_UINT64), (self.extent if self.transposed else len(x)) - 1)
        targets, sources = (columns, rows) if self.transposed else (rows, columns)
        result = np.zeros((self.extent, x.shape[1]), x.dtype)
        for column in range(x.shape[1]):
            np.add.at(result[:, column], targets, values[entries].astype(x.dtype) * x[sources, column])
        return result

    def _coordinates(self, starts: Value, indices: Value, x: Value) -> tuple[Value, Value, Value]:
        """Return, for each entry, its row of the result, its row of x, and whether it counts."""
        width = self.extent if self.transposed else x.shape[0]
        rows, columns = rows_of_entries(starts, indices.shape[0]), _column(indices, width)
        counts = (rows >= 0) & (rows < starts.shape[0] - 1)
        return (columns, rows, counts) if self.transposed else (rows, columns, counts)

    def jvp(self, node: Node, tangents: Sequence[Value | None]) -> list[Value | None]:
        (*pattern, values, x), (*_, dvalues, dx) = node.inputs, tangents
        terms = [self(*pattern, a, b) for a, b in ((dvalues, x), (values, dx)) if a is not None and b is not None]
        return [reduce(operator.add, terms)]

    def adjoint(self, node: Node, cotangent: Value, position: int) -> Value:
        starts, indices, values, x = node.inputs
        if position == 3:
            return replace(self, extent=x.shape[0], transposed=not self.transposed)(starts, indices, values, cotangent)
        targets, sources, counts = self._coordinates(starts, indices, x)
        return cast(
            where(counts, Reduce("add", (1,))(Gather()(cotangent, targets) * Gather()(x, sources)), 0), values.dtype
        )

    def batch_some(self, operands: Sequence[Value], is_batched: Sequence[bool]) -> Value | None:
        if any(is_batched[:-1]):
            return None
        size, rows, columns = operands[-1].shape
        side_by_side = self(*operands[:-1], reshape(move_axis(operands[-1], 0, 1), (rows, size * columns)))
        return move_axis(reshape(side_by_side, (self.extent, size, columns)), 1, 0)

    def batch(self, starts: Value, indices: Value, values: Value, x: Value) -> Value:
        """Return the product with one block-diagonal matrix. Each block has a further row, for its unused entries."""
        (size, count), (_, given, columns), rows = indices.shape, x.shape, starts.shape[1]
        width = self.extent if self.transposed else given
        starts = _clamped(starts, count) + along(_counting(size) * count, 0, starts.shape)
        starts = concat([reshape(starts, (size * rows,)), full(size * count, ArrayType((1,), INT64))], 0)
        indices = _column(indices, width) + along(_counting(size) * width, 0, indices.shape)
        taken, made = (rows, width) if self.transposed else (width, rows)
        x = Pad(Section.box((0, 0, 0), x.shape), (size, taken, columns))(x) if self.transposed else x
        entries = [reshape(part, (size * count,)) for part in (indices, values)]
        result = replace(self, extent=size * made)(starts, *entries, reshape(x, (size * taken, columns)))
        return Slice(Section.box((0, 0, 0), (size, self.extent, columns)))(reshape(result, (size, made, columns)))

    def expanded(self, starts: Value, indices: Value, values: Value, x: Value) -> Value:
        """Return the result in other ops. Each of its elements adds its terms in the order of the entries."""
        result = x.type.with_shape((self.extent, x.shape[1]))
        if self.transposed and self.in_parallel:
            targets, sources, counts = self._coordinates(starts, indices, x)
            terms = Gather()(x, sources)
            terms = where(along(counts, 0, terms.shape), along(cast(values, x.dtype), 0, terms.shape) * terms, 0)
            return Scatter(accumulate=True)(full(0, result), terms, targets)
        rows, operands = starts.shape[0] - 1, (starts, indices, values)
        if not same(x.shape[1], 1):
            return _for_each(rows, self._add_row, [full(0, result)], (*operands, x))[0]
        body, zeros = (
            (self._add_row, [full(0, result.with_shape((self.extent,)))])
            if self.transposed
            else (_row_times_vector, [])
        )
        return reshape(_for_each(rows, body, zeros, (*operands, reshape(x, x.shape[:1])))[0], result.shape)

    def _add_row(self, row: Value, result: Value, starts: Value, *shared: Value) -> list[Value]:
        def add_entry(
            entry: Value, result: Value, indices: Value, values: Value, x: Value, row: Value
        ) -> Sequence[Value]:
            column = _column(Gather()(indices, entry), (result if self.transposed else x).shape[0])
            shared = [cast(Gather()(values, entry), x.dtype), x, *((column, row) if self.transposed else (row, column))]
            if len(x.shape) == 1:
                return _add_term(result, *shared)
            return _for_each(x.shape[1], lambda n, *rest: _add_term(*rest, n), [result], shared)

        return [_over_row(row, starts, add_entry, result, (*shared, row))]


def lags_behind_scipy(node: Node) -> bool:
    """Return whether a node is a sparse product that SciPy does about as quickly, or more so, at the present sizes."""
    if not isinstance(node.op, SparseProduct):
        return False
    entries, columns = value_of(node.inputs[2].shape[0]), value_of(node.outputs[0].shape[1])
    if node.outputs[0].dtype.kind == "c":
        return node.op.transposed or entries * columns < _MANY_ENTRIES
    return node.op.transposed and entries >= _MANY_ENTRIES * min(columns, 4)  # wide rows gain until memory limits


def _add_term(result: Value, factor: Value, x: Value, *positions: Value) -> list[Value]:
    target, source, *column = positions
    total = Gather()(result, target, *column) + factor * Gather()(x, source, *column)
    return [Scatter(accumulate=False, distinct=True)(result, total, target, *column)]


def _row_times_vector(row: Value, starts: Value, indices: Value, values: Value, x: Value) -> list[Value]:
    def add_entry(entry: Value, total: Value, indices: Value, values: Value, x: Value) -> list[Value]:
        return [
            total + cast(Gather()(values, entry), x.dtype) * Gather()(x, _column(Gather()(indices, entry), x.shape[0]))
        ]

    return [_over_row(row, starts, add_entry, full(0, x.type.with_shape(())), (indices, values, x))]
