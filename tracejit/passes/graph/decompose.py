"""Replaces ops with simpler ones: prefixes, small library steps inside any loop, and sorts and the like on a GPU."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from tracejit.ir import ops
from tracejit.ir.graph import Graph, Node, Value
from tracejit.ir.ops import Cond, Scan
from tracejit.ir.ops.library import routine_of
from tracejit.ir.regions import rewritten
from tracejit.passes.graph.simplify import simplify


def decompose(graph: Graph) -> Graph:
    """Return the graph with those steps replaced. The bodies of its loops and branches are left as they are."""
    replaced: list[Node] = []

    def rewrite(node: Node, operands: list[Value]) -> Sequence[Value] | None:
        routine = routine_of(node.op)
        results = None if routine is None else routine.decomposed(*operands)
        if results is not None:
            replaced.append(node)
        return results

    if not any(node.op.is_library for node in graph.nodes):
        return graph
    decomposed = rewritten(graph, rewrite)
    return _narrowed_sorts(simplify(decomposed)) if replaced else graph


def expand_prefixes(graph: Graph) -> Graph:
    """Return the graph with each `Prefix` and `Run` written out. Bodies keep theirs, since a routine goes by them."""

    def rewrite(node: Node, operands: list[Value]) -> Sequence[Value] | None:
        return [node.op.expanded(*operands)] if isinstance(node.op, ops.Prefix | ops.Run) else None

    has_any = any(isinstance(node.op, ops.Prefix | ops.Run) for node in graph.nodes)
    return simplify(rewritten(graph, rewrite)) if has_any else graph


def decompose_in_loops(graph: Graph, is_repeated: bool = False) -> Graph:
    """Return the graph with the small steps inside its loops replaced, at any depth."""

    def rewrite(node: Node, operands: list[Value]) -> Sequence[Value] | None:
        if isinstance(op := node.op, Scan):
            return replace(op, body=decompose_in_loops(op.body, True)).results(*operands)
        if isinstance(op, Cond):
            first, second = (decompose_in_loops(branch, is_repeated) for branch in op.branches)
            return Cond((first, second)).results(*operands)
        routine = routine_of(op)
        return routine.in_loop(*operands) if routine and is_repeated else None

    return rewritten(graph, rewrite) if _has_steps(graph, is_repeated) else graph


def _has_steps(graph: Graph, is_repeated: bool) -> bool:
    return any(
        (is_repeated and node.op.is_library) or any(_has_steps(region, True) for region in node.op.regions)
        for node in graph.nodes
    )


def _narrowed_sorts(graph: Graph) -> Graph:
    """Return the graph with each sort that is only ever sliced giving just the ranks that the slices span."""
    used: dict[Value, list[int]] = defaultdict(list)  # the first and last rank of each use
    for user, operands in [(None, graph.outputs), *[(node.op, node.inputs) for node in graph.nodes]]:
        for value in operands:
            if isinstance(op := value.op, ops.Sort):
                section = (
                    user.section
                    if isinstance(user, ops.Slice)
                    else ops.Section.box([0] * len(value.shape), value.shape)
                )
                start, step, count = (numbers[op.axis] for numbers in section)
                used[value] += start, start + step * (count - 1)

    def rewrite(node: Node, operands: list[Value]) -> Sequence[Value] | None:
        op = node.op
        if isinstance(op, ops.Sort):
            first, last = min(used[node.outputs[0]]), max(used[node.outputs[0]])
            return [replace(op, start=op.start + first, count=last + 1 - first)(*operands)]
        if isinstance(op, ops.Slice) and isinstance(sort := node.inputs[0].op, ops.Sort):
            starts = list(op.section.starts)
            starts[sort.axis] -= min(used[node.inputs[0]])
            return [ops.Slice(op.section._replace(starts=tuple(starts)))(*operands)]
        return None

    return simplify(rewritten(graph, rewrite)) if used else graph
