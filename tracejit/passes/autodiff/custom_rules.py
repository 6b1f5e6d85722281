"""Makes ops of a backward rule that the user wrote. Forward mode gets the rule's transpose, if it is linear."""

from __future__ import annotations

from collections.abc import Sequence

from tracejit.errors import TraceError
from tracejit.ir import ops
from tracejit.ir.dtypes import is_inexact
from tracejit.ir.graph import Builder, Graph, Node, Value, current_builder, inline
from tracejit.ir.ops import Control
from tracejit.ir.ops.library import UnknownTangent
from tracejit.ir.ops.movement import Linear
from tracejit.ir.regions import dependents, graph_of, pruned, types_of
from tracejit.passes.autodiff.differentiate import linearize, pullback_graph
from tracejit.passes.autodiff.forward import pushforward_graph

_SUMS = ops.Map("add"), ops.Map("subtract"), ops.Map("where")


def with_backward_rule(
    linear: ops.LinearCall,
    results: Sequence[Value],
    arguments: Sequence[Value],
    coefficients: Sequence[Value],
    is_mapped: bool,
) -> tuple[Value, ...]:
    """Return `results`, with a derivative in `arguments` that is added to whatever they have.

    `is_mapped` says that the call is in a `vmap` that is being differentiated.
    """
    source, count = current_builder().source, len(results)
    types = types_of([*results, *arguments, *coefficients])
    middle = count + len(arguments)

    def tangent(*values: Value) -> list[Value]:
        changes = values[len(types) + count :]
        parts = current_builder().add(linear, (*values[middle : len(types)], *changes[count:middle]))
        return [own + part for own, part in zip(changes, parts)]

    body = graph_of(lambda *values: values[:count], types, source)
    derivative = graph_of(tangent, [*types, *types[:count], *types], source)
    op = ops.CustomRule(linear.name, body, derivative, len(arguments), is_mapped and not linear.is_additive)
    return current_builder().add(op, (*results, *arguments, *coefficients))


def linear_call(name: str, rule: Graph, count: int, is_examined: bool) -> ops.LinearCall:
    """Return the op whose transpose is `rule`. Whether the rule is linear is found out only if it `is_examined`.

    `rule` maps (*`count` coefficients, *cotangents of the results) to (whether its tests held, *the arguments').
    """
    source, results = current_builder().source, types_of(rule.inputs[count:])
    types = types_of([*rule.inputs[:count], *rule.outputs[1:]])
    with_tangents = [*types, *results, *types]
    transposed = graph_of(lambda *values: _unless_failed(*inline(rule, values)), types_of(rule.inputs), source)

    def unknown(*values: Value) -> list[Value]:
        explanation = (
            f"the backward rule of `{name}` is not linear in the cotangent, or cannot be transposed, so it has no "
            "forward mode. Use grad, vjp or jacobian, and grad of grad for second derivatives."
        )
        return [UnknownTangent(name, type, source, explanation)(*values[count:]) for type in results]

    if is_examined:
        try:
            body = graph_of(lambda *values: _transposed(rule, values[:count], values[count:]), types, source)
            tangent = graph_of(lambda *v: _tangents(body, v[: len(types)], v[-len(types) :]), with_tangents, source)
            return ops.LinearCall(name, body, tangent, transposed, count, is_additive=True)
        except TraceError:
            pass  # it is an error only once the tangent is needed
    body, tangent = (graph_of(unknown, inputs, source) for inputs in (types, with_tangents))
    return ops.LinearCall(name, body, tangent, transposed, count)


def _unless_failed(holds: Value, *values: Value) -> list[Value]:
    """Return a rule's results, or NaN where its tests have failed.

    A derivative may be dropped, so it cannot raise. Where a rule has no answer for a cotangent, it is NaN.
    """
    if holds.known:
        return [*values]
    return [ops.where(ops.broadcast(holds, value.shape), value, float("nan")) for value in values]


def _recorded(graph: Graph, arguments: Sequence[Value], varied: Sequence[Value]) -> Graph:
    """Inline `graph` into an otherwise idle builder, and return that as a function of `varied`."""
    start, outputs = len(current_builder().nodes), inline(graph, arguments)
    return Builder(nodes=current_builder().nodes[start:]).finish(varied, outputs)


def _transposed(rule: Graph, coefficients: Sequence[Value], tangents: Sequence[Value]) -> list[Value]:
    origin = [ops.Independent()(ops.full(0, x.type)) for x in rule.inputs[len(coefficients) :]]
    recorded = _recorded(rule, [*coefficients, *origin], origin)
    holds, recorded = recorded.outputs[0], pruned(recorded, recorded.outputs[1:])
    graph, residuals = pullback_graph(linearize(recorded), [Value(x.type) for x in tangents])
    varying = dependents(recorded, origin)
    is_linear = varying.isdisjoint(residuals) and _are_terms(recorded.outputs, varying)
    if not is_linear or any(_hides_a_bend(node, varying) for node in recorded.nodes):
        raise TraceError("the rule is not linear.")
    return _unless_failed(holds, *inline(graph, [*residuals, *tangents]))


def _hides_a_bend(node: Node, varying: set[Value]) -> bool:
    """Return whether it may not be linear although its derivative is constant, as for `sign(x)` or `x + 1`."""
    op, flags = node.op, [x in varying and is_inexact(x.dtype) for x in node.inputs]
    if not any(flags):
        return False
    if isinstance(op, Linear) or op in _SUMS:
        return not _are_terms(node.inputs, varying) or bool(getattr(op, "fill", 0))
    if isinstance(op, ops.Map):
        return any(flag and rule is None for flag, rule in zip(flags, ops.FUNCTIONS[op.name].rules))
    return isinstance(op, Control) or not any(is_inexact(value.dtype) for value in node.outputs)


def _are_terms(values: Sequence[Value], varying: set[Value]) -> bool:
    """Return whether these can be the terms of a linear sum: each floating-point one varies or is zero."""

    def is_zero(x: Value) -> bool:
        while isinstance(x.op, ops.Movement | ops.Cast):
            (x,) = x.operands
        return isinstance(x.op, ops.Full) and not x.op.number

    return all(x in varying or not is_inexact(x.dtype) or is_zero(x) for x in values)


def _tangents(graph: Graph, arguments: Sequence[Value], tangents: Sequence[Value]) -> list[Value]:
    varied = {x: tangent for x, tangent in zip(arguments, tangents) if is_inexact(x.dtype)}
    recorded = _recorded(graph, arguments, [*varied])
    return inline(pushforward_graph(linearize(recorded), [*recorded.outputs]), [*varied.values()])
