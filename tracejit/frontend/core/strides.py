"""The strides that NumPy would have given an array, in elements.

They decide whether `reshape` and `ravel` return a view, and so whether a later write is seen through both.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

from tracejit.ir.graph import Shape
from tracejit.ir.index import dense_strides


def reshaped(shape: Shape, strides: Shape, new_shape: Shape) -> Shape | None:
    """Return the strides of a view with the new shape, or None if it takes a copy."""
    if math.prod(shape) <= 1:
        return dense_strides(new_shape)
    runs: list[tuple[int, int]] = []  # (extent, stride) of the evenly spaced runs, outermost first
    for extent, stride in zip(shape, strides):
        if extent != 1:
            joined = runs.pop()[0] if runs and runs[-1][1] == extent * stride else 1
            runs.append((joined * extent, stride))
    result, (left, stride) = [], runs.pop()
    for extent in reversed(new_shape):
        if left == 1 and extent != 1:
            left, stride = runs.pop()
        if left % extent:
            return None
        result.append(stride)
        left, stride = left // extent, stride * extent
    return tuple(reversed(result))


def is_contiguous(shape: Shape, strides: Shape) -> bool:
    return 0 in shape or all(n == 1 or a == b for n, a, b in zip(shape, strides, dense_strides(shape)))


def is_only_fortran(shape: Shape, strides: Shape) -> bool:
    """Return whether strides are Fortran's and not C's, which makes order="A" mean "F"."""
    return is_contiguous(shape[::-1], strides[::-1]) and not is_contiguous(shape, strides)


def fortran(shape: Shape) -> Shape:
    return dense_strides(shape[::-1])[::-1]


def compact(shape: Shape, strides: Sequence[int]) -> Shape:
    """Return dense strides in the same order of axes: what a copy with order="K" has."""
    if _is_descending(tuple(strides)) or is_contiguous(shape, tuple(strides)):
        return dense_strides(shape)
    return dense_strides(shape, sorted(range(len(shape)), key=lambda axis: -abs(strides[axis])))


def selection(shape: Shape, axis: int, others: Shape) -> Shape:
    """Return the strides of a selection by a mask.

    What a mask selects along `axis` lies outermost, and the other axes keep the order of their strides.
    """
    rest = shape[:axis] + shape[axis + 1 :]
    inner = compact(rest, others)
    return (*inner[:axis], math.prod(rest), *inner[axis:])


def _is_descending(strides: Shape) -> bool:
    return len(strides) < 2 or (strides[-1] >= 0 and all(map(operator.ge, strides, strides[1:])))


def elementwise(shape: Shape, operands: Sequence[tuple[Shape, Shape]]) -> Shape:
    """Return the strides of a ufunc's result.

    A ufunc's result follows its operands' order of axes where they agree, and C's where they do not.
    """
    if all(_is_descending(strides) for _, strides in operands):
        return dense_strides(shape)
    aligned = [
        [0] * (len(shape) - len(extents)) + [abs(stride) * (extent != 1) for extent, stride in zip(extents, strides)]
        for extents, strides in operands
    ]
    order: list[int] = []  # innermost first
    for axis in reversed(range(len(shape))):
        place = len(order)
        for position in reversed(range(len(order))):
            votes = [s[axis] < s[order[position]] for s in aligned if s[axis] and s[order[position]]]
            if not all(votes):
                break
            place = position if votes else place
        order.insert(place, axis)
    return dense_strides(shape, order[::-1])
