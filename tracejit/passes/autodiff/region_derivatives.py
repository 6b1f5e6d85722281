"""Derivatives of loops and branches.

Forwards, a loop carries its tangents along. Backwards, it becomes two: itself, also stacking what the derivative needs
of each turn, and a linear loop over those stacks, whose transpose runs the other way. A branch saves nothing: its
derivative is a branch that computes again what it needs.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import TypeVar

from tracejit.errors import TraceError
from tracejit.ir import ops
from tracejit.ir.graph import Builder, Graph, Node, Value, building, current_builder, inline
from tracejit.ir.ops.looping import Cond, Scan
from tracejit.ir.regions import dependents, free_values, remade
from tracejit.passes.autodiff.differentiate import (
    TANGENTS,
    TRANSPOSES,
    Linearization,
    linear_part,
    linearize,
    transpose_masked,
)
from tracejit.passes.autodiff.forward import PUSHES, pushed
from tracejit.passes.autodiff.masks import Masked, Masks, nothing
from tracejit.passes.autodiff.region_masks import masked_cond, masked_scan
from tracejit.passes.graph.hoisting import hoisted

Tangents = Sequence[Value | None]
Cotangents = Sequence[Masked | None]
Item = TypeVar("Item")

_CHEAP = 8  # the most that a scalar function may cost, in additions, to be computed again rather than stacked


def _linearized(body: Graph, varied: Sequence[bool], forward: bool) -> Linearization:
    return linearize(Graph(tuple(compress(body.inputs, varied)), body.nodes, body.outputs), forward)


def _with_zeros(tangents: Tangents, like: Iterable[Value], kept: Iterable[bool]) -> list[Value]:
    return [ops.or_zeros(tangent, value) for tangent, value in compress(zip(tangents, like), kept)]


def _spread(values: Iterable[Item], present: Iterable[bool]) -> list[Item | None]:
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
    if op.length == 0:
        return [*tangents[: op.carried], *[None] * (len(node.outputs) - op.carried)]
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


def _transposed(
    body: Graph,
    coefficients: Sequence[Masked],
    linear: Sequence[bool],
    wanted: Sequence[bool],
    seeded: Sequence[Value],
    seeds: Sequence[Masked],
) -> list[Masked]:
    """The cotangents of its `linear` inputs, given its other inputs and the cotangents of some of its values."""
    remaining = iter(coefficients)
    inputs = [Value(x.type) if flag else next(remaining)[0] for x, flag in zip(body.inputs, linear)]
    with building(Builder(current_builder().source)) as builder:
        outputs = inline(replace(body, outputs=tuple(seeded)), inputs)
    derivative = linear_part(Graph(tuple(compress(inputs, linear)), tuple(builder.nodes), tuple(outputs)))
    return transpose_masked(derivative, seeds, compress(inputs, wanted))


def _scan_cotangents(
    node: Node, cotangents: Cotangents, is_linear: Sequence[bool], has_mask: Sequence[bool], masks: Masks
) -> Cotangents:
    op = node.op
    assert isinstance(op, Scan)
    if op.length is None:
        raise TraceError(
            "`while_loop` has no reverse-mode derivative, since the number of its turns is not known. "
            "Use scan with a fixed length, jvp, or a plain Python loop.",
            node.source,
        )
    linear, wanted = ([True] * op.carried + [*flags[op.carried :]] for flags in (is_linear, has_mask))
    fixed = [not flag for flag in linear]
    _, summed, _ = (list(compress(*pair)) for pair in zip(op.parts(op.body.inputs), op.parts(linear)))
    _, shared, sequences = (list(compress(*pair)) for pair in zip(op.parts(node.inputs), op.parts(fixed)))
    # A shared operand is seeded with its sum so far, so that a turn adds to just the elements that it read.
    seeded = [
        *op.body.outputs[: op.carried],
        *summed,
        *compress(op.body.outputs[op.carried :], cotangents[op.carried :]),
    ]
    count, middle = op.carried + len(summed), op.carried + len(summed) + len(shared) + len(sequences)

    def iteration(inputs: Sequence[Masked]) -> list[Masked]:
        return _transposed(op.body, inputs[count:middle], linear, wanted, seeded, [*inputs[:count], *inputs[middle:]])

    first = [*cotangents[: op.carried], *[None] * len(summed)]
    operands = [
        given or (ops.full(0, x.type), nothing(x.shape) if flag else None)
        for given, x, flag in zip(first, seeded, compress(wanted, linear))
    ]
    operands += [*[(x, None) for x in shared + sequences], *filter(None, cotangents[op.carried :])]
    backward = replace(op, carried=count, shared=len(shared), reverse=not op.reverse)
    return _spread(masked_scan(backward, iteration, operands, masks), linear)


def _scan_push(
    op: Scan, operands: Sequence[Masked], is_linear: Sequence[bool], masks: Masks
) -> tuple[list[Masked], list[bool]]:
    flags = [*is_linear]
    while True:  # a carried value is linear if it is in any turn
        results = _linear_outputs(op.body, flags)
        carried = [before or after for before, after in zip(flags, results[: op.carried])]
        if carried == flags[: op.carried]:
            break
        flags[: op.carried] = carried
    results[: op.carried] = carried
    first = _or_nothing(operands, is_linear, flags)
    return masked_scan(op, lambda inputs: _or_nothing(*pushed(op.body, inputs, flags), results), first, masks), results


def _linear_outputs(graph: Graph, is_linear: Sequence[bool]) -> list[bool]:
    """A loop that carries tangents beside its own values mixes both, so those in it are found by pushing."""
    if not any(isinstance(node.op, Scan | Cond) for node in graph.nodes):
        linear = dependents(graph, compress(graph.inputs, is_linear))
        return [value in linear for value in graph.outputs]
    with building(Builder(current_builder().source)):
        return pushed(graph, [(x, None) for x in graph.inputs], is_linear)[1]


def _or_nothing(values: Sequence[Masked], is_linear: Sequence[bool], is_tangent: Sequence[bool]) -> list[Masked]:
    """A tangent that depends on no other is zero."""
    return [
        (ops.full(0, x.type), nothing(x.shape)) if wanted and not flag else (x, mask)
        for (x, mask), flag, wanted in zip(values, is_linear, is_tangent, strict=True)
    ]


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


def _cond_cotangents(
    node: Node, cotangents: Cotangents, is_linear: Sequence[bool], has_mask: Sequence[bool], masks: Masks
) -> Cotangents:
    fixed = [(x, None) for x, flag in zip(node.inputs[1:], is_linear[1:]) if not flag]

    def transposed(branch: Graph, inputs: Sequence[Masked]) -> list[Masked]:
        seeded = [*compress(branch.outputs, cotangents)]
        return _transposed(branch, inputs[: len(fixed)], is_linear[1:], has_mask[1:], seeded, inputs[len(fixed) :])

    sides = [partial(transposed, branch) for branch in node.op.regions]
    return _spread(masked_cond(node.inputs[0], sides, [*fixed, *filter(None, cotangents)], masks), is_linear)


def _cond_push(
    op: Cond, operands: Sequence[Masked], is_linear: Sequence[bool], masks: Masks
) -> tuple[list[Masked], list[bool]]:
    results = [any(pair) for pair in zip(*[_linear_outputs(branch, is_linear[1:]) for branch in op.branches])]

    def push(branch: Graph, inputs: Sequence[Masked]) -> list[Masked]:
        return _or_nothing(*pushed(branch, inputs, is_linear[1:]), results)

    return masked_cond(operands[0][0], [partial(push, branch) for branch in op.branches], operands[1:], masks), results


TANGENTS.update({Scan: _scan_tangents, Cond: _cond_tangents})
TRANSPOSES.update({Scan: _scan_cotangents, Cond: _cond_cotangents})
PUSHES.update({Scan: _scan_push, Cond: _cond_push})
