"""Finds what the flags of a loop say: which checks must pass, and how far a counter runs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from tracejit.ir import ops
from tracejit.ir.graph import INT64, Graph, Value
from tracejit.ir.ops import Cond, Scan
from tracejit.ir.ranges import Ranges
from tracejit.ir.sizes import same


def _name(value: Value) -> str | None:
    return value.op.name if isinstance(value.op, ops.Map) else None


def _is_zero(value: Value) -> bool:
    return isinstance(value.op, ops.Full) and not value.op.number


def implied(flags: Iterable[Value]) -> dict[Value, bool]:
    """Return the booleans of a graph that are decided if all these flags are true, each with its value."""
    found: dict[Value, bool] = {}
    pending = [(flag, True) for flag in flags]
    while pending:
        value, truth = pending.pop()
        if value in found:
            continue
        found[value], name, node = truth, _name(value), value.node
        if name == ("bitwise_and" if truth else "bitwise_or"):
            pending += [(operand, truth) for operand in value.operands]
        elif name == "invert" or (name == "equal" and value.operands[0].dtype == bool and _is_zero(value.operands[1])):
            pending.append((value.operands[0], not truth))
        elif truth and node is not None and isinstance(node.op, Scan):
            position = node.outputs.index(value)
            pending += [(node.inputs[position], True)] if stays_false(node.op, position) else []
        elif truth and node is not None and isinstance(node.op, Cond):
            position = node.outputs.index(value)
            first, second = (_implied_inputs(branch, position) for branch in node.op.branches)
            pending += [(operand, True) for operand, *both in zip(node.inputs[1:], first, second) if all(both)]
    return found


def value_if(choice: Value, truth: bool, flag: Value) -> bool | None:
    """Return what a flag is in the branch where `choice` has this truth, if it is just that choice or its opposite."""
    if _name(flag) == "equal" and flag.operands[0] is choice and isinstance(constant := flag.operands[1].op, ops.Full):
        return truth == bool(constant.number)
    return truth if flag is choice else None


def _implied_inputs(graph: Graph, output: int) -> list[bool]:
    found = implied([graph.outputs[output]])
    return [found.get(value, False) for value in graph.inputs]


def stays_false(op: Scan, position: int) -> bool:
    """Return whether a carried flag that is once false is false in all later iterations."""
    return position < op.carried and _implied_inputs(op.body, position)[position]


def checked_positions(decided: dict[Value, bool]) -> set[Value]:
    """Return the results of `position` that are not negative, given these booleans."""
    found = set()
    for test, truth in decided.items():
        if _name(test) == ("less_equal" if truth else "less"):
            zero, position = test.operands if truth else test.operands[::-1]
            if _is_zero(zero) and _name(position) == "position":
                found.add(position)
    return found


def step_of(before: Value, after: Value, ranges: Ranges) -> int | None:
    """Return the constant or size by which a carried int64 grows in each iteration, if there is one."""
    if before.type != ((), INT64) or (name := _name(after)) not in ("add", "subtract"):
        return None
    first, second = after.operands[::-1] if name == "add" and after.operands[1] is before else after.operands
    if first is not before or not same(*(step := ranges.of(second))):
        return None
    return step.low if name == "add" else -step.low


def conjuncts(flag: Value) -> list[Value]:
    """Return the values of which a flag is the logical and."""
    found, pending = {flag: None}, [flag]
    while pending:
        if _name(value := pending.pop()) == "bitwise_and":
            pending += [operand for operand in value.operands if operand not in found]
            found |= dict.fromkeys(value.operands)
    return [value for value in found if _name(value) != "bitwise_and"]


class CounterLimit(NamedTuple):
    """The test `counter < stop`, or `stop < counter` for a negative step, among those that keep a loop going."""

    test: Value
    stop: Value


def limit_of(flag: Value, counter: Value, step: int) -> CounterLimit | None:
    """Return the conjunct of a flag that holds a counter short of some stop."""
    for test in conjuncts(flag):
        if _name(test) == "less":
            tested, stop = test.operands if step > 0 else test.operands[::-1]
            if tested is counter:
                return CounterLimit(test, stop)
    return None
