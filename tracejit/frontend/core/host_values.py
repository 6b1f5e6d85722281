"""Values of the graph that the guard function can work out too: from sizes, numbers and one-element integer inputs."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracejit.frontend.core.numbers import Number, size_of
from tracejit.frontend.core.trace import Trace
from tracejit.ir import ops
from tracejit.ir.graph import Node, Value, has_sizes
from tracejit.ir.sizes import maximum, minimum, same
from tracejit.ir.specialize import sizes_in

_DEEPEST = 12  # operations in a size
_LONGEST, _MOST_ELEMENTS = 100, 64  # of an array of sizes
_ON_SIZES = ops.Map, ops.Cast, ops.Movement, ops.Concat, ops.Gather, ops.Reduce
_FORMULAS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "maximum": maximum,
    "minimum": minimum,
}
_DIVISIONS = {"floor_divide": operator.floordiv, "remainder": operator.mod}
_TESTS: dict[str, Callable[..., Any]] = {
    **{"equal": operator.eq, "not_equal": operator.ne, "less": operator.lt, "less_equal": operator.le},
    **{"bitwise_and": operator.and_, "bitwise_or": operator.or_, "invert": operator.not_},
    "where": lambda condition, chosen, otherwise: chosen if condition else otherwise,
}


def size_of_value(trace: Trace, value: Value, depth: int = _DEEPEST) -> int:
    """Return an integer of one element as a size.

    Its arithmetic is followed as far as it goes. A part that only the program can compute is a size from the data.
    """
    op = value.op
    if value.known:
        return trace.array(value).item()
    if held := sizes_held_by(trace, value):
        return held[0]
    if op is None and (value in trace.number_inputs or value in trace.integer_inputs):
        return size_of(_number(trace, value))
    if depth and _is_formula(value):
        operands = [size_of_value(trace, operand, depth - 1) for operand in value.operands]
        if not isinstance(op, ops.Map):
            size = operands[0]
        elif op.name in _DIVISIONS and not operands[1]:
            size = 0  # as in NumPy
        else:
            size = (_FORMULAS | _DIVISIONS)[op.name](*operands)
        limits = np.iinfo(value.dtype)
        if limits.min <= size <= limits.max:  # or else it has wrapped
            return size
    return trace.lengths.size_of(value)


def sizes_held_by(trace: Trace, value: Value) -> list[int] | None:
    """Return the elements of a small array of integers or booleans, if they follow from constants and sizes alone.

    So a shape may pass through an array, as in `np.array(x.shape)[1:].prod()`, and still be symbolic.
    """
    found: dict[Value, list[int] | None] = {}

    def elements(x: Value, depth: int) -> list[int] | None:
        if x not in found:
            is_small = x.dtype.kind in "biu" and not has_sizes(x.shape) and x.type.size <= _MOST_ELEMENTS
            found[x] = None if not (is_small and depth) else computed(x, depth)
        return found[x]

    def computed(x: Value, depth: int) -> list[int] | None:
        if x.known:
            return trace.array(x).ravel().tolist()
        if x.node is None or not (
            isinstance(x.op, ops.SizeValue) or (isinstance(x.op, _ON_SIZES) and not has_sizes(x.op))
        ):
            return None
        operands = [*itertools.takewhile(lambda each: each is not None, (elements(y, depth - 1) for y in x.operands))]
        results = _applied(x.node, operands) if len(operands) == len(x.operands) else None
        if results is None or x.dtype.kind == "b":
            return results and [*map(bool, results)]
        limits = np.iinfo(x.dtype)
        return [+each for each in results] if all(limits.min <= each <= limits.max for each in results) else None

    return elements(value, _LONGEST)


def _applied(node: Node, operands: Sequence[Any]) -> list[int] | None:
    """Return the elements of a node's result, given its operands'. An op that moves them is run on their places."""
    op = node.op
    if isinstance(op, ops.SizeValue | ops.Cast):
        return [op.size] if isinstance(op, ops.SizeValue) else operands[0]
    if isinstance(op, ops.Map):
        if op.name in _DIVISIONS:
            return [_DIVISIONS[op.name](a, b) if b else 0 for a, b in zip(*operands)]
        function = (_FORMULAS | _TESTS).get(op.name)
        is_logical = op.name.startswith(("bitwise", "invert"))
        return (
            [*map(function, *operands)] if function and (node.outputs[0].dtype.kind == "b" or not is_logical) else None
        )
    starts = itertools.accumulate(map(len, operands), initial=0)
    places = [start + np.arange(x.type.size).reshape(x.shape) for start, x in zip(starts, node.inputs)]
    joined = [*itertools.chain(*operands)]
    if isinstance(op, ops.Reduce):
        rows = np.moveaxis(places[0], op.axes, range(len(op.axes))).reshape(-1, node.outputs[0].type.size).T
        return [functools.reduce(_FORMULAS[op.combine], [joined[n] for n in row]) for row in rows] if joined else None
    if isinstance(op, ops.Gather):
        places[1:] = [np.reshape([*map(int, indices)], x.shape) for indices, x in zip(operands[1:], node.inputs[1:])]
    return [joined[place] for place in np.ravel(op.evaluate(*places))]


def _is_formula(value: Value) -> bool:
    op = value.op
    if any(x.dtype.kind not in "iu" or not same(x.type.size, 1) for x in value.operands):
        return False
    if isinstance(op, ops.Map):
        return op.name in _FORMULAS or (op.name in _DIVISIONS and value.operands[1].known)
    return isinstance(op, ops.Cast | ops.Reshape | ops.Broadcast | ops.Slice)


def _number(trace: Trace, value: Value) -> Number:
    """Return the number that an input holds when the call begins."""
    if value not in trace.number_inputs:
        name, label = trace.integer_inputs[value]
        number = Number(trace.array(value).item(), trace.guard_function.assign(f"{name}.item()"), trace)
        trace.number_inputs[value], trace.guard_function.labels[number.name] = number, label
    return trace.number_inputs[value]


def pin_contents(trace: Trace, value: Value) -> bool:
    """If a value would be known but for integers that have changed, pin those, and return True."""
    nodes: dict[Node, None] = {}
    numbers, pending = [], [value]
    while pending:
        if (value := pending.pop()).known or value.node in nodes:
            continue
        if value.node is not None and value.node.op.foldable:
            nodes[value.node] = None
            pending += value.operands
        elif value in trace.number_inputs and trace.number_inputs[value].varies and value not in trace.integer_inputs:
            numbers.append(trace.number_inputs[value])
        else:
            return False
    for number in numbers:
        number.pin()
    for size in sizes_in([node.op for node in nodes]):
        trace.sizes.pin(size)
    return True
