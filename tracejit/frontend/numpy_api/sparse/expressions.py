"""Sparse matrices as expressions in the traced values that they were built from.

SciPy drops the entries that come out as zero when it adds, multiplies or converts matrices, but a derivative with
respect to such an entry need not be zero. So tangents cannot follow what a matrix stores. They follow its expression,
whose form does not depend on any value, and which multiplies dense matrices by ops that have derivatives.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tracejit.frontend.core.trace import current_trace
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.library.steps import SparseStandIn
from tracejit.frontend.library.tangents import NoDerivative
from tracejit.frontend.numpy_api.derivatives import gathered
from tracejit.frontend.numpy_api.matrices import counting
from tracejit.frontend.operands import as_array, as_value
from tracejit.ir import ops
from tracejit.ir.graph import INT64
from tracejit.ir.ops.sparse import rows_of_entries

Extents = tuple[int, int]
ValueMap = Callable[[Any], Any]


def added_at(shape: tuple[int, ...], terms: Any, *positions: Any) -> Any:
    """Return zeros to which the terms have been added at these positions."""
    zeros, places = as_value(0, terms.dtype, shape), [as_value(position, INT64) for position in positions]
    is_empty = not terms.size or 0 in shape
    return Tracer.holding(zeros if is_empty else ops.Scatter(accumulate=True)(zeros, terms.read(), *places))


class Entries(NamedTuple):
    """The matrix with these values at these positions. Those at one position add up."""

    shape: Extents
    rows: Any
    columns: Any
    values: Any

    def times(self, x: Any) -> Any:
        terms = self.values[:, None] * gathered(x, self.columns) if x.size else self.values[:0, None] * x[:0]
        return added_at((self.shape[0], x.shape[1]), terms, self.rows)

    def transposed(self) -> Expression:
        return Entries(self.shape[::-1], self.columns, self.rows, self.values)

    def entries(self) -> Entries:
        return self

    def where(self, is_kept: Any) -> Entries:
        return self._replace(values=np.where(is_kept, self.values, 0))


class Compressed(NamedTuple):
    """The matrix in compressed rows, or if it is `by_column` in compressed columns."""

    shape: Extents
    starts: Any
    indices: Any
    values: Any
    by_column: bool

    def times(self, x: Any) -> Any:
        dtype, trace = np.result_type(self.values.dtype, x.dtype), current_trace()
        if not (self.values.size and self.indices.size and x.size and self.shape[0]):
            return added_at((self.shape[0], x.shape[1]), as_array(x[:0], dtype))
        on_gpu = trace.options.asks_for_gpu or trace.environment.has_device_arrays
        op = ops.SparseProduct(self.shape[0], self.by_column, on_gpu)
        return Tracer.holding(op(self.starts.read(), self.indices.read(), self.values.read(), as_value(x, dtype)))

    def transposed(self) -> Expression:
        return self._replace(shape=self.shape[::-1], by_column=not self.by_column)

    def entries(self) -> Entries:
        lines: Any = Tracer.holding(rows_of_entries(self.starts.read(), self.values.shape[0]))
        positions = (self.indices, lines) if self.by_column else (lines, self.indices)
        return Entries(self.shape, *positions, self.values).where((lines >= 0) & (lines < self.starts.shape[0] - 1))


class Dense(NamedTuple):
    """The matrix that an array is."""

    shape: Extents
    values: Any

    def times(self, x: Any) -> Any:
        return self.values @ x

    def transposed(self) -> Expression:
        return Dense(self.shape[::-1], self.values.T)

    def entries(self) -> Entries:
        return grid(self.shape, counting(self.shape[0])[:, None], counting(self.shape[1]), self.values)


class Sum(NamedTuple):
    """The sum of two matrices."""

    shape: Extents
    left: Any
    right: Any

    def times(self, x: Any) -> Any:
        return self.left.times(x) + self.right.times(x)

    def transposed(self) -> Expression:
        return Sum(self.shape[::-1], self.left.transposed(), self.right.transposed())

    def entries(self) -> Entries:
        return Entries(self.shape, *map(np.concatenate, zip(self.left.entries()[1:], self.right.entries()[1:])))


class Composition(NamedTuple):
    """The product of two matrices."""

    shape: Extents
    left: Any
    right: Any

    def times(self, x: Any) -> Any:
        return self.left.times(self.right.times(x))

    def transposed(self) -> Expression:
        return Composition(self.shape[::-1], self.right.transposed(), self.left.transposed())

    def entries(self) -> Entries:
        raise NoDerivative("for a sparse matrix that was made by a product, by indexing or of blocks")


class Kronecker(NamedTuple):
    """The Kronecker product of two matrices."""

    shape: Extents
    left: Any
    right: Any

    def times(self, x: Any) -> Any:
        (outer, first), (inner, second), count = self.left.shape, self.right.shape, x.shape[1]
        x = self.left.times(x.reshape(first, second * count)).reshape(outer, second, count)
        x = self.right.times(x.swapaxes(0, 1).reshape(second, outer * count)).reshape(inner, outer, count)
        return x.swapaxes(0, 1).reshape(outer * inner, count)

    def transposed(self) -> Expression:
        return Kronecker(self.shape[::-1], self.left.transposed(), self.right.transposed())

    def entries(self) -> Entries:
        left, right = self.left.entries(), self.right.entries()
        rows, columns = (as_array(left[n], INT64)[:, None] * right.shape[n - 1] + right[n] for n in (1, 2))
        return grid(self.shape, rows, columns, left.values[:, None] * right.values)


Leaf = Entries | Compressed | Dense
Expression = Leaf | Sum | Composition | Kronecker


class SparseArgument(NamedTuple):
    """A sparse argument of a call."""

    matrix: SparseStandIn  # for SciPy
    expression: Expression  # for tangents


def grid(shape: Extents, rows: Any, columns: Any, values: Any) -> Entries:
    """Return the entries of arrays that broadcast, without those that lie outside the matrix."""
    rows, columns, values = (x.reshape(-1) for x in np.broadcast_arrays(rows, columns, values))
    is_inside = (rows >= 0) & (rows < shape[0]) & (columns >= 0) & (columns < shape[1])
    return Entries(shape, rows, columns, values).where(is_inside)


def diagonal_matrix(values: Any) -> Entries:
    return Entries((values.shape[0],) * 2, counting(values.shape[0]), counting(values.shape[0]), values)


def added(left: Expression, right: Expression) -> Expression:
    """Return a sum. The tree stays shallow however many terms are added one by one."""
    if term_count(left) < term_count(right):
        left, right = right, left
    if type(left) is Sum and term_count(left.right) + term_count(right) <= term_count(left.left):
        return left._replace(right=added(left.right, right))
    return Sum(left.shape, left, right)


def term_count(a: Expression) -> int:
    """Return the number of leaves. One that is used twice counts twice, since it is multiplied twice."""
    return 1 if isinstance(a, Leaf) else term_count(a.left) + term_count(a.right)


def product(left: Expression, right: Expression) -> Expression:
    return Composition((left.shape[0], right.shape[1]), left, right)


def stored(form: str, shape: Extents, arrays: Callable[[str], Any]) -> Expression:
    """Return the expression for what a matrix in one of SciPy's formats stores now, given its attributes by name."""

    def array(name: str) -> Any:
        return Tracer.holding(as_array(arrays(name)).read())

    data = array("data")
    if form == "coo":
        rows, columns = (x.copy() for x in arrays("coords"))
        return Entries(shape, rows, columns, data)
    if form == "dia":
        return grid(shape, counting(data.shape[1]) - array("offsets")[:, None], counting(data.shape[1]), data)
    if form != "bsr":
        return Compressed(shape, array("indptr"), array("indices"), data, form == "csc")
    count, height, width = data.shape
    blocks: Any = Tracer.holding(rows_of_entries(array("indptr").read(), count))
    rows = blocks[:, None, None] * height + counting(height)[:, None]
    return grid(shape, rows, as_array(array("indices"), INT64)[:, None, None] * width + counting(width), data)


def mapped(a: Expression, function: ValueMap, in_each_factor: bool = False) -> Expression:
    """Return a matrix after a function of each element. Conjugation goes into each factor, and a scale into one."""
    if isinstance(a, Leaf):
        return a._replace(values=function(a.values))
    right = mapped(a.right, function, in_each_factor) if in_each_factor or type(a) is Sum else a.right
    return a._replace(left=mapped(a.left, function, in_each_factor), right=right)


def values_in(a: Expression) -> list[Any]:
    """Return the arrays through which a matrix can have a tangent."""
    return [a.values] if isinstance(a, Leaf) else values_in(a.left) + values_in(a.right)


def tangent_of(a: Expression, tangents: Any) -> Expression | None:
    """Return the tangent of a matrix, given an expression like it that holds its arrays' tangents, or None for zero."""
    if isinstance(a, Leaf):
        return None if tangents.values is None else a._replace(values=tangents.values)
    terms = [tangent_of(a.left, tangents.left), tangent_of(a.right, tangents.right)]
    if type(a) is not Sum:
        terms = [terms[0] and a._replace(left=terms[0]), terms[1] and a._replace(right=terms[1])]
    return Sum(a.shape, *terms) if all(terms) else terms[0] or terms[1]
