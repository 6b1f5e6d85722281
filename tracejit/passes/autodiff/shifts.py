"""Finds the shifts that cancel, as the maximum does that a softmax subtracts before it takes exponentials.

Such a value has no part in any derivative. The chain rule would find that out by adding terms whose sum is only
rounding error, in several more passes over the largest arrays of the program.
"""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tracejit.ir import ops
from tracejit.ir.dtypes import is_float
from tracejit.ir.graph import Graph, Node, Value
from tracejit.passes.graph.counters import Axes, axes_after, counted_axis, own_axes

_SUBTRACT, _EXP = ops.Map("subtract"), ops.Map("exp")
_MOST_NODES = 64  # that a shift may reach, which keeps the pass linear


class _Response(NamedTuple):
    """What happens to a value when c is added to the shift: it gains rate * c, or is multiplied by exp(rate * c)."""

    scales: bool
    rate: float
    axes: Axes  # of c


_UNCHANGED = _Response(False, 0, ())


def cancelling_shifts(graph: Graph) -> set[Value]:
    """Return values on which, but for rounding, no output depends."""
    if not any(node.op is _EXP for node in graph.nodes):
        return set()
    users: dict[Value, list[int]] = defaultdict(list)
    shifts = set()
    for position, node in enumerate(graph.nodes):
        for operand in node.inputs:
            users[operand].append(position)
        if node.op is _SUBTRACT and isinstance((shift := node.inputs[1]).op, ops.Broadcast) and is_float(shift.dtype):
            while isinstance(shift.op, ops.Broadcast | ops.Reshape) and shift not in graph.inputs:
                (shift,) = shift.operands
            shifts.add(shift)
    outputs = set(graph.outputs)
    return {shift for shift in shifts if _cancels(shift, graph.nodes, users, outputs)}


def _cancels(shift: Value, nodes: Sequence[Node], users: Mapping[Value, list[int]], outputs: set[Value]) -> bool:
    responses, pending, done = {shift: _Response(False, 1, own_axes(shift))}, [*users[shift]], set[int]()
    while pending:
        if (position := heapq.heappop(pending)) in done:
            continue
        done.add(position)
        node = nodes[position]
        response = _response(node, [responses.get(operand, _UNCHANGED) for operand in node.inputs])
        if response is None or len(done) > _MOST_NODES:
            return False
        if response.rate:
            responses[node.outputs[0]] = response
            for user in users[node.outputs[0]]:
                heapq.heappush(pending, user)
    return outputs.isdisjoint(responses)


def _response(node: Node, given: list[_Response]) -> _Response | None:
    """Return how a node's result responds, given how its operands do, or None if that is in some other way."""
    op, (first, *others) = node.op, [each for each in given if each.rate]
    axes: Axes | None = None
    if isinstance(op, ops.Map):
        return _of_map(node, given) if all(other.axes == first.axes for other in others) else None
    if isinstance(op, ops.Cast):
        return first if is_float(op.dtype) else None
    if isinstance(op, ops.Movement):
        axes = axes_after(node, first.axes)
    elif isinstance(op, ops.Reduce) and (
        op.combine in ("maximum", "minimum") or (first.scales and op.combine == "add")
    ):
        axes = tuple(axis for place, axis in enumerate(first.axes) if place not in op.axes)
    elif isinstance(op, ops.Contract) and first.scales and not others:
        labelled = dict(zip(op.left if given[0].rate else op.right, first.axes))
        axes = tuple(map(labelled.get, op.result))
    elif isinstance(op, ops.Gather):
        indices = node.inputs[1:]
        places = {counted_axis(index): axis for index, axis in zip(indices, first.axes) if axis is not None}
        are_whole = all(
            place is not None and indices[0].shape[place] == node.inputs[0].shape[first.axes.index(axis)]
            for place, axis in places.items()
        )
        axes = (*map(places.get, range(len(indices[0].shape))), *first.axes[len(indices) :]) if are_whole else None
    # Each element must still belong to one element of c.
    return first._replace(axes=axes) if axes is not None and {*axes, None} == {*first.axes, None} else None


def _number(value: Value) -> float:
    return float(value.op.number) if isinstance(value.op, ops.Full) else math.nan


def _of_map(node: Node, given: list[_Response]) -> _Response | None:
    assert isinstance(node.op, ops.Map)
    name, changed = node.op.name, [each for each in given if each.rate]
    first, rates = changed[0], [each.rate for each in given]
    if any(each.scales != first.scales for each in changed):
        return None
    # These numbers respond as anything else does.
    fixed = (0,) if first.scales else (-math.inf, math.inf)
    choices = list(zip(node.inputs, rates))[name == "where" :]
    are_alike = all(rate == first.rate or _number(operand) in fixed for operand, rate in choices)
    match first.scales, name:
        case (_, "where" | "maximum" | "minimum") | (True, "add" | "subtract" | "negative"):
            return first if are_alike else None
        case (False, "exp") | (True, "log"):
            return first._replace(scales=not first.scales)
        case (False, "add") | (True, "multiply"):
            return first._replace(rate=sum(rates))
        case (False, "subtract") | (True, "divide"):
            return first._replace(rate=rates[0] - rates[1])
        case (False, "negative") | (True, "reciprocal"):
            return first._replace(rate=-first.rate)
        case False, "multiply" | "divide" if not rates[1] and 0 < abs(factor := _number(node.inputs[1])) < math.inf:
            return first._replace(rate=first.rate * (factor if name == "multiply" else 1 / factor))
    return None
