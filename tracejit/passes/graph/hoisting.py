"""Moves work earlier: out of a loop if it waits for no iteration, and to the start if it waits for no input."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tracejit.ir import ops
from tracejit.ir.graph import Builder, Graph, Node, Op, Value
from tracejit.ir.ops import Control, Scan
from tracejit.ir.regions import dependents, free_values, independent_values, pruned, remade
from tracejit.passes.graph.batch import batched

_THIN_PRODUCT = 1 << 15  # elements of a result, up to which a product spends much of its time fetching the weights
_MOST_STACKED = 1 << 24  # elements


def _runs_each_iteration(op: Op) -> bool:
    """Return whether an op must stay in its loop.

    A backward rule that is not additive cannot be applied once to the sum of all iterations' cotangents. Nor can a
    `Replay` be batched over them.
    """
    if isinstance(op, Control):
        return isinstance(op, ops.Replay) or any(
            _runs_each_iteration(node.op) for region in op.regions for node in region.nodes
        )
    return isinstance(op, ops.LinearCall) and not op.is_additive


def _is_formula(op: Op) -> bool:
    is_exact = isinstance(op, ops.Map) and not ops.FUNCTIONS[op.name].is_approximate
    return is_exact or isinstance(op, ops.Cast | ops.Iota | ops.Full)


def hoisted(op: Scan, operands: Sequence[Value], may_stack: bool = False, in_routine: bool = False) -> list[Value]:
    """Return a loop's results, with what is the same in all iterations computed once, before it.

    A product of the rows with a shared matrix is done for all rows at once. With `may_stack`, so is a product of what
    is computed from rows. With `in_routine`, products stay, and so does arithmetic on scalars: LLVM moves that itself,
    and the ranges of indices are known only while it is in sight.
    """
    carried, shared, rows = op.parts(op.body.inputs)
    pinned = [value for node in op.body.nodes if _runs_each_iteration(node.op) for value in node.outputs]
    if in_routine:  # outside, an array would be computed with all its padding
        pinned += [node.outputs[0] for node in op.body.nodes if isinstance(node.op, ops.Prefix | ops.Run)]
    by_row = dependents(op.body, rows)
    # For all rows at once, a recomputation would take the memory that it is there to save.
    pinned += [value for value in by_row if type(value.op) is ops.Recall]
    waiting = dependents(op.body, carried + pinned)
    of_sizes = independent_values(op.body)

    def leaves(node: Node) -> bool:
        result = node.outputs[0]
        if result in waiting or result.known or isinstance(node.op, ops.Movement | ops.Pad):
            return False
        if result in of_sizes and result.shape and _is_formula(node.op):  # a mask, say, which fuses where it is used
            return False
        if in_routine and (result in by_row or is_scalar(node)):
            return False
        if result not in by_row:
            return True
        if op.length is None:
            return False
        is_small = result.type.size <= _THIN_PRODUCT and result.type.size * op.length <= _MOST_STACKED
        return type(node.op) is ops.Contract and is_small and is_at_hand(node)

    def is_scalar(node: Node) -> bool:
        return isinstance(node.op, ops.Map | ops.Cast | ops.Gather | ops.SizeValue) and not node.outputs[0].shape

    def is_at_hand(product: Node) -> bool:
        """Return whether it has a shared operand, and the other would need no stack of its own."""
        changing = [value for value in product.inputs if value in by_row]
        row = changing[0]
        while isinstance(row.op, ops.Movement | ops.Cast):
            (row,) = row.operands
        return len(changing) == 1 and (may_stack or row.node is None)

    rest = Builder(nodes=[node for node in op.body.nodes if not leaves(node)]).finish(op.body.inputs, op.body.outputs)
    if not (taken := free_values(rest)):
        return [*op.results(*operands)]
    is_row = [position >= op.carried + op.shared for position in range(len(operands))]
    found = dict(zip(taken, batched(pruned(op.body, taken), operands, is_row, op.length or 0)[0]))
    once, stacked = [value for value in taken if value not in by_row], [value for value in taken if value in by_row]
    body = remade(Graph((*carried, *shared, *once, *rows, *stacked), rest.nodes, rest.outputs))
    first, same, sequences = op.parts(operands)
    new = replace(op, body=body, shared=op.shared + len(once))
    return [*new.results(*first, *same, *[found[x] for x in once], *sequences, *[found[x] for x in stacked])]


def with_early_steps(graph: Graph) -> Graph:
    """Return the graph with the library steps first that depend on sizes alone, such as `np.hanning(len(x))`.

    At constant sizes their results are constants. At the start they part no kernels either, so sums keep their order.
    """
    fixed = independent_values(graph)
    early = {node for node in graph.nodes if node.op.is_library and node.outputs[0] in fixed}
    for node in reversed(graph.nodes if early else ()):
        if node in early:
            early.update(value.node for value in node.inputs if value.node)
    return replace(graph, nodes=tuple(sorted(graph.nodes, key=lambda node: node not in early)))
