"""`vmap` as a pass: a graph for one example becomes a graph for many, which lie along a new first axis.

A value is *batched* if it has that axis. Whatever depends on no batched value is computed once, as it was.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tracejit.ir import ops
from tracejit.ir.dtypes import is_inexact
from tracejit.ir.graph import ArrayType, Builder, Graph, Node, Op, Value, building, current_builder
from tracejit.ir.observers import AddedNodes, after_pass
from tracejit.ir.ops.compound import Batched
from tracejit.ir.ops.library import DeviceForm, Library, Routine, Tangents, form_on_device, routine_of
from tracejit.ir.sizes import Size, divide, same

_SMALL_PART = 8  # a part of an array is small if it has less than one element in this many


def batched_type(type: ArrayType, size: int) -> ArrayType:
    return type.with_shape((size, *type.shape))


def for_each_example(x: Value, is_batched: bool, size: int) -> Value:
    """Return `x` as a batched value."""
    return x if is_batched else ops.broadcast(x, (size, *x.shape))


def batched(
    graph: Graph, arguments: Sequence[Value], is_batched: Sequence[bool], size: int
) -> tuple[list[Value], list[bool]]:
    """Add `graph` for `size` examples to the current builder. Returns its outputs, and which of them are batched.

    Values from outside the graph are used as they are.
    """
    return _batched(graph, arguments, is_batched, _BatchingPass(size))


def _batched(
    graph: Graph, arguments: Sequence[Value], is_batched: Sequence[bool], outer: _BatchingPass
) -> tuple[list[Value], list[bool]]:
    builder, size = current_builder(), outer.size
    copies, outer_source = dict(zip(graph.inputs, arguments, strict=True)), builder.source
    varying = {value for value, flag in zip(graph.inputs, is_batched, strict=True) if flag}
    start = len(builder.nodes)
    for node in graph.nodes:
        builder.source = node.source
        operands, flags = tuple(map(copies.get, node.inputs, node.inputs)), [x in varying for x in node.inputs]
        if not any(flags) and isinstance(node.op, ops.Compound) and node.op.has_rule_per_example:
            flags = [is_inexact(x.dtype) for x in operands]
            operands = tuple([for_each_example(x, False, size) if flag else x for x, flag in zip(operands, flags)])
        if any(flags):
            results, result_flags = _batch_node(node, operands, flags, outer)
            varying.update(value for value, flag in zip(node.outputs, result_flags, strict=True) if flag)
        else:
            results = builder.add(node.op, operands)
        copies.update(zip(node.outputs, results, strict=True))
    builder.source = outer_source
    outputs = [copies.get(value, value) for value in graph.outputs]
    types = [batched_type(value.type, size) if value in varying else value.type for value in graph.outputs]
    after_pass("batch", AddedNodes(builder.nodes[start:], outputs, types))
    return outputs, [value in varying for value in graph.outputs]


@dataclass
class _BatchingPass:
    """The interface through which the rules of compound ops use this pass, for `size` examples.

    It implements `Batcher`. There is one for each such node.
    """

    size: int
    is_in_element_loop: bool = False  # the node is one, or lies in one. See `_is_element_loop`
    diverges: bool = False

    def diverge(self) -> None:
        self.diverges = True

    def stack(self, x: Value, is_batched: bool) -> Value:
        return for_each_example(x, is_batched, self.size)

    def inline(self, graph: Graph, arguments: Sequence[Value], is_batched: Sequence[bool]) -> Batched:
        return _batched(graph, arguments, is_batched, self)

    def region(self, graph: Graph, is_batched: Sequence[bool], forced: Sequence[bool] = ()) -> tuple[Graph, list[bool]]:
        inputs = [
            Value(batched_type(x.type, self.size) if flag else x.type) for x, flag in zip(graph.inputs, is_batched)
        ]
        with building(Builder(current_builder().source)) as builder:
            outputs, flags = _batched(graph, inputs, is_batched, self)
            for position, is_forced in enumerate(forced):
                if is_forced:
                    outputs[position], flags[position] = self.stack(outputs[position], flags[position]), True
            return builder.finish(inputs, outputs), flags


def _batch_compound(
    op: ops.Compound, operands: Sequence[Value], flags: Sequence[bool], outer: _BatchingPass
) -> Batched:
    """Batch a node by its own rule, which keeps the examples in step, unless it is an element loop where they diverge.

    In step, each iteration would select between whole arrays, and every example would wait for the slowest. So the
    outermost such loop is run for each example in turn, by a loop whose iterations are independent.
    """
    inner = _BatchingPass(outer.size, outer.is_in_element_loop or _is_element_loop(op))
    results, is_batched = op.batch_node(operands, flags, inner)
    if inner.diverges and inner.is_in_element_loop and not outer.is_in_element_loop and outer.size != 0:
        stacks = _for_each_in_turn(op, operands, flags, outer.size)
        return [stack if flag else shared for stack, shared, flag in zip(stacks, results, is_batched)], is_batched
    outer.diverges |= inner.diverges
    return results, is_batched


def _is_element_loop(op: ops.Compound) -> bool:
    """Return whether it is a loop that computes only scalars, or updates a small part of an array that it carries."""
    if not isinstance(op, ops.Scan) or op.has_rule_per_example:
        return False
    return _is_scalar(op.body) or any(map(_updates_part, op.body.outputs[: op.carried]))


def _is_scalar(graph: Graph) -> bool:
    def is_scalar(node: Node) -> bool:
        if isinstance(node.op, ops.Control):
            return all(map(_is_scalar, node.op.regions))
        if isinstance(node.op, ops.Gather | ops.Slice | ops.Reshape):
            return True
        read = node.inputs[1:] if isinstance(node.op, ops.Scatter | ops.Update) else (*node.inputs, *node.outputs)
        return not node.op.is_library and all(same(x.type.size, 1) for x in read)

    return all(map(is_scalar, graph.nodes))


def _updates_part(value: Value) -> bool:
    """Return whether a value of a region is an array of which the region writes only a small part."""
    op, node = value.op, value.node
    if isinstance(op, ops.Scatter | ops.Update):
        part = value.operands[1].type.size
        whole, _ = divide(value.type.size, part) if not same(part, 0) else (0, 0)
        return type(whole) is Size or whole > _SMALL_PART  # with no guard, since a tape's size changes on every call
    if isinstance(op, ops.Control) and node is not None:
        return any(_updates_part(region.outputs[node.outputs.index(value)]) for region in op.regions)
    return isinstance(op, ops.Reshape | ops.Transpose) and _updates_part(value.operands[0])


def _for_each_in_turn(op: ops.Compound, operands: Sequence[Value], flags: Sequence[bool], size: int) -> Sequence[Value]:
    """Return the stacked results of a loop over the examples, which does `op` for each."""
    order = sorted(range(len(operands)), key=flags.__getitem__)
    inputs = [Value(x.type.with_shape(x.shape[flag:])) for x, flag in zip(operands, flags)]
    with building(Builder(current_builder().source)) as builder:
        body = builder.finish([inputs[n] for n in order], op.results(*inputs))
    return ops.Scan(body, size, 0, len(flags) - sum(flags)).results(*[operands[n] for n in order])


def _batch_node(node: Node, operands: Sequence[Value], flags: Sequence[bool], outer: _BatchingPass) -> Batched:
    op, everything, size = node.op, [True] * len(node.outputs), outer.size
    if isinstance(op, ops.Compound):
        return _batch_compound(op, operands, flags, outer)
    if size == 0 and not isinstance(op, ops.Reserve):  # whose symbol still needs a value
        return [ops.full(0, batched_type(value.type, 0)) for value in node.outputs], everything
    if isinstance(op, Library) and op.routine.is_gated and not any(flags[:-1]):
        return op.results(*operands[:-1], ops.Reduce("maximum", (0,))(operands[-1])), [False] * len(everything)
    if type(op).batch is Op.batch:
        return _as_one_step(node, operands, flags, size), everything
    result = None if all(flags) else op.batch_some(operands, flags)
    return [result or op.batch(*[for_each_example(x, flag, size) for x, flag in zip(operands, flags)])], everything


@dataclass(frozen=True)
class _EachExample(Routine):
    """The function of a step that does `op` for each example. Its derivatives are those of `op`, batched."""

    op: Op
    operands: tuple[ArrayType, ...]  # of one example
    is_batched: tuple[bool, ...]
    size: int
    at_once: Callable[..., Any] | None = field(compare=False)

    def run(self, *operands: np.ndarray) -> Any:
        if self.at_once is not None and (results := self.at_once(*operands)) is not None:
            return results
        types = self.op.infer(*self.operands)
        stacks = [np.empty(*batched_type(t, self.size)) for t in ([types] if type(types) is ArrayType else types)]  # type: ignore[arg-type]
        for n in range(self.size):
            results = self.op.evaluate(*[x[n, ...] if flag else x for x, flag in zip(operands, self.is_batched)])
            for stack, result in zip(stacks, results if type(results) is list else [results]):
                stack[n] = result
        return stacks

    def decomposed(self, *operands: Value) -> list[Value] | None:
        inputs, routine = [*map(Value, self.operands)], routine_of(self.op)
        with building(Builder(current_builder().source)) as builder:
            if routine is None or (results := routine.decomposed(*inputs)) is None:
                return None
            graph = builder.finish(inputs, results)
        outputs, flags = batched(graph, operands, self.is_batched, self.size)
        return [for_each_example(x, flag, self.size) for x, flag in zip(outputs, flags)]

    def example(self, node: Node) -> Node:
        """Return what `node` does for one example, on operands that belong to no graph."""
        return Node(self.op, tuple(map(Value, self.operands)), node.source)

    def on_device(self, first: ArrayType) -> DeviceForm | None:
        form, flags = form_on_device(self.op), self.is_batched
        return form and (lambda cupy, *xs: form(cupy, *[x if flag else x[None] for x, flag in zip(xs, flags)]))


def _as_one_step(node: Node, operands: Sequence[Value], flags: Sequence[bool], size: int) -> Sequence[Value]:
    op, routine = node.op, routine_of(node.op)
    if type(routine) is _EachExample:
        return _with_axes_merged(node, routine, operands, flags, size)
    at_once = None if routine is None else routine.vectorized(tuple(flags), size)
    each = _EachExample(op, tuple(x.type for x in node.inputs), tuple(flags), size, at_once)
    types = tuple(batched_type(value.type, size) for value in node.outputs)
    stacked = 1 + getattr(op, "stacked", 0) if flags[-1] else 0  # a linear step is linear in its last operand
    return Library(getattr(op, "name", type(op).__name__), each, types, _tangents, _cotangent, stacked).results(
        *operands
    )


def _with_axes_merged(
    node: Node, inner: _EachExample, operands: Sequence[Value], flags: Sequence[bool], size: int
) -> list[Value]:
    """Batch a step that is batched already.

    Batches of batches are one longer batch, which a library may be able to do in one call.
    """
    example, total, merged = inner.example(node), size * inner.size, []
    for x, type, is_outer, is_inner in zip(operands, inner.operands, flags, inner.is_batched):
        if is_outer or is_inner:
            x = ops.reshape(x, (size if is_outer else 1, inner.size if is_inner else 1, *type.shape))
            x = ops.reshape(ops.broadcast(x, (size, inner.size, *type.shape)), (total, *type.shape))
        merged.append(x)
    results = _as_one_step(example, merged, [a or b for a, b in zip(flags, inner.is_batched)], total)
    return [ops.reshape(result, (size, *value.shape)) for result, value in zip(results, node.outputs)]


def _through_example(
    node: Node, given: Tangents, flags: Sequence[bool], rule: Callable[[Node, Tangents], Tangents]
) -> list[Value | None]:
    """Return rule(example, its share of `given`) for all the examples of a step.

    `flags` say which of `given` are batched.
    """
    each: _EachExample = node.op.routine  # type: ignore[attr-defined]
    example = each.example(node)
    shares = [x and Value(x.type.with_shape(x.shape[flag:])) for x, flag in zip(given, flags)]
    with building(Builder(current_builder().source)) as builder:
        found = rule(example, shares)
        graph = builder.finish([*example.inputs, *example.outputs, *filter(None, shares)], [*filter(None, found)])
    is_batched = [*each.is_batched, *[True] * len(node.outputs), *[flag for x, flag in zip(given, flags) if x]]
    results = zip(*batched(graph, [*node.inputs, *node.outputs, *filter(None, given)], is_batched, each.size))
    return [x and for_each_example(*next(results), each.size) for x in found]


def _tangents(node: Node, tangents: Tangents) -> Tangents:
    each: _EachExample = node.op.routine  # type: ignore[attr-defined]
    return _through_example(node, tangents, each.is_batched, each.op.jvp)


def _cotangent(node: Node, cotangent: Value, position: int) -> Value:
    each: _EachExample = node.op.routine  # type: ignore[attr-defined]

    def adjoint(example: Node, shares: Any) -> Tangents:
        return [each.op.adjoint(example, shares[0], position)]

    (result,) = _through_example(node, [cotangent], [True], adjoint)
    assert result is not None
    return result if each.is_batched[position] else ops.Reduce("add", (0,))(result)
