"""Forward-mode differentiation: the linear half of a graph, run as it stands instead of being transposed."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from tracejit.ir import ops
from tracejit.ir.dtypes import is_inexact
from tracejit.ir.graph import Builder, Graph, Node, Value, building, current_builder, has_sizes
from tracejit.ir.observers import AddedNodes, after_pass
from tracejit.ir.ops import Reach
from tracejit.ir.ops.compound import Linearization
from tracejit.ir.ops.library import Library, UnknownTangent
from tracejit.ir.ops.masks import (
    ELEMENTWISE,
    Mask,
    Masked,
    Masks,
    fixed,
    labels_of,
    nonzero,
    nothing,
    projected,
    scales,
    uniform,
)
from tracejit.ir.ops.movement import Linear
from tracejit.ir.regions import types_of

_SUMS = ops.Map("add"), ops.Map("subtract")


def pushforward_graph(derivative: Linearization, outputs: list[Value], are_directions: bool = False) -> Graph:
    """Return the graph that leads from the tangents of the inputs to those of `outputs`.

    It uses values of the current builder as they are.

    If the tangents `are_directions`, their zeros hold those inputs constant.
    """
    unplaced = set(derivative.coefficients)
    with building(Builder(current_builder().source)) as builder:
        pending: list[Node] = derivative.nodes[::-1]
        while pending:
            if missing := [value.node for value in pending[-1].inputs if value.node and value.node in unplaced]:
                pending += missing
            elif (node := pending.pop()) in unplaced or node not in derivative.coefficients:
                unplaced.discard(node)
                builder.nodes.append(node)
        graph = builder.finish(derivative.inputs, [*map(ops.or_zeros, derivative.outputs, outputs)])
    with building(Builder(current_builder().source)) as builder:
        seeds = [(x, nonzero(x) if are_directions else None) for x in graph.inputs]
        return builder.finish(graph.inputs, [value for value, _ in _pushed(graph, seeds, [True] * len(seeds))[0]])


def _pushed(graph: Graph, arguments: Sequence[Masked], is_linear: Sequence[bool]) -> tuple[list[Masked], list[bool]]:
    """Inline `graph`, keeping at zero the tangents that a selection left out. Says which outputs are linear too."""
    builder, forward = current_builder(), _Forward()
    outer_source, start = builder.source, len(builder.nodes)
    last_users = {value: node for node in graph.nodes for value in node.inputs} | dict.fromkeys(graph.outputs)
    forward.define(graph.inputs, arguments, is_linear)
    for node in graph.nodes:
        builder.source = node.source
        forward.step(node)
        forward.release([value for value in node.inputs if last_users[value] is node])
    builder.source = outer_source
    outputs = [*map(forward.operand, graph.outputs)]
    after_pass("push", AddedNodes(builder.nodes[start:], [value for value, _ in outputs], types_of(graph.outputs)))
    return outputs, [value in forward.linear for value in graph.outputs]


class _Forward:
    """The copies of a graph's values, and the masks of those that are tangents."""

    def __init__(self) -> None:
        self.linear: set[Value] = set()
        self._copies: dict[Value, Masked] = {}
        self.masks = Masks()

    def define(self, values: Sequence[Value], copies: Sequence[Masked], is_linear: Sequence[bool]) -> None:
        self._copies.update(zip(values, copies, strict=True))
        self.linear.update(value for value, flag in zip(values, is_linear, strict=True) if flag)

    def release(self, values: Sequence[Value]) -> None:
        """Forget the masks of dead values. A long loop would otherwise keep a known mask for each iteration."""
        for value in values:
            self._copies.pop(value, None)

    def operand(self, value: Value) -> Masked:
        return self._copies.get(value) or (value, None)

    def region(
        self, graph: Graph, arguments: Sequence[Masked], is_linear: Sequence[bool]
    ) -> tuple[list[Masked], list[bool]]:
        return _pushed(graph, arguments, is_linear)

    def step(self, node: Node) -> None:
        op, flags = node.op, [value in self.linear for value in node.inputs]
        operands = [*map(self.operand, node.inputs)]
        if any(flags) and isinstance(op, ops.Control):
            return self.define(node.outputs, *op.push_node(operands, flags, self))
        if any(flags) and (op in _SUMS or isinstance(op, Linear)):
            # A term that holds no tangent is zero, even if it was computed as zero times an infinite slope.
            for n, x in enumerate(node.inputs):
                if not flags[n] and is_inexact(x.dtype):
                    operands[n], flags[n] = (ops.full(0, x.type), nothing(x.shape)), True
        results = current_builder().add(op, tuple([value for value, _ in operands]))
        if not any(flags) or len(results) > 1:
            return self.define(node.outputs, [(value, None) for value in results], [any(flags)] * len(results))
        (result,), masks = results, [mask for (_, mask), flag in zip(operands, flags) if flag]
        assert result.node is not None
        mask = self._mask(result.node, flags, masks)
        if mask is not None and (scales(node, self.linear) or isinstance(op, Library)):
            result = self.masks.guarded(result, mask)
        self.define(node.outputs, [(result, mask)], [True])

    def _mask(self, node: Node, flags: list[bool], given: list[Mask | None]) -> Mask | None:
        """Return the mask of the result of a linear node, whose linear operands have the `given` masks."""
        op, shape, masks, first = node.op, node.outputs[0].shape, self.masks, given[0]
        if isinstance(op, ops.Select):
            return masks.either(masks.chosen(first, node, 1), masks.chosen(given[1], node, 2))
        if isinstance(op, ELEMENTWISE):
            return reduce(masks.either, given)
        if not any(given) and not isinstance(op, ops.Pad):
            return None
        if isinstance(op, Library):
            return masks.past_step(op, first, shape)
        if isinstance(op, ops.Bilinear) and first is not None and (labels := labels_of(op, first)):
            return masks.past_product(first, lambda kept: projected(kept, labels[flags[1]], labels[2], shape))
        if not isinstance(op, Linear | ops.Reduce | ops.Cumulative):
            return None
        # Zeros that stand in for constants reach as far as a slice's do.
        reach = max([mask.reach for mask in given if mask], default=Reach.ELEMENTS)
        reach = max(reach, Reach.PRODUCTS) if isinstance(op, ops.Pad) else reach
        shapes = [x.shape for x, flag in zip(node.inputs, flags) if flag]
        whole = [mask or uniform(True, shape, reach) for mask, shape in zip(given, shapes)]
        if isinstance(op, ops.Slice) and isinstance(whole[0].kept, np.ndarray) and not has_sizes(op):
            return fixed(whole[0].kept[op.section.slices], reach)
        return masks.computed(partial(_on_masks, node), whole, reach)


def _on_masks(node: Node, *kept: Value) -> Value:
    """Apply a linear node to masks in place of tangents. The linear operands come first. Any others are indices."""
    return node.op(*kept, *node.inputs[len(kept) :])


def require_known_tangents(graph: Graph) -> None:
    """Refuse a derivative that needs a tangent which no rule gives. Transposing does this by itself."""
    pending = [graph]
    while pending:
        for node in pending.pop().nodes:
            if isinstance(node.op, UnknownTangent):
                raise node.op.error()
            pending += [node.op.body] if isinstance(node.op, ops.Call) else node.op.regions
