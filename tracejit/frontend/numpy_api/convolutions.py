"""Recognises a sum of products over sliding windows as a convolution.

It happens while tracing, so that the derivatives are convolutions too, rather than products as large as all the
windows together. Whatever is not recognised stays a contraction, which is correct as well.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from tracejit.ir import ops
from tracejit.ir.graph import Op, Shape, Value

_LONGEST_CHAIN = 32
_MULTIPLY = ops.Map("multiply")


@dataclass(frozen=True, eq=False)
class _Digit:
    """A counter that moves by `step` along an axis of the image. An axis of the windows is a run of digits."""

    count: int
    axis: int = -1
    step: int = 1


_Axes = list[list[_Digit]]


def contract(op: ops.Contract, left: Value, right: Value) -> Value:
    return _convolution(op, left, right) or op(left, right)


def summed_product(product: Value, axes: Shape) -> Value | None:
    """Return the sum of `product` over `axes`, if that is a convolution."""
    if product.op != _MULTIPLY or len(product.shape) < 3 or not any(map(_movements, product.operands)):
        return None
    factors = [x.operands[0] if isinstance(x.op, ops.Broadcast) else x for x in product.operands]
    left, right, present = (tuple(a for a, extent in enumerate(x.shape) if extent != 1) for x in (*factors, product))
    if {*left, *right} != set(present) or not set(axes).isdisjoint(set(left) ^ set(right)):
        return None
    op = ops.Contract(left, right, tuple(axis for axis in present if axis not in axes))
    total = _convolution(op, *[ops.reshape(x, [extent for extent in x.shape if extent != 1]) for x in factors])
    return total and ops.reshape(total, [extent for axis, extent in enumerate(product.shape) if axis not in axes])


def _convolution(op: ops.Contract, left: Value, right: Value) -> Value | None:
    if left.dtype.kind in "bc" or 0 in left.shape + right.shape:
        return None
    return _over_windows(op, left, right) or _over_windows(ops.Contract(op.right, op.left, op.result), right, left)


def _movements(windows: Value) -> list[Value]:
    """Return the movements and casts from the first sliding window to `windows`, if there is one."""
    chain: list[Value] = []
    value = windows
    while isinstance(value.op, ops.Movement | ops.Cast) and len(chain) < _LONGEST_CHAIN:
        chain.append(value)
        (value,) = value.operands
    while chain and not isinstance(chain[-1].op, ops.Window):
        chain.pop()
    return chain[::-1]


def _moved(op: Op | None, axes: _Axes, shape: Shape, starts: list[int]) -> _Axes | None:
    """Return the digits of the result of `op`, which has `shape`. A slice adds to `starts`."""
    match op:
        case ops.Cast():
            return axes
        case ops.Transpose(order):
            return list(ops.permute(axes, order))
        case ops.Reshape():
            return _regrouped([digit for digits in axes for digit in digits], shape)
        case ops.Window((size,), (stride,)) if len(axes[-1]) <= 1:
            runs = ((shape[-2], stride), (size, 1))
            return [*axes[:-1], *[[_scaled(digit, *run) for digit in axes[-1] if run[0] > 1] for run in runs]]
        case ops.Slice(section):
            narrowed = []
            for digits, start, step, count in zip(axes, *section):
                if start or count != _volume(digits):
                    if len(digits) > 1:
                        return None
                    starts[digits[0].axis] += start * digits[0].step
                    digits = [_scaled(digits[0], count, step)] * (count > 1)
                narrowed.append(digits)
            return narrowed
    return None


def _scaled(digit: _Digit, count: int, factor: int) -> _Digit:
    return _Digit(count, digit.axis, digit.step * factor)


def _volume(digits: Iterable[_Digit]) -> int:
    return math.prod(digit.count for digit in digits)


def _regrouped(digits: list[_Digit], shape: Shape) -> _Axes | None:
    axes: _Axes = []
    for extent in shape:
        axes.append([])
        while extent > 1:
            digit = digits.pop(0)
            if digit.count > extent and digit.count % extent == 0:
                digits.insert(0, _scaled(digit, digit.count // extent, 1))
                digit = _scaled(digit, extent, digit.count // extent)
            if extent % digit.count:
                return None
            axes[-1].append(digit)
            extent //= digit.count
    return axes


def _arranged(x: Value, have: Sequence[_Digit], wanted: Sequence[_Digit], shape: Sequence[int]) -> Value:
    order = tuple(map(have.index, wanted))
    return ops.reshape(ops.Transpose(order)(ops.reshape(x, [digit.count for digit in have])), shape)


def _over_windows(op: ops.Contract, windows: Value, other: Value) -> Value | None:
    if not (chain := _movements(windows)):
        return None
    image = chain[0].operands[0]
    starts = [0] * len(image.shape)
    axes: _Axes | None = [[_Digit(extent, axis)] * (extent > 1) for axis, extent in enumerate(image.shape)]
    for value in chain:
        axes = axes and _moved(value.op, axes, value.shape, starts)
    if not axes:
        return None
    digits = {label: [_Digit(extent)] * (extent > 1) for label, extent in zip(op.right, other.shape)}
    digits |= dict(zip(op.left, axes))

    def listed(labels: Iterable[int]) -> list[_Digit]:
        return [digit for label in labels for digit in digits[label]]

    own, theirs, kept = listed(op.left), listed(op.right), listed(op.result)
    features = [digit for digit in theirs if digit not in own]
    groups = [digit for digit in own if digit in theirs and digit in kept]
    free, summed = [digit for digit in own if digit not in theirs], [digit for digit in own if digit not in kept]
    # Each axis of the image either slides, with a free digit and a summed one, or is taken apart into its digits.
    pairs, parts, steps = [], [], []
    for axis in range(len(image.shape)):
        here = sorted((digit for digit in own if digit.axis == axis), key=lambda digit: -abs(digit.step))
        pair = [digit for kind in (free, summed) for digit in here if digit in kind]
        if len(here) == len(pair) == 2 and pair[0] in free and pair[1] in summed and min(d.step for d in pair) > 0:
            pairs.append(pair)
            parts.append([_Digit(1 + sum((digit.count - 1) * digit.step for digit in pair))])
            steps.append(1)
        elif all(outer.step == inner.step * inner.count for outer, inner in pairwise(here)):
            parts.append(here)
            steps.append(here[-1].step if here else 1)
        else:
            return None
    # With one filter there is nothing for a convolution's kernel to reuse.
    if not (features and 1 <= len(pairs) <= 3):
        return None
    # Summing over the windows, rather than within each, is how a filter's gradient is written.
    by_filter = _volume(pair[1] for pair in pairs) > _volume(pair[0] for pair in pairs)
    places, taps = ([pair[side] for pair in pairs] for side in ((1, 0) if by_filter else (0, 1)))
    free, summed = ([digit for digit in kind if digit not in places + taps] for kind in (free, summed))
    images, channels = (summed, free) if by_filter else (free, summed)
    spans = [parts[place.axis][0] for place in places]
    orders = {
        "x": ([images, groups + channels], spans),
        "w": ([groups + features, channels], taps),
        "y": ([images, groups + features], places),
    }
    shapes = {role: (*map(_volume, leading), *[d.count for d in last]) for role, (leading, last) in orders.items()}
    runs = {role: [*leading[0], *leading[1], *last] for role, (leading, last) in orders.items()}
    strides, dilations = (tuple(digit.step for digit in kind) for kind in (places, taps))
    before = (0,) * len(pairs)
    geometry = ops.Geometry(shapes["x"], shapes["w"], shapes["y"], strides, before, dilations, _volume(groups), True)
    image = ops.Slice(ops.Section(tuple(starts), tuple(steps), tuple(map(_volume, parts))))(image)
    for value in chain:
        image = ops.cast(image, value.dtype)
    mode, role = "wy" if by_filter else "yw"
    x = _arranged(image, [digit for part in parts for digit in part], runs["x"], shapes["x"])
    result = ops.Conv(mode, geometry)(x, _arranged(other, theirs, runs[role], shapes[role]))
    return _arranged(result, runs[mode], kept, [_volume(digits[label]) for label in op.result])
