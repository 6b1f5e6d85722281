"""Simplifies loops and branches, inside and out, once the graph around them has been simplified."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress

from tracejit.errors import Source
from tracejit.ir import ops
from tracejit.ir.graph import Graph, Node, Value, current_builder, inline
from tracejit.ir.ops import Cond, Control, Scan
from tracejit.ir.regions import NodeRewrite, graph_of, pruned, rewritten, types_of, used_inputs
from tracejit.passes.graph.element_loops import is_element_loop
from tracejit.passes.graph.hoisting import hoisted
from tracejit.passes.graph.simplify import simplify

_WORTH_BRANCHING = 1 << 12  # additions; for less, computing both sides beats the launches that a branch takes


def simplify_control(graph: Graph) -> Graph:
    """Merge, trim and specialise a graph's loops and branches.

    Merging goes first, since it goes by operands, and the others change those.
    """
    return trimmed(_refined(trimmed(_merged(graph)))) if _has_control(graph) else graph


def _has_control(graph: Graph) -> bool:
    return any(isinstance(node.op, Control) for node in graph.nodes)


def _with_control_rewritten(graph: Graph, rewrite: NodeRewrite) -> Graph:
    """Return the graph with each loop and branch rewritten."""
    if not _has_control(graph):
        return graph
    return rewritten(graph, lambda node, operands: rewrite(node, operands) if isinstance(node.op, Control) else None)


def _merged(graph: Graph) -> Graph:
    """Merge the loops that carry the same values through the same iterations into one, with all their stacks."""
    alike: dict[tuple, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if isinstance(op := node.op, Scan):
            alike[op.length, op.carried, op.shared, op.reverse, op.halts, node.inputs].append(node)
    bodies: dict[Node, Graph] = {}
    leaders: dict[Node, tuple[Node, int]] = {}  # the loop that does its work, and where its stacks begin there
    for (_, carried, *_), nodes in alike.items():
        for number, node in enumerate(nodes):
            (body,) = node.op.regions
            for leader in filter(bodies.__contains__, nodes[:number]):
                both, count = _merged(simplify(_side_by_side(bodies[leader], body))), len(bodies[leader].outputs)
                if both.outputs[:carried] == both.outputs[count : count + carried]:
                    bodies[leader] = pruned(both, both.outputs[:count] + both.outputs[count + carried :])
                    leaders[node] = leader, count
                    break
            else:
                bodies[node], leaders[node] = _merged(simplify(body)), (node, carried)
    made: dict[Node, tuple[Value, ...]] = {}

    def rewrite(node: Node, operands: list[Value]) -> Sequence[Value]:
        op = node.op
        if isinstance(op, Cond):
            return _with_branches(op, lambda branch: _merged(simplify(branch))).results(*operands)
        assert isinstance(op, Scan)
        leader, start = leaders[node]
        if leader is node:
            made[node] = replace(op, body=bodies[node]).results(*operands)
        return made[leader][: op.carried] + made[leader][start : start + len(node.outputs) - op.carried]

    graph = _with_control_rewritten(graph, rewrite)
    return _merged(simplify(graph)) if len(bodies) < len(leaders) else graph


def _side_by_side(first: Graph, second: Graph) -> Graph:
    def both(*inputs: Value) -> list[Value]:
        return inline(first, inputs) + inline(second, inputs)

    return graph_of(both, types_of(first.inputs), Source())


def _with_branches(op: Cond, change: Callable[[Graph], Graph]) -> Cond:
    return Cond((change(op.branches[0]), change(op.branches[1])))


def trimmed(graph: Graph) -> Graph:
    """Return the graph without the results that nothing uses, and the operands that only those need."""
    live, kept = set(graph.outputs), []
    smaller: dict[Node, tuple[Control, list[bool], list[bool]]] = {}
    for node in reversed(graph.nodes):
        if any(wanted := [value in live for value in node.outputs]) or node.op.has_effects:
            kept.append(node)
            if isinstance(node.op, Scan | Cond):
                smaller[node] = (
                    _trim_scan(node.op, wanted) if isinstance(node.op, Scan) else _trim_cond(node.op, wanted)
                )
            live.update(compress(node.inputs, smaller[node][1]) if node in smaller else node.inputs)

    def rewrite(node: Node, operands: list[Value]) -> list[Value | None]:
        op, needed, wanted = smaller[node]
        results = iter(op.results(*compress(operands, needed)))
        return [next(results) if flag else None for flag in wanted]

    return _with_control_rewritten(Graph(graph.inputs, tuple(reversed(kept)), graph.outputs), rewrite)


def _only(graph: Graph, wanted: Sequence[bool]) -> Graph:
    return trimmed(replace(graph, outputs=tuple(compress(graph.outputs, wanted))))


def _taking(graph: Graph, needed: Sequence[bool]) -> Graph:
    return replace(graph, inputs=tuple(compress(graph.inputs, needed)))


def _trim_scan(op: Scan, wanted: list[bool]) -> tuple[Control, list[bool], list[bool]]:
    """Return the smaller op, and which operands and results it has."""
    wanted[0] = wanted[0] or op.length is None
    while True:
        needed = used_inputs(body := _only(op.body, wanted))
        carried = [read or kept for read, kept in zip(needed, wanted[: op.carried])]
        if carried == wanted[: op.carried]:
            break
        wanted[: op.carried] = carried
    needed[: op.carried] = carried
    smaller = replace(op, body=_taking(body, needed), carried=sum(carried), shared=sum(op.parts(needed)[1]))
    return replace(smaller, halts=op.halts and carried[op.flag]), needed, wanted


def _trim_cond(op: Cond, wanted: list[bool]) -> tuple[Control, list[bool], list[bool]]:
    op = _with_branches(op, lambda branch: _only(branch, wanted))
    needed = [any(pair) for pair in zip(*map(used_inputs, op.branches))]
    return _with_branches(op, lambda branch: _taking(branch, needed)), [True, *needed], wanted


def _refined(graph: Graph, in_routine: bool = False) -> Graph:
    """Return the graph with its regions specialised. `in_routine`, a branch is cheap and a scalar needs no launch."""

    def rewrite(node: Node, operands: list[Value]) -> Sequence[Value]:
        op = node.op
        assert isinstance(op, Scan | Cond)
        return _refine_scan(op, operands) if isinstance(op, Scan) else _refine_cond(op, operands, in_routine)

    return simplify(_with_control_rewritten(graph, rewrite))


def _specialized(body: Graph, operands: Sequence[Value | None], in_routine: bool) -> Graph:
    """Return a body with its constant operands built in, and any operand that comes twice read once."""

    def build(*inputs: Value) -> list[Value]:
        first: dict[tuple, Value] = {}
        arguments = []
        for value, operand in zip(inputs, operands, strict=True):
            if operand is not None and isinstance(constant := operand.op, ops.Full):
                value = ops.Full(constant.bits, value.type)()
            elif (
                operand is not None and isinstance(operand.op, ops.Const | ops.SizeValue) and operand.type == value.type
            ):
                value = operand.op()
            elif operand is not None:
                value = first.setdefault((operand, value.shape), value)
            arguments.append(value)
        return inline(body, arguments)

    return _refined(simplify(graph_of(build, types_of(body.inputs), current_builder().source)), in_routine)


def _refine_scan(op: Scan, operands: list[Value]) -> Sequence[Value]:
    (first, shared, sequences), (inputs, same, rows) = op.parts(operands), op.parts(op.body.inputs)
    if op.length == 0:
        return [*first, *[ops.full(0, op.stacked(y.type)) for y in op.body.outputs[op.carried :]]]
    # What is carried unchanged is shared, and equal stacks are one.
    changes = [new is not old for new, old in zip(op.body.outputs, inputs)]
    changes[:1] = [True] if op.length is None else changes[:1]
    fixed, count = [not flag for flag in changes], sum(changes)
    stacked = list(dict.fromkeys(op.body.outputs[op.carried :]))
    body = Graph(
        (*compress(inputs, changes), *compress(inputs, fixed), *same, *rows),
        op.body.nodes,
        (*compress(op.body.outputs, changes), *stacked),
    )
    others = [*compress(first, fixed), *shared, *sequences]
    in_routine = is_element_loop(replace(op, body=body, carried=count, shared=op.shared + sum(fixed)))
    body = _specialized(body, [*[None] * count, *others], in_routine)
    if not body.outputs:
        return first
    new = replace(op, body=body, carried=count, shared=op.shared + sum(fixed), halts=op.halts and changes[op.flag])
    results = iter(hoisted(new, [*compress(first, changes), *others], in_routine=in_routine))
    last = [next(results) if flag else value for value, flag in zip(first, changes)]
    stacks = dict(zip(stacked, results))
    return [*last, *[stacks[y] for y in op.body.outputs[op.carried :]]]


def _refine_cond(op: Cond, operands: list[Value], in_routine: bool) -> Sequence[Value]:
    choice, *given = operands
    op = _with_branches(op, lambda branch: _specialized(branch, given, in_routine))
    if isinstance(choice.op, ops.Full):
        return inline(op.branches[bool(choice.op.number)], given)
    if in_routine:
        return op.results(*operands)
    outputs = op.branches[0].outputs
    work = sum(_work(node) for branch in op.branches for node in branch.nodes) + sum(y.type.size for y in outputs)
    if work > _WORTH_BRANCHING:
        return op.results(*operands)
    otherwise, chosen = (inline(branch, given) for branch in op.branches)
    return [ops.where(ops.broadcast(choice, a.shape), a, b) for a, b in zip(chosen, otherwise)]


def _work(node: Node) -> float:
    """Return the cost of computing a node although its branch is not taken.

    It is infinite for what cannot join the kernel that selects.
    """
    if isinstance(node.op, ops.Map):
        return node.outputs[0].type.size * ops.FUNCTIONS[node.op.name].cost
    return 0 if not node.inputs or isinstance(node.op, ops.Cast | ops.Movement | ops.Gather) else float("inf")
