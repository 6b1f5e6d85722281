"""Finds the long elementwise formulas of a graph. Each is lowered as one kernel, which stores only what leaves it."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

from tracejit.ir import ops
from tracejit.ir.dtypes import is_half
from tracejit.ir.graph import Graph, Node, Op, Shape, Value, same_shape
from tracejit.ir.regions import independent_values
from tracejit.ir.sizes import same
from tracejit.ir.updates import STORING

_LEAST_OPERATIONS, _MOST_OPERATIONS = 128, 1 << 16
_LEAST_ELEMENTS = 1024  # for fewer, compiling every operation takes longer than the kernel could save
_MOST_SHAPES = 8  # that are searched, which keeps the pass linear
_OPERATIONS_PER_ARRAY = 8  # with fewer, it is a loop that works through many arrays
_MOST_ARGUMENTS = 400  # which a GPU's kernel can still take
_MOST_WAITING = 16  # operands that are computed along the way, and would all have to be stored first
# A chain that repeats itself and has few values alive is a loop from this length on, whose iterations share code.
_LONG_CHAIN, _FEW_VALUES, _PHRASE, _REPEATS = 2048, 8, 4, 32


class LongFormula(Node):
    """Elementwise nodes of one shape, followed by reductions of their results over one set of axes, as one node.

    Its outputs are all the results of its `members`.
    """

    __slots__ = ("members",)

    def __init__(self, members: Sequence[Node]) -> None:
        self.members, self.op, self.source = tuple(members), Op(), members[-1].source
        self.outputs = tuple([node.outputs[0] for node in members])
        own = set(self.outputs)
        self.inputs = tuple({value: None for node in members for value in node.inputs if value not in own})


def with_formulas(graph: Graph) -> list[Node]:
    """Return a graph's nodes, in a valid order, with a `LongFormula` in the place of the members of each."""
    nodes = list(graph.nodes)
    groups = connected([*filter(_is_elementwise, nodes)]) if len(nodes) >= _LEAST_OPERATIONS else []
    counts = Counter(node.outputs[0].shape for group in groups if len(group) >= _LEAST_OPERATIONS for node in group)
    shapes = [shape for shape, _ in counts.most_common(_MOST_SHAPES)]
    fixed = independent_values(graph) if shapes else set()
    for shape in shapes:
        last_use: dict[Value, Node | None] = {}
        found = []
        for span, candidates in _spans(nodes, shape, fixed):
            for members in connected(candidates) if len(candidates) >= _LEAST_OPERATIONS else ():
                if len(members) >= _LEAST_OPERATIONS:
                    last_use = last_use or _last_uses(nodes) | dict.fromkeys(graph.outputs)
                    formula = LongFormula([*members, *_reductions(span, members)])
                    span = _gathered(span, formula) if _is_worthwhile(formula, span, last_use) else span
            found += span
        nodes = found
    return nodes


def gather_formulas(graph: Graph) -> tuple[Graph, list[Node]]:
    """Return the graph with the members of each formula next to each other, and its nodes `with_formulas`."""
    nodes = with_formulas(graph)
    if len(nodes) == len(graph.nodes):
        return graph, nodes
    flat = [member for node in nodes for member in (node.members if type(node) is LongFormula else [node])]
    return replace(graph, nodes=tuple(flat)), nodes


def is_one_pass(nodes: Sequence[Node], some: Sequence[Node]) -> bool:
    """Return whether some of the nodes are elementwise, and could be members of one formula."""
    spans = _spans(nodes, some[0].outputs[0].shape, set())
    return any(set(candidates).issuperset(some) for _, candidates in spans if len(candidates) >= len(some))


def _is_elementwise(node: Node) -> bool:
    return type(node.op) is ops.Map or type(node.op) is ops.Cast


def _spans(nodes: Sequence[Node], shape: Shape, fixed: set[Value]) -> Iterator[tuple[list[Node], list[Node]]]:
    """Cut the nodes into spans, and yield each with its elementwise nodes of this shape.

    No path between two of those leads through another kind of node, so they can run together. Nothing moves past a
    library step, a region or an assignment, unless that is of their reductions.
    """
    span: list[Node] = []
    candidates: list[Node] = []
    own, later = set[Value](), set[Value]()
    for node in nodes:
        op = node.op
        is_candidate = _is_elementwise(node) and same_shape(node.outputs[0].shape, shape)
        is_candidate = is_candidate and node.outputs[0] not in fixed  # which is computed only once
        is_fence = op.is_library or isinstance(op, (*STORING, ops.Snapshot, ops.Control))
        if isinstance(op, STORING) and node.inputs[1] in later:  # as a sum does that goes to a gradient's element
            is_fence = same(node.inputs[1].type.size, math.prod(shape))
        if is_fence or (is_candidate and not (candidates and later.isdisjoint(node.inputs))):
            ahead = [] if is_fence else _fresh_end(span, own, later)
            kept = {each.outputs[0] for each in ahead} & own
            yield span[: len(span) - len(ahead)], candidates[: len(candidates) - len(kept)]
            span, candidates, own, later = ahead, candidates[len(candidates) - len(kept) :], kept, set()
        span.append(node)
        if is_candidate:
            candidates.append(node)
            own.add(node.outputs[0])
        elif candidates and not (own.isdisjoint(node.inputs) and later.isdisjoint(node.inputs)):
            later.update(node.outputs)
    yield span, candidates


