"""Reverse-mode differentiation: linearise, then transpose. Both yield ordinary graphs, so they nest.

Every node made here has the very source object of the node that it is a derivative of, which is how the iterations of
a loop are found again in its backward pass.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tracejit.errors import TraceError
from tracejit.ir import ops
from tracejit.ir.derived import derived
from tracejit.ir.dtypes import is_inexact
from tracejit.ir.graph import Builder, Graph, Node, Op, Value, building, current_builder
from tracejit.passes.cotangents import Cotangents, Zeros, without_dead_operand

# NumPy's ways to leave elements out. The operators of `nn` select too, but only to compute.
_SELECTING = ("where", "select", "assign", "sum", "mean", "var", "std", "nan", "cond")

# For ops whose rules need these passes: in place of `jvp`, with `forward`, and of `adjoints`.
TANGENTS: dict[type, Callable[[Node, Sequence[Value | None], bool], Sequence[Value | None]]] = {}
TRANSPOSES: dict[type, Callable[[Node, Sequence[Value | None], Sequence[bool]], Sequence[Value | None]]] = {}


class Linearization(NamedTuple):
    """The derivative of a graph at a point: linear `nodes` from input tangents to output tangents.

    Their other operands are values of the graph under construction, or `coefficients`, which are computed from those
    and belong to no graph yet. `selected` are the tangents of what the user chose with a mask.
    """

    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value | None]
    coefficients: dict[Node, None]  # in order
    selected: set[Value]


def linearize(graph: Graph, forward: bool = False) -> Linearization:
    """`graph` is a part of the current builder's, and may use its other values as constants.

    A derivative that only goes `forward` need not be one that can be transposed.
    """
    tangents = {value: Value(value.type) for value in graph.inputs}
    inputs, selected, where = list(tangents.values()), set(), ops.Map("where")
    with building() as builder:
        for node in graph.nodes:
            given = [*map(tangents.get, node.inputs)]
            if not any(given) or not any([is_inexact(value.dtype) for value in node.outputs]):
                continue
            builder.source = derived(node.source)
            for value, tangent in zip(node.outputs, _tangents(node, given, forward), strict=True):
                if tangent is not None:
                    tangents[value] = tangent
                    if node.op is where and _leaves_out(node):
                        selected.add(tangent)
    return _separated(inputs, builder.nodes, [*map(tangents.get, graph.outputs)], selected)


def linear_part(graph: Graph) -> Linearization:
    """Of a graph that is linear in its inputs already. Any selection may have been a mask, for all we know."""
    selections = [node for node in graph.nodes if node.op is ops.Map("where")]
    selected = {node.outputs[0] for node in selections if node.source.operation.startswith(_SELECTING)}
    return _separated([*graph.inputs], graph.nodes, graph.outputs, selected)


def _separated(
    inputs: list[Value], nodes: Sequence[Node], outputs: Sequence[Value | None], selected: set[Value]
) -> Linearization:
    linear, found = set(inputs), Linearization(inputs, [], [], {}, selected)
    for node in nodes:
        if linear.isdisjoint(node.inputs):
            found.coefficients[node] = None
        else:
            linear.update(node.outputs)
            found.nodes.append(node)
    found.outputs.extend(tangent if tangent in linear else None for tangent in outputs)
    return found


def _leaves_out(selection: Node) -> bool:
    """`where(h > 0, h, 0.1 * h)` is an activation rather than a mask, and networks must not pay for one."""
    condition, *choices = selection.inputs
    is_activation = condition.op in (ops.Map("less"), ops.Map("less_equal")) and set(condition.operands) & set(choices)
    return not is_activation and selection.source.operation.startswith(_SELECTING)


def _tangents(node: Node, given: Sequence[Value | None], forward: bool) -> Sequence[Value | None]:
    if rule := TANGENTS.get(type(node.op)):
        return rule(node, given, forward)
    try:
        return node.op.jvp(node, given)
    except NotImplementedError:
        message = f"`{node.source.operation}` has no derivative. Hold its operands constant with stop_gradient."
        raise TraceError(message, node.source) from None


def transpose(derivative: Linearization, seeds: Sequence[Value]) -> list[Value]:
    """Add to the current builder the cotangents of the inputs, given those of the outputs."""
    builder, unplaced = current_builder(), set(derivative.coefficients)
    outer_source = builder.source
    linear = {*derivative.inputs, *(value for node in derivative.nodes for value in node.outputs)}
    cotangents = Cotangents(derivative.nodes, linear)
    for output, seed in zip(derivative.outputs, seeds, strict=True):
        if output is not None:
            cotangents.add(output, seed, Zeros.INCIDENTAL)
    for node in reversed(derivative.nodes):
        result, op = node.outputs[0], node.op
        if not any(map(cotangents.__contains__, node.outputs)):
            continue
        builder.source = node.source
        if type(op) in TRANSPOSES or type(op).adjoints is not Op.adjoints:
            _place_coefficients(node, unplaced, builder)
            _transpose_whole(node, cotangents, linear)
            continue
        if isinstance(op, ops.Update):
            cotangents.through_update(node)
            continue
        cotangent, zeros = cotangents.take(result)
        zeros = Zeros.MASKED if result in derivative.selected else zeros
        if isinstance(op, ops.Slice):
            cotangents.add_at(node.inputs[0], op.section, cotangent, zeros)
        elif isinstance(op, ops.Concat):
            for operand, section in reversed([*zip(node.inputs, op.sections(result.shape))]):
                if operand in linear:
                    cotangents.add(operand, ops.Slice(section)(cotangent), zeros)
        else:
            _place_coefficients(node, unplaced, builder)
            # Backwards, so that a scatter's cotangent is read before it is cleared, and can be cleared in place.
            for position in reversed(range(len(node.inputs))):
                if node.inputs[position] in linear:
                    cotangents.add(node.inputs[position], *_adjoint(node, cotangent, position, zeros))
    gradients = [cotangents.take(x)[0] if x in cotangents else ops.full(0, x.type) for x in derivative.inputs]
    builder.source = outer_source
    return gradients


def _transpose_whole(node: Node, cotangents: Cotangents, linear: set[Value]) -> None:
    taken = [cotangents.take(value)[0] if value in cotangents else None for value in node.outputs]
    wanted = [value in linear for value in node.inputs]
    rule = TRANSPOSES.get(type(node.op), node.op.adjoints)
    for operand, is_wanted, part in zip(node.inputs, wanted, rule(node, taken, wanted), strict=True):
        if is_wanted and part is not None:
            cotangents.add(operand, part, Zeros.INCIDENTAL)


def _adjoint(node: Node, cotangent: Value, position: int, zeros: Zeros) -> tuple[Value, Zeros]:
    if isinstance(node.op, ops.Contract) and zeros is not Zeros.INCIDENTAL:
        node = without_dead_operand(node, cotangent, 1 - position)
        zeros = Zeros.INCIDENTAL if zeros is Zeros.UNREAD else zeros
    return node.op.adjoint(node, cotangent, position), zeros


def _place_coefficients(user: Node, unplaced: set[Node], builder: Builder) -> None:
    """Each is computed just before its first use, so that it fuses there instead of being stored until then."""
    pending = [value.node for value in user.inputs if value.node in unplaced]
    while pending:
        node = pending[-1]
        assert node is not None
        if missing := [value.node for value in node.inputs if value.node in unplaced]:
            pending += missing
        elif pending.pop() in unplaced:
            unplaced.remove(node)
            builder.nodes.append(node)


def pullback_graph(derivative: Linearization, seeds: Sequence[Value]) -> tuple[Graph, list[Value]]:
    """The transpose as a closed graph from (*residuals, *seeds), and the residuals that it needs."""
    with building(Builder(current_builder().source)) as builder:
        graph = builder.finish(seeds, transpose(derivative, seeds))
    own = {*seeds, *(value for node in graph.nodes for value in node.outputs)}
    residuals = list(dict.fromkeys(value for node in graph.nodes for value in node.inputs if value not in own))
    return Graph((*residuals, *seeds), graph.nodes, graph.outputs), residuals
