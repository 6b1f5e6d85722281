"""What compiling a graph is worth. A compiled call counts as the least time that NumPy would take for it."""

from __future__ import annotations

import math
from collections.abc import Mapping

from tracejit.ir import ops
from tracejit.ir.assumptions import assuming
from tracejit.ir.graph import Graph, Node, Shape, Value
from tracejit.ir.ops import Cond, Scan
from tracejit.ir.plan import Boundary
from tracejit.ir.sizes import Size, value_of
from tracejit.ir.updates import STORING

# In seconds, on a fast machine.
_OPERATION, _ELEMENT, _READ, _MULTIPLY_ADD = 2e-7, 2e-10, 5e-11, 1e-11
_SCALAR = 5e-8  # Python takes twice that for an operation on one element, which is about two nodes
_SCALARS_PER_ARRAY = 32  # nodes on single elements that take Python as long as a call of NumPy on a small array
_WHILE_ITERATIONS = 12  # a guess, since only the data can tell


def numpy_seconds(boundary: Boundary) -> float:
    """Return the estimate for the sizes of the traced call."""
    with assuming(boundary.symbols):
        return _graph_seconds(boundary.graph, boundary.symbols)


def array_operations(boundary: Boundary) -> float:
    """Return how many operations on arrays a graph is worth, without library steps. A loop counts as any number."""
    nodes = [x for x in boundary.graph.nodes if x.inputs and not (x.op.is_library or isinstance(x.op, ops.Movement))]
    if any(node.op.regions for node in nodes):
        return math.inf
    # To read or write one element may take several nodes of the whole array's shape, such as a mask.
    on_one = {x.source for x in nodes if isinstance(x.op, (ops.Gather, *STORING)) and _is_single(_moved_value(x))}
    on_arrays = sum(x.source not in on_one and any(value.shape for value in (*x.inputs, *x.outputs)) for x in nodes)
    return on_arrays + (len(nodes) - on_arrays) / _SCALARS_PER_ARRAY


def _is_single(value: Value) -> bool:
    return all(type(n) is not Size and n == 1 for n in value.shape)


def _graph_seconds(graph: Graph, symbols: Mapping[str, int]) -> float:
    return sum(
        _node_seconds(node, symbols) for node in graph.nodes if node.inputs and not isinstance(node.op, ops.Movement)
    )


def _node_seconds(node: Node, symbols: Mapping[str, int]) -> float:
    op = node.op
    if isinstance(op, Scan):
        count = _WHILE_ITERATIONS if op.length is None else _volume((op.length,), symbols)
        return count * _graph_seconds(op.body, symbols)
    if isinstance(op, Cond):  # the cheaper side is often the one that leaves a loop
        return sum(_graph_seconds(branch, symbols) for branch in op.branches) / 2
    if op.regions:
        return min(_graph_seconds(region, symbols) for region in op.regions)
    if isinstance(op, ops.Map | ops.Cast | ops.Gather | ops.Scatter) and not _moved_value(node).shape:
        return _SCALAR
    if isinstance(op, ops.Contract):
        extents = op.extents(*[value.shape for value in node.inputs])
        reading = _READ * sum(_volume(value.shape, symbols) for value in node.inputs)
        return _OPERATION + max(reading, _MULTIPLY_ADD * _volume(tuple(extents.values()), symbols))
    if isinstance(op, ops.Conv):
        return _OPERATION + _MULTIPLY_ADD * _volume((*op.geometry.y, *op.geometry.w[1:]), symbols)
    if isinstance(op, STORING) or not node.outputs:  # a store works in place, so its result's size says nothing
        return _OPERATION
    visited = node.inputs[0] if isinstance(op, ops.Reduce) else node.outputs[0]
    return _OPERATION + _ELEMENT * _volume(visited.shape, symbols)


def _moved_value(node: Node) -> Value:
    """Return the part that a node stores, or any other node's result."""
    return node.inputs[1] if isinstance(node.op, STORING) else node.outputs[0]


def _volume(shape: Shape, symbols: Mapping[str, int]) -> int:
    """Return the number of elements. A length that only the data will tell counts as one."""
    return math.prod(
        [value_of(n) for n in shape if type(n) is not Size or all(each.text in symbols for each in n.symbols)]
    )
