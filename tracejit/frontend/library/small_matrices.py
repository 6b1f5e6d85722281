"""Linear algebra on one small matrix, written in the graph's own ops so that a loop need not return to Python for it.

The methods are LAPACK's: elimination with partial pivoting, and Cholesky's, in float64 as NumPy has them. LAPACK raises
on a pivot of exactly zero, which other rounding may just miss. So a step's test fails whenever a pivot is mostly
rounding error, or is not finite, and NumPy decides that call.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tracejit.frontend.core.registry import Registry
from tracejit.frontend.library.calls import CallStep, Raised
from tracejit.ir import ops
from tracejit.ir.assumptions import choice
from tracejit.ir.dtypes import FLOAT32, FLOAT64
from tracejit.ir.graph import BOOL, INT64, ArrayType, Value, current_builder
from tracejit.ir.ops import Scan
from tracejit.ir.regions import graph_of, types_of

_MOST_ROWS = 8
_LEAST_PIVOT = 2.0**-40  # as a share of the terms that it is the sum of

_forms = Registry()  # each returns its results, and then whether they can be trusted


def small_step(step: CallStep, operands: Sequence[Value]) -> list[Value] | None:
    """Return the results of a step as ops on its operands, or None if it has no such form."""
    call, form = step.call, _forms.get(step.call.function)
    if form is None or isinstance(step.outcome, Raised) or call.copied:
        return None
    arrays, options = call.arguments.build(operands), call.keywords.build(operands)
    if not are_small(arrays) or any(key != "upper" or type(x) is not bool for key, x in options.items()):
        return None
    *results, is_sure = form(*[ops.cast(x, FLOAT64) for x in arrays], **options)
    results = [ops.cast(value, type.dtype) for value, type in zip(results, step.types)]
    return [*results, is_sure & operands[-1] if step.gated else is_sure] if step.checked else results


@choice
def are_small(arrays: Sequence[Any]) -> bool:
    """Return whether these are a small square matrix of real numbers, and perhaps a right-hand side for it."""
    if not arrays or not all(type(x) is Value and x.dtype in (FLOAT32, FLOAT64) and x.shape for x in arrays):
        return False
    if len(arrays[0].shape) != 2 or len(arrays[-1].shape) > 2:
        return False
    return all(0 < extent <= _MOST_ROWS for x in arrays for extent in x.shape) and _conform(arrays)


def _conform(arrays: Sequence[Value]) -> bool:
    return all(x.shape[0] == arrays[0].shape[1] for x in arrays)


def _for_each_row(count: int, body: Callable[..., Sequence[Value]], *state: Value) -> Sequence[Value]:
    """Return the state after `state = body(k, *state)` for each k below `count`."""
    operands = [ops.full(0, ArrayType((), INT64)), *state]
    graph = graph_of(lambda k, *rest: [k + 1, *body(k, *rest)], types_of(operands), current_builder().source)
    return Scan(graph, count, len(operands), 0).results(*operands)[1:]


def _numbers(count: int) -> Value:
    return ops.Iota(ArrayType((count,), INT64))()


def _like(scalar: Value, x: Value) -> Value:
    return ops.broadcast(scalar, x.shape)


def _down(column: Value, x: Value) -> Value:
    """Return a column, repeated to fill a matrix like `x`."""
    return ops.broadcast(ops.reshape(column, (*column.shape, 1)), x.shape)


def _column(a: Value, k: Value) -> Value:
    return ops.Gather()(ops.Transpose((1, 0))(a), k)


def _outer(column: Value, x: Value, k: Value) -> Value:
    """Return the product of a column with row `k` of `x`."""
    return _down(column, x) * ops.broadcast(ops.Gather()(x, k), x.shape)


def _equal(a: Value, b: Value | float) -> Value:
    return ops.apply("equal", a, b)


def _size(x: Value) -> Value:
    return ops.apply("absolute", x)


class _Eliminated(NamedTuple):
    """A system of equations, in the form in which only the upper triangle of its matrix counts."""

    upper: Value
    sides: Value
    sign: Value  # of the permutation of its rows
    is_sure: Value


def _eliminated(a: Value, b: Value) -> _Eliminated:
    def step(k: Value, a: Value, b: Value, sign: Value, is_sure: Value, terms: Value) -> list[Value]:
        rows = _numbers(count := a.shape[0])
        sizes = ops.where(rows < _like(k, rows), -1, _size(_column(a, k)))
        is_largest = _equal(sizes, _like(ops.Reduce("maximum", (0,))(sizes), sizes)) | ops.apply(
            "not_equal", sizes, sizes
        )
        chosen = ops.Reduce("minimum", (0,))(ops.where(is_largest, rows, count - 1))
        here, there = _like(k, rows), _like(chosen, rows)
        order = ops.where(_equal(rows, here), there, ops.where(_equal(rows, there), here, rows))
        a, b, terms = (ops.Gather()(x, order) for x in (a, b, terms))
        pivot = ops.Gather()(a, k, k)
        factors = _column(a, k) / _like(ops.where(_equal(pivot, 0), 1, pivot), rows)
        return [
            *[ops.where(_down(here < rows, x), x - _outer(factors, x, k), x) for x in (a, b)],
            ops.where(_equal(chosen, k), sign, -sign),
            is_sure & (ops.Gather()(terms, k, k) * _LEAST_PIVOT < _size(pivot)),
            terms + _outer(_size(factors), terms, k),
        ]

    one, true = ops.full(1, ArrayType((), FLOAT64)), ops.full(True, ArrayType((), BOOL))
    return _Eliminated(*_for_each_row(a.shape[0], step, a, b, one, true, _size(a))[:-1])


def _substituted(upper: Value, sides: Value) -> Value:
    def step(done: Value, x: Value, upper: Value) -> list[Value]:
        rows, k = _numbers(x.shape[0]), (x.shape[0] - 1) - done
        found = ops.Gather()(x, k)
        found = ops.broadcast(found / _like(ops.Gather()(upper, k, k), found), x.shape)
        rest = ops.where(_down(rows < _like(k, rows), x), x - _down(_column(upper, k), x) * found, x)
        return [ops.where(_down(_equal(rows, _like(k, rows)), x), found, rest), upper]

    return _for_each_row(upper.shape[0], step, sides, upper)[0]


def _diagonal(a: Value) -> Value:
    return ops.Gather()(a, _numbers(a.shape[0]), _numbers(a.shape[0]))


def solution_or_nan(a: Value, b: Value) -> Value:
    """Return the solution of a x = b for a matrix `b`, or NaN if `a` is singular."""
    system = _eliminated(ops.cast(a, FLOAT64), ops.cast(b, FLOAT64))
    is_singular = ops.Reduce("maximum", (0,))(_equal(_diagonal(system.upper), 0))
    return ops.cast(ops.where(_like(is_singular, b), np.nan, _substituted(system.upper, system.sides)), b.dtype)


@_forms(np.linalg.solve)
def _solve(a: Value, b: Value) -> list[Value]:
    system = _eliminated(a, b if len(b.shape) == 2 else ops.reshape(b, (*b.shape, 1)))
    return [ops.reshape(_substituted(system.upper, system.sides), b.shape), system.is_sure]


@_forms(np.linalg.inv)
def _inverse(a: Value) -> list[Value]:
    rows = _numbers(a.shape[0])
    return _solve(a, ops.cast(_equal(_down(rows, a), ops.broadcast(rows, a.shape)), FLOAT64))


@_forms(np.linalg.slogdet)
def _log_determinant(a: Value) -> list[Value]:
    system = _eliminated(a, a)
    pivots, true = _diagonal(system.upper), ops.full(True, ArrayType((), BOOL))
    sign = system.sign * ops.Reduce("multiply", (0,))(ops.where(pivots < 0, -1, ops.full(1, pivots.type)))
    logarithm = ops.Reduce("add", (0,))(ops.apply("log", _size(pivots)))
    is_singular = ops.Reduce("maximum", (0,))(_equal(pivots, 0))
    return [ops.where(is_singular, 0, sign), ops.where(is_singular, -np.inf, logarithm), true]


@_forms(np.linalg.det)
def _determinant(a: Value) -> list[Value]:
    sign, logarithm, is_sure = _log_determinant(a)
    return [sign * ops.apply("exp", logarithm), is_sure]


@_forms(np.linalg.cholesky)
def _cholesky(a: Value, upper: bool = False) -> list[Value]:
    def step(k: Value, a: Value, is_sure: Value, diagonal: Value) -> list[Value]:
        rows, pivot = _numbers(a.shape[0]), ops.Gather()(a, k, k)
        root, here = _like(ops.apply("sqrt", pivot), rows), _like(k, rows)
        column = ops.where(rows < here, 0, ops.where(_equal(rows, here), root, _column(a, k) / root))
        rest = ops.where(ops.broadcast(here < rows, a.shape), a - _down(column, a) * ops.broadcast(column, a.shape), a)
        is_sure = is_sure & (_size(ops.Gather()(diagonal, k)) * _LEAST_PIVOT < pivot)
        return [ops.where(ops.broadcast(_equal(rows, here), a.shape), _down(column, a), rest), is_sure, diagonal]

    flipped = ops.Transpose((1, 0) if upper else (0, 1))
    lower, is_sure, _ = _for_each_row(a.shape[0], step, flipped(a), ops.full(True, ArrayType((), BOOL)), _diagonal(a))
    return [flipped(lower), is_sure]