def _fresh_end(span: list[Node], own: set[Value], later: set[Value]) -> list[Node]:
    """Return the nodes after the last that waits for the span, if they use nothing of it and so may begin the next."""
    end = [*takewhile(lambda node: node.outputs[0] not in later, reversed(span))][::-1] if later else []
    earlier = own.difference(node.outputs[0] for node in end)
    return end if all(earlier.isdisjoint(node.inputs) for node in end) else []


def connected(nodes: Sequence[Node]) -> list[list[Node]]:
    """Return the groups of nodes that use one another's results."""
    parents: dict[Node | None, Node] = {node: node for node in nodes}

    def root(node: Node) -> Node:
        while parents[node] is not node:
            parents[node] = node = parents[parents[node]]
        return node

    for node in nodes:
        for value in node.inputs:
            if value.node is not None and value.node in parents:
                parents[root(node)] = root(value.node)
    groups = defaultdict(list)
    for node in nodes:
        groups[root(node)].append(node)
    return [*groups.values()]


def _reductions(span: Sequence[Node], members: Sequence[Node]) -> list[Node]:
    """Return the reductions of the members' results over the commonest axes. Those of 16-bit floats take two steps."""
    own, by_axes = set(members), defaultdict(list)
    for node in span:
        if type(op := node.op) is ops.Reduce and node.inputs[0].node in own and not is_half(node.inputs[0].dtype):
            by_axes[op.axes].append(node)
    return max(by_axes.values(), key=len, default=[])


def _origin(value: Value) -> Value:
    while isinstance(value.op, ops.Movement) and not isinstance(value.op, ops.Broadcast):
        (value,) = value.operands
    return value


def _is_worthwhile(formula: LongFormula, span: Sequence[Node], last_use: dict[Value, Node | None]) -> bool:
    """Return whether one kernel beats taking the nodes as they come, which for a loop means sharing their code."""
    members, own, between = formula.members, set(formula.members), set(span)
    operands = [_origin(value) for value in formula.inputs if not isinstance(value.op, ops.Full)]
    arrays = [value for value in operands if not isinstance(value.op, ops.Broadcast)]
    used = {value for node in span if node not in own for value in node.inputs}
    results = [value for value in formula.outputs if value in used or last_use.get(value) not in own]
    stored = [value for value in results if not isinstance(value.op, ops.Reduce)]
    if len(members) > _MOST_OPERATIONS or len(operands) + len(results) > _MOST_ARGUMENTS:
        return False
    if _OPERATIONS_PER_ARRAY * (len(arrays) + len(stored)) > len(members):
        return False
    if sum(value.node in between and bool(value.operands) for value in arrays) > _MOST_WAITING:
        return False
    if len(members) > _LONG_CHAIN and _most_alive(members) <= _FEW_VALUES and _repeats_itself(members):
        return False
    return math.prod(members[0].outputs[0].shape) >= _LEAST_ELEMENTS


def _last_uses(nodes: Sequence[Node]) -> dict[Value, Node]:
    return {value: node for node in nodes for value in node.inputs}


def _most_alive(nodes: Sequence[Node]) -> int:
    last_use = _last_uses(nodes)
    alive, most = set[Value](), 0
    for node in nodes:
        alive.difference_update([value for value in node.inputs if last_use[value] is node])
        alive.add(node.outputs[0])
        most = max(most, len(alive))
    return most


def _repeats_itself(nodes: Sequence[Node]) -> bool:
    kinds = [node.op for node in nodes]
    return _REPEATS * len({tuple(kinds[start : start + _PHRASE]) for start in range(len(kinds))}) <= len(kinds)


def _gathered(span: Sequence[Node], formula: LongFormula) -> list[Node]:
    """Return the span with the formula in the place of its members, after all that does not wait for it."""
    own, waiting, before, after = set(formula.members), set(formula.outputs), list[Node](), list[Node]()
    last = max(position for position, node in enumerate(span) if node in own and _is_elementwise(node))
    for position, node in enumerate(span):
        if node in own:
            continue
        if position > last or not waiting.isdisjoint(node.inputs):
            waiting.update(node.outputs)
            after.append(node)
        else:
            before.append(node)
    return [*before, formula, *after]
