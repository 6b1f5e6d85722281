"""Slices such as `x[i : i + 3]`, where `i` differs between the examples of a `vmap` or the iterations of a `scan`.

Anywhere else a slice's bounds are guarded. Here they cannot be, so if its length is the same whatever `i` is, it
gathers or scatters. One that runs over an end fails the region's tests, and the call is left to plain Python.
"""

from __future__ import annotations

import math
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from tracejit.frontend.core.trace import current_trace
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.numpy_api import indexing
from tracejit.frontend.operands import as_value, assignable, require_storable
from tracejit.ir import ops
from tracejit.ir.graph import INT64, ArrayType, Value

Polynomial = dict[tuple[Value, ...], int]  # the coefficient of each product of values

_DEEPEST = 6  # operations in a bound


class SlidingWindow(NamedTuple):
    view: Any  # with the sliding axes whole, and first
    indices: list[Value]
    axes: list[int]  # where those belong in the result

    def read(self) -> Any:
        """Return a copy of the window's contents.

        NumPy's would be a view, so neither it nor its base may be written while both are in use.
        """
        copy = Tracer.holding(ops.Gather()(self.view.read(), *self.indices), writable=self.view.writable)
        copy.storage.share_memory(self.view.storage)
        return np.moveaxis(copy, range(len(self.axes)), self.axes)

    def write(self, new: Any) -> None:
        shape = self.indices[0].shape + self.view.shape[len(self.axes) :]
        order = (*self.axes, *[axis for axis in range(len(shape)) if axis not in self.axes])
        require_storable(new, self.view.dtype)
        value = assignable(new, self.view.dtype, ops.permute(shape, ops.inverse(order)))
        self.view.scatter(ops.Transpose(order)(value), self.indices, None)


def window(a: Tracer, key: Any) -> SlidingWindow | None:
    """Return the window that a subscript picks, or None unless it is a basic one with such slices."""
    given = key if type(key) is tuple else (key,)
    if not any(map(_slides, given)) or not all(map(indexing.is_basic, given)):
        return None
    items = indexing.expanded(a, key)
    kept: list[Any] = [item for item in items if item is None or type(item) is slice]
    axes = [axis for axis, item in enumerate(kept) if _slides(item)]
    bounds = [(as_value(kept[axis].start, INT64), as_value(kept[axis].stop, INT64)) for axis in axes]
    lengths = tuple(_length(start, stop) for start, stop in bounds)
    view = indexing.select(a, [slice(None) if _slides(item) else item for item in items]).view
    if not all(0 < length <= view.shape[axis] for length, axis in zip(lengths, axes)):
        return None
    indices = []
    for n, ((start, stop), length, axis) in enumerate(zip(bounds, lengths, axes)):
        current_trace().expect((start >= 0) & (stop <= view.shape[axis]) & ops.apply("equal", stop - start, length))
        steps = ops.Iota(ArrayType((length, *[1] * (len(axes) - 1 - n)), INT64))()
        indices.append(ops.broadcast(steps, lengths) + ops.broadcast(start, lengths))
    return SlidingWindow(np.moveaxis(view, axes, range(len(axes))), indices, axes)


def _slides(item: Any) -> bool:
    if type(item) is not slice or item.step is not None:
        return False
    bounds = item.start, item.stop
    return all(type(x) is Tracer and indexing.is_integer(x) and _varies(x.read()) for x in bounds)


def _varies(value: Value) -> bool:
    region = current_trace().region
    while region is not None and not region.varies(value):
        region = region.outer
    return region is not None


def _length(start: Value, stop: Value) -> int:
    """Return the length of a slice, or 0 if it may vary."""
    trace, terms = current_trace(), _combined(_expanded(stop, _DEEPEST), _expanded(start, _DEEPEST), -1)
    if any(_varies(factor) for factors in terms for factor in factors):
        return 0
    return sum(math.prod(trace.guard(x).item() for x in factors) * count for factors, count in terms.items())


def _expanded(x: Value, depth: int) -> Polynomial:
    op, operands = x.op, x.operands
    if isinstance(op, ops.Full):
        return {(): int(op.number)}
    if depth and isinstance(op, ops.Cast | ops.Reshape) and operands[0].dtype.kind in "iu":
        return _expanded(operands[0], depth - 1)
    if not (depth and isinstance(op, ops.Map) and op.name in ("add", "subtract", "multiply")):
        return {(x,): 1}
    left, right = (_expanded(operand, depth - 1) for operand in operands)
    if op.name != "multiply":
        return _combined(left, right, 1 if op.name == "add" else -1)
    product: Counter[tuple[Value, ...]] = Counter()
    for first, a in left.items():
        for second, b in right.items():
            product[tuple(sorted(first + second, key=id))] += a * b
    return product


def _combined(left: Polynomial, right: Polynomial, sign: int) -> Polynomial:
    return {key: total for key in left | right if (total := left.get(key, 0) + sign * right.get(key, 0))}
