"""Tells the loops over elements, which become routines, from the loops over whole arrays."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator
from itertools import starmap

from tracejit.ir import ops
from tracejit.ir.assumptions import choice
from tracejit.ir.graph import Graph, Node, Shape, Value, same_shape
from tracejit.ir.ops import Cond, Scan
from tracejit.ir.regions import dependents
from tracejit.ir.sizes import same, value_of
from tracejit.passes.graph.padding import Padding, is_run

# The most elements or terms of one operation. Beyond the first limit, a kernel's vectors repay its launch. A loop with
# loops inside has a higher one, since most of its time goes to those. An axis of varying length counts as such a loop.
_MOST_POINTS, _MOST_POINTS_BESIDE_LOOPS = 64, 1 << 12
_ELEMENTARY_POINTS = 8  # for each element of a function such as `exp`, which LLVM may not vectorise
_MOST_NODES = 1 << 11  # a longer body has an unrolled loop, whose iterations should share their code
_FREE = (ops.Movement, ops.Full, ops.Const, ops.Iota, ops.SizeValue, ops.Prefix, ops.Run, Scan, Cond)
_COMPUTING = (ops.Map, ops.Cast, ops.Gather, ops.Scatter, ops.Update, ops.Pad, ops.Concat)
_SUMMING = (ops.Reduce, ops.Contract, ops.Cumulative)


def is_single(value: Value) -> bool:
    """Return whether a value has one element, whatever the symbols are."""
    return all(same(extent, 1) for extent in value.shape)


def only_shows(node: Node) -> bool:
    """Return whether a node only shows elements of its first operand, as a movement or `a[i]` does."""
    return isinstance(node.op, ops.Movement) or (isinstance(node.op, ops.Gather) and is_single(node.inputs[1]))


def origin(value: Value) -> Value:
    """Return the value in whose memory this one lies, if every update on the way runs in place."""
    while (node := value.node) is not None:
        if (position := reused_operand(node, node.outputs.index(value))) is None:
            break
        value = node.inputs[position]
    return value


def reused_operand(node: Node, result: int) -> int | None:
    """Return the position of the operand whose memory a result of the node shows or can take over."""
    if isinstance(node.op, Scan):
        return result if result < node.op.carried else None
    if not isinstance(node.op, Cond):
        return 0 if only_shows(node) or isinstance(node.op, ops.Update | ops.Scatter) else None
    for branch in node.op.branches:
        found = origin(output := branch.outputs[result])
        if found.node is None and same_shape(found.type, output.type):
            return 1 + branch.inputs.index(found)
    return None


@choice
def is_element_loop(op: Scan) -> bool:
    """Return whether all that changes from one iteration to the next is scalar or small, in inner loops too."""
    nodes = list(_nodes(op.body))
    if len(nodes) > _MOST_NODES:
        return False
    sizes = []
    for loop in [op, *[node.op for node in nodes if isinstance(node.op, Scan)]]:
        carried, _, rows = loop.parts(loop.body.inputs)
        own = list(_own_nodes(loop.body, dependents(loop.body, carried + rows)))
        if not all(isinstance(node.op, _FREE + _COMPUTING + _SUMMING) for node, _ in own):
            return False
        most = (
            _MOST_POINTS_BESIDE_LOOPS
            if any(isinstance(node.op, Scan | ops.Prefix) for node, _ in own)
            else _MOST_POINTS
        )
        stacked = [value.type.size for value in loop.body.outputs[loop.carried :]]
        sizes += [(points, most) for points in (*starmap(_points, own), *stacked)]
    # The largest comes first, so that a refusal leaves one guard.
    return all(points <= most for points, most in sorted(sizes, key=lambda pair: value_of(pair[1] - pair[0])))


def can_lower(op: Scan) -> bool:
    """Return whether a routine can run each operation of a loop, those that hoisting has left behind included."""
    return all(isinstance(node.op, _FREE + _COMPUTING + _SUMMING) for node in _nodes(op.body))


def _nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for region in node.op.regions:
            yield from _nodes(region)


def _own_nodes(graph: Graph, changing: Container[Value] | None = None) -> Iterator[tuple[Node, Padding]]:
    """Yield the nodes of a body and its branches, without those of inner loops and those that will be hoisted."""
    padding = Padding(graph)
    for node in graph.nodes:
        if changing is None or node.outputs[0] in changing or node.outputs[0].known:
            yield node, padding
            for branch in node.op.branches if isinstance(node.op, Cond) else ():
                yield from _own_nodes(branch)


def _volume(shape: Shape, left_out: Container[int]) -> int:
    return math.prod(extent for axis, extent in enumerate(shape) if axis not in left_out)


def _points(node: Node, padding: Padding) -> int:
    """Return how many elements or terms a node computes, without the axes that have a varying length.

    A product of matrices counts in full, since its kernel is so much faster than plain loops.
    """
    op, result = node.op, node.outputs[0]
    is_slice = isinstance(op, ops.Gather) and any(map(is_run, node.inputs[1:]))
    if isinstance(op, _FREE) or only_shows(node) or is_slice or padding.only_masks(result):
        return 0
    if isinstance(op, ops.Update | ops.Scatter):
        base, part = node.inputs[:2]
        stays_within = not is_single(part) and origin(part) is origin(base)  # such as a row that is put back
        return 0 if stays_within else _volume(part.shape, padding.stored(node) if type(op) is ops.Scatter else ())
    points = _volume(result.shape, padding.needed(result))
    if isinstance(op, ops.Map) and ops.FUNCTIONS[op.name].is_approximate:
        return points * _ELEMENTARY_POINTS
    if isinstance(op, ops.Contract):
        extents = op.extents(node.inputs[0].shape, node.inputs[1].shape)
        if len(extents) > 2:
            return math.prod(extents.values())
        return points * math.prod(n for label, n in extents.items() if label not in (*op.result, *padding.summed(node)))
    if isinstance(op, ops.Reduce):
        return points * math.prod(node.inputs[0].shape[axis] for axis in op.axes if axis not in padding.summed(node))
    return points
