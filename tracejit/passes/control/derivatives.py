"""Derivatives of loops and branches.

Forwards, a loop carries its tangents along. Backwards, it becomes two: itself, also stacking what the derivative needs
of each turn, and a linear loop over those stacks, whose transpose runs the other way. A branch saves nothing: its
derivative is a branch that computes again what it needs.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import compress

from tracejit.errors import TraceError
from tracejit.ir import ops
from tracejit.ir.graph import Builder, Graph, Node, Value, building, current_builder
from tracejit.ir.ops.looping import Cond, Scan
from tracejit.ir.regions import dependents, free_values, remade
from tracejit.passes.control.hoisting import hoisted
from tracejit.passes.differentiate import TANGENTS, TRANSPOSES, Linearization, linear_part, linearize, transpose

Tangents = Sequence[Value | None]

_CHEAP = 8  # the most that a scalar function may cost, in additions, to be computed again rather than stacked


def _linearized(body: Graph, varied: Sequence[bool], forward: bool) -> Linearization:
    return linearize(Graph(tuple(compress(body.inputs, varied)), body.nodes, body.outputs), forward)


def _with_zeros(tangents: Tangents, like: Iterable[Value], kept: Iterable[bool]) -> list[Value]:
    return [ops.or_zeros(tangent, value) for tangent, value in compress(zip(tangents, like), kept)]


def _spread(values: Iterable[Value], present: Iterable[bool]) -> list[Value | None]:
    remaining = iter(values)
    return [next(remaining) if flag else None for flag in present]


def _graph(
    inputs: Sequence[Value],
    nodes: Iterable[Node],
    outputs: Sequence[Value],
    derivative: Linearization,
    wanted: Sequence[bool],
    leading: Sequence[Value] = (),
) -> Graph:
    """To `leading`, and the `wanted` tangents of `outputs`."""
    with building(Builder(current_builder().source, [*nodes, *derivative.nodes])) as builder:
        return builder.finish(inputs, [*leading, *_with_zeros(derivative.outputs, outputs, wanted)])


def _scan_tangents(node: Node, tangents: Tangents, forward: bool) -> Tangents:
    op = node.op
    assert isinstance(op, Scan)
    varied = [tangent is not None for tangent in tangents]
    forward = forward or op.length is None
    while True:  # a carried value has a tangent if it has one in any turn
        derivative = _linearized(op.body, varied, forward)
        moving = [tangent is not None for tangent in derivative.outputs]
        carried = [before or after for before, after in zip(varied, moving[: op.carried])]
        if carried == varied[: op.carried]:
            break
        varied[: op.carried] = carried
    moving[: op.carried] = carried
    if not any(moving):
        return [None] * len(moving)
    carried_count, shared_count, _ = map(sum, op.parts(varied))
    form = replace(op, carried=carried_count, shared=shared_count)  # of the tangents alone
    build = _alongside if forward else _afterwards
    return _spread(build(node, form, derivative, _with_zeros(tangents, node.inputs, varied), moving), moving)


def _interleaved(*forms: tuple[list[Value], ...]) -> list[Value]:
    return [value for parts in zip(*forms) for part in parts for value in part]


def _alongside(
    node: Node, form: Scan, derivative: Linearization, given: list[Value], moving: list[bool]
) -> list[Value]:
    op = node.op
    assert isinstance(op, Scan)
    inputs = _interleaved(op.parts(op.body.inputs), form.parts(derivative.inputs))
    nodes, outputs = [*op.body.nodes, *derivative.coefficients], op.body.outputs
    body = _graph(inputs, nodes, outputs, derivative, moving, outputs[: op.carried])
    both = replace(op, body=remade(body), carried=op.carried + form.carried, shared=op.shared + form.shared)
    return [*both.results(*_interleaved(op.parts(node.inputs), form.parts(given)))[op.carried :]]


def _afterwards(
    node: Node, form: Scan, derivative: Linearization, given: list[Value], moving: list[bool]
) -> list[Value]:
    op = node.op
    assert isinstance(op, Scan)
    nodes = [*op.body.nodes, *derivative.coefficients]
    linear = _graph(derivative.inputs, _recomputed(op, nodes), op.body.outputs, derivative, moving)
    (_, shared, rows), (_, shared_operands, sequences) = op.parts(op.body.inputs), op.parts(node.inputs)
    saved = [value for value in free_values(linear) if value not in {*shared, *rows}]
    # It has the operands of the loop itself, so the two become one when the graph is simplified.
    saving = Builder(nodes=nodes).finish(op.body.inputs, [*op.body.outputs[: op.carried], *saved])
    stacks = [*replace(op, body=remade(saving)).results(*node.inputs)[op.carried :]]
    inputs = _interleaved(([], shared, rows + saved), form.parts(derivative.inputs))
    body = remade(Graph(tuple(inputs), linear.nodes, linear.outputs))
    operands = _interleaved(([], shared_operands, sequences + stacks), form.parts(given))
    # With its products taken out, a weight's gradient is one product over all turns instead of a sum of thin ones.
    return hoisted(replace(form, body=body, shared=op.shared + form.shared), operands, may_stack=True)


def _recomputed(op: Scan, nodes: Sequence[Node]) -> list[Node]:
    """Those that are cheap, and whose operands would take no more room in the stacks than their results."""
    carried, shared, rows = op.parts(op.body.inputs)
    changing = dependents(Graph((), tuple(nodes), ()), carried + rows)
    needs: dict[Value, frozenset[Value]] = dict.fromkeys([*shared, *rows], frozenset())  # what has to be stacked
    states, found = set(carried), []
    for node in nodes:
        result = node.outputs[0]
        stacked = frozenset().union(*[needs.get(value, {value}) for value in node.inputs])
        if result in changing:
            # The state is nearly always wanted anyway.
            sizes = [value.type.size for value in stacked]
            others = sum(value.type.size for value in stacked - states)
            if not _is_cheap(node) or max([others, *sizes]) > result.type.size:
                continue
        needs |= dict.fromkeys(node.outputs, stacked)
        found.append(node)
    return found


def _is_cheap(node: Node) -> bool:
    if isinstance(node.op, ops.Map):
        return ops.FUNCTIONS[node.op.name].cost <= _CHEAP
    return isinstance(node.op, ops.Cast | ops.Movement | ops.Pad | ops.Gather | ops.Concat)


def _transposed(body: Graph, linear: Sequence[bool], seeded: Sequence[Value], seeds: Sequence[Value]) -> list[Value]:
    """The cotangents of its `linear` inputs, given those of some of its values. They use its other inputs."""
    return transpose(linear_part(Graph(tuple(compress(body.inputs, linear)), body.nodes, tuple(seeded))), seeds)


def _scan_cotangents(node: Node, cotangents: Tangents, wanted: Sequence[bool]) -> Tangents:
    op = node.op
    assert isinstance(op, Scan)
    if op.length is None:
        raise TraceError(
            "`while_loop` has no reverse-mode derivative, since the number of its turns is not known. "
            "Use scan with a fixed length, jvp, or a plain Python loop.",
            node.source,
        )
    linear = [True] * op.carried + [*wanted[op.carried :]]
    fixed = [not flag for flag in linear]
    _, summed, _ = (list(compress(*pair)) for pair in zip(op.parts(op.body.inputs), op.parts(linear)))
    _, shared, rows = (list(compress(*pair)) for pair in zip(op.parts(op.body.inputs), op.parts(fixed)))
    _, shared_operands, sequences = (list(compress(*pair)) for pair in zip(op.parts(node.inputs), op.parts(fixed)))
    given = [cotangent is not None for cotangent in cotangents[op.carried :]]
    # A shared operand is seeded with its sum so far, so that a turn adds to just the elements that it read.
    seeded = [*op.body.outputs[: op.carried], *summed, *compress(op.body.outputs[op.carried :], given)]
    seeds, count = [Value(value.type) for value in seeded], op.carried + len(summed)
    with building(Builder(current_builder().source)) as builder:
        inputs = [*seeds[:count], *shared, *rows, *seeds[count:]]
        body = builder.finish(inputs, _transposed(op.body, linear, seeded, seeds))
    first = [*map(ops.or_zeros, cotangents[: op.carried], node.outputs), *[ops.full(0, x.type) for x in summed]]
    backward = Scan(remade(body), op.length, count, len(shared), not op.reverse)
    return _spread(
        backward.results(*first, *shared_operands, *sequences, *filter(None, cotangents[op.carried :])), linear
    )


def _cond_tangents(node: Node, tangents: Tangents, forward: bool) -> Tangents:
    op = node.op
    assert isinstance(op, Cond)
    varied = [tangent is not None for tangent in tangents[1:]]
    derivatives = [_linearized(branch, varied, forward) for branch in op.branches]
    moving = [any(pair) for pair in zip(*[derivative.outputs for derivative in derivatives])]
    if not any(moving):
        return [None] * len(moving)
    otherwise, chosen = (
        remade(_graph([*graph.inputs, *each.inputs], [*graph.nodes, *each.coefficients], graph.outputs, each, moving))
        for graph, each in zip(op.branches, derivatives)
    )
    return _spread(Cond((otherwise, chosen)).results(*node.inputs, *filter(None, tangents)), moving)


def _cond_cotangents(node: Node, cotangents: Tangents, wanted: Sequence[bool]) -> Tangents:
    op = node.op
    assert isinstance(op, Cond)
    given, fixed = [*filter(None, cotangents)], [not flag for flag in wanted]

    def transposed(branch: Graph) -> Graph:
        seeds, seeded = [Value(value.type) for value in given], [*compress(branch.outputs, cotangents)]
        with building(Builder(current_builder().source)) as builder:
            inputs = [*compress(branch.inputs, fixed[1:]), *seeds]
            return remade(builder.finish(inputs, _transposed(branch, wanted[1:], seeded, seeds)))

    backward = Cond((transposed(op.branches[0]), transposed(op.branches[1])))
    return _spread(backward.results(*compress(node.inputs, fixed), *given), wanted)


TANGENTS.update({Scan: _scan_tangents, Cond: _cond_tangents})
TRANSPOSES.update({Scan: _scan_cotangents, Cond: _cond_cotangents})
