"""Reverse-mode differentiation: linearise, then transpose. Both yield ordinary graphs, so they nest.

Every node made here has the very source object of the node that it is a derivative of, which is how the iterations of
a loop are found again in its backward pass.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress

from tracejit.errors import TraceError
from tracejit.ir import ops
from tracejit.ir.derived import derived
from tracejit.ir.dtypes import is_inexact
from tracejit.ir.graph import ArrayType, Builder, Graph, Node, Value, building, current_builder, inline
from tracejit.ir.observers import AddedNodes, after_pass
from tracejit.ir.ops.compound import Linearization, LoopTape, RegionDerivative
from tracejit.ir.ops.library import Library
from tracejit.ir.ops.masks import Mask, Masked, labels_of, nonzero, nothing, projected, scales
from tracejit.ir.regions import dependents, types_of
from tracejit.passes.autodiff.composites import operand_tangents, tangent_of_power
from tracejit.passes.autodiff.cotangents import Cotangents
from tracejit.passes.autodiff.liveness import Liveness
from tracejit.passes.autodiff.recomputation import Recomputation
from tracejit.passes.autodiff.selections import Selections
from tracejit.passes.autodiff.shifts import cancelling_shifts
from tracejit.passes.autodiff.trip_counts import Capacities, TapeAllocator
from tracejit.passes.graph.hoisting import hoisted

_WHERE, _STOP = ops.Map("where"), ops.Map("stop_gradient")


def linearize(graph: Graph, forward: bool = False, allocator: TapeAllocator | None = None) -> Linearization:
    """Return the linear graph that maps a graph's input tangents to its output tangents.

    `graph` is a part of the current builder's, and may use its other values as constants.

    A derivative that only goes `forward` need not be one that can be transposed. Any other needs the `allocator` if it
    goes through a while loop.
    """
    return _linearize(graph, _LinearizingPass(forward, Capacities(allocator)))


def _linearize(graph: Graph, nest: _LinearizingPass) -> Linearization:
    tangents = {value: Value(value.type) for value in graph.inputs}
    found, selections = Linearization([*tangents.values()], [], [], {}), Selections(graph)
    linear, recomputation = set(found.inputs), None if nest.forward else Recomputation(graph)
    cancelled = cancelling_shifts(graph)
    with building() as builder:
        for node in graph.nodes:
            given = [*map(tangents.get, node.inputs)]
            if not any(given) or not any([is_inexact(x.dtype) and x not in cancelled for x in node.outputs]):
                continue
            builder.source = derived(node.source)
            smooth = tangent_of_power(node, tangents)
            results = [smooth] if smooth else _tangents(node, operand_tangents(node, given), nest)
            if recomputation and recomputation.covers(node):
                builder.nodes[:0] = recomputation.redirect(node, builder.nodes, linear)
                nest.repeated.update(builder.nodes)
                nest.superseded.pop(node, None)  # the loop that saves residuals belongs to the backward pass
            for made in builder.nodes:
                if made.op is _STOP and made.inputs[0] in linear:  # what a rule holds constant is no part of it
                    made.op, made.inputs = ops.Full(bytes(made.outputs[0].dtype.itemsize), made.outputs[0].type), ()
                if _file(made, linear, found) and made.op is _WHERE:
                    made.op = ops.Select(selections.reach(node))
            if nest.is_region:
                nest.made[node] = builder.nodes[:]
            builder.nodes.clear()
            for value, tangent in zip(node.outputs, results, strict=True):
                if tangent is not None and tangent in linear:
                    tangents[value] = tangent
    found.outputs.extend(map(tangents.get, graph.outputs))
    after_pass("linearize", AddedNodes([*found.coefficients, *found.nodes], found.outputs, types_of(graph.outputs)))
    return found


def _linear_part(graph: Graph) -> Linearization:
    """Return the linearization of a graph that is linear in its inputs already."""
    linear, found = set(graph.inputs), Linearization([*graph.inputs], [], [], {})
    for node in graph.nodes:
        _file(node, linear, found)
    found.outputs.extend(tangent if tangent in linear else None for tangent in graph.outputs)
    return found


def _file(node: Node, linear: set[Value], derivative: Linearization) -> bool:
    """Add `node` to the derivative, and say whether it is linear."""
    if linear.isdisjoint(node.inputs):
        derivative.coefficients[node] = None
        return False
    linear.update(node.outputs)
    derivative.nodes.append(node)
    return True


@dataclass
class _LinearizingPass:
    """The interface through which the rules of loops and branches use this pass. It implements `Linearizer`.

    There is one for the whole graph, and one for each region in it.
    """

    forward: bool
    capacities: Capacities
    is_region: bool = False
    unsteady: set[Value] = field(default_factory=set)
    tapes: list[LoopTape] = field(default_factory=list)
    made: dict[Node, list[Node]] = field(default_factory=dict)  # the derivative of each node of a region
    superseded: dict[Node, Sequence[Value]] = field(default_factory=dict)
    repeated: set[Node] = field(default_factory=set)  # the derivatives of checkpointed nodes, and their copies

    def is_steady(self, value: Value) -> bool:
        return value not in self.unsteady

    def region(self, graph: Graph, varied: Sequence[bool], steady: Sequence[bool]) -> RegionDerivative:
        unsteady = dependents(graph, [x for x, flag in zip(graph.inputs, steady, strict=True) if not flag])
        inner = _LinearizingPass(self.forward, self.capacities, True, unsteady)
        found = _linearize(Graph(tuple(compress(graph.inputs, varied)), graph.nodes, graph.outputs), inner)
        joint = [each for node in graph.nodes for each in inner.with_derivative(node)]
        return RegionDerivative(found.inputs, joint, found.nodes, found.outputs, inner.tapes, inner.repeated)

    def with_derivative(self, node: Node) -> list[Node]:
        """Return a node and those of its derivative. If one of those supersedes it, that one takes over its results."""
        made = self.made.get(node, [])
        if (results := self.superseded.get(node)) is None:
            return [node, *made]
        taken, successor = dict(zip(results, node.outputs, strict=True)), results[0].node
        assert successor is not None
        successor.outputs = tuple(map(taken.get, successor.outputs, successor.outputs))
        return made

    def supersede(self, node: Node, results: Sequence[Value]) -> None:
        self.superseded[node] = results

    def capacity(self, loop: Graph) -> int:
        return self.capacities.of(loop)

    def open_tape(self, types: Sequence[ArrayType]) -> list[Value]:
        return [Value(type) if self.is_region else ops.full(0, type) for type in types]

    def close_tape(self, loop: Graph, before: list[Value], after: list[Value]) -> list[Value]:
        if self.is_region:
            self.tapes.append(LoopTape(loop, before, after, [Value(array.type) for array in after[1:]]))
            return self.tapes[-1].full
        # All that the rule has made so far fills the tapes. A check depends on that, so it joins the graph now.
        self.capacities.check_room(loop, after[0], current_builder().nodes)
        current_builder().nodes.clear()
        return after[1:]

    def hoist(self, loop: ops.Scan, operands: Sequence[Value]) -> list[Value]:
        return hoisted(loop, operands, may_stack=True)


def _tangents(node: Node, given: Sequence[Value | None], nest: _LinearizingPass) -> Sequence[Value | None]:
    if isinstance(node.op, ops.Control):
        if not nest.is_region:
            nest.capacities.enter(node)
        return node.op.linearize_node(node, given, nest)
    try:
        return node.op.jvp(node, given)
    except NotImplementedError:
        message = f"`{node.source.operation}` has no derivative. Hold its operands constant with stop_gradient."
        raise TraceError(message, node.source) from None


def transpose(derivative: Linearization, seeds: Sequence[Value], are_directions: bool = False) -> list[Value]:
    """Add to the current builder the cotangents of the inputs, given those of the outputs.

    If the seeds `are_directions`, as a Jacobian's are, their zeros leave those outputs out.
    """
    masked = [(seed, nonzero(seed) if are_directions else None) for seed in seeds]
    return [cotangent for cotangent, _ in _transpose_masked(derivative, masked, ())]


def _transpose_masked(derivative: Linearization, seeds: Sequence[Masked], wanted: Iterable[Value]) -> list[Masked]:
    """Transpose a derivative as `transpose` does, with masks for the seeds and for the `wanted` inputs."""
    builder = current_builder()
    outer_source, backward = builder.source, _Transposition(derivative, wanted)
    start = len(builder.nodes)
    for output, seed in zip(derivative.outputs, seeds, strict=True):
        if output is not None:
            backward.add(output, *seed)
    for node in reversed(derivative.nodes):
        if any(map(backward.cotangents.__contains__, node.outputs)):
            builder.source = node.source
            backward.step(node)
    gradients = [backward.take(x) or backward.zeros(x) for x in derivative.inputs]
    builder.source = outer_source
    after_pass("transpose", AddedNodes(builder.nodes[start:], [x for x, _ in gradients], types_of(derivative.inputs)))
    return gradients


class _Transposition:
    """The state of a transposition: the cotangents so far, and their masks."""

    def __init__(self, derivative: Linearization, wanted: Iterable[Value]) -> None:
        self._unplaced = set(derivative.coefficients)
        self._linear = {*derivative.inputs, *(value for node in derivative.nodes for value in node.outputs)}
        self.cotangents = Cotangents(derivative.nodes, self._linear)
        self._live = Liveness(derivative.nodes, self._linear, wanted)
        self.masks = self._live.masks

    def add(self, value: Value, part: Value, mask: Mask | None) -> None:
        self.cotangents.add(value, part)
        self._live.add(value, mask)

    def take(self, value: Value) -> Masked | None:
        return (self.cotangents.take(value), self._live.take(value)) if value in self.cotangents else None

    def take_sum(self, value: Value) -> Masked | None:
        if not value.shape or not self.cotangents.has_running(value):
            return None
        return self.cotangents.take(value), self._live.take_sum(value)

    def zeros(self, value: Value) -> Masked:
        return ops.full(0, value.type), nothing(value.shape) if value in self._live.wanted else None

    def region(
        self,
        graph: Graph,
        coefficients: Sequence[Masked],
        is_linear: Sequence[bool],
        has_mask: Sequence[bool],
        seeded: Sequence[Value],
        seeds: Sequence[Masked],
    ) -> list[Masked]:
        remaining = iter(coefficients)
        inputs = [Value(x.type) if flag else next(remaining)[0] for x, flag in zip(graph.inputs, is_linear)]
        with building(Builder(current_builder().source)) as builder:
            outputs = inline(replace(graph, outputs=tuple(seeded)), inputs)
        derivative = _linear_part(Graph(tuple(compress(inputs, is_linear)), tuple(builder.nodes), tuple(outputs)))
        return _transpose_masked(derivative, seeds, compress(inputs, has_mask))

    def step(self, node: Node) -> None:
        op, (result, *_) = node.op, node.outputs
        if isinstance(op, ops.Update):
            self.cotangents.through_update(node)
            self._live.through_update(node)
            return
        _place_coefficients(node, self._unplaced, current_builder())
        if isinstance(op, ops.Control | ops.LinearCall):
            linear, wanted = ([x in found for x in node.inputs] for found in (self._linear, self._live.wanted))
            parts = op.transpose_node(node, [*map(self.take, node.outputs)], linear, wanted, self)
            for operand, is_linear, masked in zip(node.inputs, linear, parts, strict=True):
                if is_linear and masked is not None:
                    self.add(operand, *masked)
            return
        cotangent, mask = self.cotangents.take(result), self._live.take(result)
        if isinstance(op, ops.Slice):
            self.cotangents.add_at(node, node.inputs[0], op.section, cotangent)
            self._live.through_slice(node, mask)
            return
        # Backwards, so that a scatter's cotangent is read before it is cleared, and can be cleared in place.
        sections = op.sections(result.shape) if isinstance(op, ops.Concat) else []
        for position in reversed(range(len(node.inputs))):
            if (operand := node.inputs[position]) not in self._linear:
                continue
            if sections:
                self.cotangents.add(operand, ops.Slice(sections[position])(cotangent))
                self._live.add(operand, mask and self.masks.computed(ops.Slice(sections[position]), [mask], mask.reach))
            elif isinstance(op, ops.Bilinear):
                self.add(operand, *self._through_product(node, cotangent, mask, position))
            elif op.is_library:  # what a collective brings from other ranks, this one has not left out
                kept = self.masks.past_step(op, mask, operand.shape) if isinstance(op, Library) else None
                self.add(operand, self.masks.guarded(op.adjoint(node, cotangent, position), kept), kept)
            else:
                part = op.adjoint(node, cotangent, position)
                is_at_risk = mask is not None and scales(node, self._linear)
                self.cotangents.add(operand, self.masks.guarded(part, mask) if is_at_risk else part)
                self._live.through(node, mask, position)

    def _through_product(self, node: Node, cotangent: Value, mask: Mask | None, position: int) -> Masked:
        """Return an operand's cotangent, without the other operand's elements that meet only masked results.

        A NaN or infinity there spoils every result that it reaches, so a finite loss uses none of them.
        """
        op, masks = node.op, self.masks
        assert isinstance(op, ops.Bilinear)
        if mask is None or (labels := labels_of(op, mask)) is None:
            return op.adjoint(node, cotangent, position), None

        def used(side: int) -> Mask | None:
            return masks.past_product(mask, lambda kept: projected(kept, labels[2], labels[side], inputs[side].shape))

        inputs = list(node.inputs)
        inputs[1 - position] = masks.guarded(inputs[1 - position], used(1 - position))
        part = op.adjoint(Node(op, tuple(inputs), node.source), cotangent, position)
        return part, used(position) if inputs[position] in self._live.wanted else None


def _place_coefficients(user: Node, unplaced: set[Node], builder: Builder) -> None:
    """Compute each coefficient just before its first use, so that it fuses there instead of being stored until then."""
    pending = [value.node for value in user.inputs if value.node in unplaced]
    while pending:
        node = pending[-1]
        assert node is not None
        if missing := [value.node for value in node.inputs if value.node in unplaced]:
            pending += missing
        elif pending.pop() in unplaced:
            unplaced.remove(node)
            builder.nodes.append(node)


def pullback_graph(
    derivative: Linearization, seeds: Sequence[Value], are_directions: bool = False
) -> tuple[Graph, list[Value]]:
    """Return the transpose as a closed graph from (*residuals, *seeds), and the residuals that it needs."""
    with building(Builder(current_builder().source)) as builder:
        graph = builder.finish(seeds, transpose(derivative, seeds, are_directions))
    own = {*seeds, *(value for node in graph.nodes for value in node.outputs)}
    residuals = list(dict.fromkeys(value for node in graph.nodes for value in node.inputs if value not in own))
    return Graph((*residuals, *seeds), graph.nodes, graph.outputs), residuals
