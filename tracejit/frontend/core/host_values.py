"""Values of the graph that the guard function can work out too: from sizes, numbers and one-element integer inputs."""

from __future__ import annotations

import operator

import numpy as np

from tracejit.frontend.core.numbers import Number, size_of
from tracejit.frontend.core.trace import Trace
from tracejit.ir import ops
from tracejit.ir.graph import Node, Value
from tracejit.ir.sizes import Size, maximum, minimum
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


def size_of_value(trace: Trace, value: Value) -> int | None:
    """Return an integer of one element as a size, or None if only the program can compute it."""
    return _size(trace, value) if _is_formula(trace, value, _DEEPEST) else None


def _is_formula(trace: Trace, value: Value, depth: int) -> bool:
    op = value.op
    if value.dtype.kind not in "iu" or any(type(extent) is Size or extent != 1 for extent in value.shape):
        return False
    if op is None:
        return value in trace.number_inputs or value in trace.integer_inputs
    if value.known or isinstance(op, ops.SizeValue):
        return True
    if isinstance(op, ops.Map):
        is_usable = op.name in _FORMULAS or (op.name in _DIVISIONS and value.operands[1].known)
    else:
        is_usable = isinstance(op, ops.Cast | ops.Reshape | ops.Broadcast | ops.Slice)
    return is_usable and depth > 0 and all(_is_formula(trace, operand, depth - 1) for operand in value.operands)


def _size(trace: Trace, value: Value) -> int | None:
    op = value.op
    if value.known:
        return trace.array(value).item()
    if op is None:
        number = _number(trace, value)
        return size_of(number) if isinstance(number, int | np.integer) else None
    operands = [_size(trace, operand) for operand in value.operands]
    if any(operand is None for operand in operands):
        return None
    if not isinstance(op, ops.Map):
        size = op.size if isinstance(op, ops.SizeValue) else operands[0]
    elif op.name in _DIVISIONS and not operands[1]:
        return None
    else:
        size = (_FORMULAS | _DIVISIONS)[op.name](*operands)  # type: ignore[operator]
    limits = np.iinfo(value.dtype)
    return size if size is not None and limits.min <= size <= limits.max else None  # or else it has wrapped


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
