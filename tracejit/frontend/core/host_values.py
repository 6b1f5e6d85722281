"""Values of the graph that the guard function can work out too: from sizes, numbers and one-element integer inputs."""

from __future__ import annotations

import operator

import numpy as np

from tracejit.frontend.core.numbers import Number, size_of
from tracejit.frontend.core.trace import Trace
from tracejit.ir import ops
from tracejit.ir.graph import Node, Value
from tracejit.ir.sizes import maximum, minimum, same
from tracejit.ir.specialize import sizes_in

_DEEPEST = 12  # operations in a size
_FORMULAS = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "maximum": maximum,
    "minimum": minimum,
}
_DIVISIONS = {"floor_divide": operator.floordiv, "remainder": operator.mod}


def size_of_value(trace: Trace, value: Value, depth: int = _DEEPEST) -> int:
    """Return an integer of one element as a size.

    Its arithmetic is followed as far as it goes. A part that only the program can compute is a size from the data.
    """
    op = value.op
    if value.known:
        return trace.array(value).item()
    if op is None and (value in trace.number_inputs or value in trace.integer_inputs):
        return size_of(_number(trace, value))
    if depth and _is_formula(value):
        operands = [size_of_value(trace, operand, depth - 1) for operand in value.operands]
        if not isinstance(op, ops.Map):
            size = op.size if isinstance(op, ops.SizeValue) else operands[0]
        elif op.name in _DIVISIONS and not operands[1]:
            size = 0  # as in NumPy
        else:
            size = (_FORMULAS | _DIVISIONS)[op.name](*operands)  # type: ignore[operator]
        limits = np.iinfo(value.dtype)
        if limits.min <= size <= limits.max:  # or else it has wrapped
            return size
    return trace.lengths.size_of(value)


def _is_formula(value: Value) -> bool:
    op = value.op
    if any(x.dtype.kind not in "iu" or not same(x.type.size, 1) for x in value.operands):
        return False
    if isinstance(op, ops.Map):
        return op.name in _FORMULAS or (op.name in _DIVISIONS and value.operands[1].known)
    return isinstance(op, ops.SizeValue | ops.Cast | ops.Reshape | ops.Broadcast | ops.Slice)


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
