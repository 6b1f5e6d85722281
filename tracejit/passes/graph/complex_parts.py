"""Rewrites a graph into real values only, so that no later pass or back end knows of complex numbers.

Inside the graph a complex array becomes two real ones, which fuse, vectorise and update in place like any others.
Where NumPy sees its memory, at the boundary and in library steps, it is one real array with a last axis of 2.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tracejit.ir import ops
from tracejit.ir.dtypes import is_complex, part_dtype
from tracejit.ir.graph import BOOL, ArrayType, Builder, Graph, Node, Op, Shape, Value, building, current_builder
from tracejit.ir.ops import Cond, Scan
from tracejit.ir.ops.complex import Complex, Component
from tracejit.ir.ops.library import Library, OnPairs
from tracejit.ir.ops.movement import Linear
from tracejit.ir.plan import Boundary
from tracejit.ir.regions import graph_of, types_of
from tracejit.passes.graph.complex_formulas import FORMULAS, Pair

RealForm = Value | Pair


def separate_parts(boundary: Boundary) -> Boundary:
    graph = boundary.graph
    if not _has_complex(graph):
        return boundary
    inputs = [Value(_paired(value.type)) for value in graph.inputs]
    with building() as builder:
        rows = {x for x, strides in zip(inputs, boundary.input_strides) if strides[-1:] == (1,)}
        separation = _PartSplitter(builder, rows)
        results = separation.run(graph, [*map(separation.from_memory, inputs, graph.inputs)])
        real = builder.finish(inputs, [*map(separation.in_memory, results)])
    return replace(
        boundary,
        graph=real,
        input_strides=tuple(map(_paired_strides, graph.inputs, boundary.input_strides)),
        result_strides=tuple(map(_paired_strides, graph.outputs, boundary.result_strides)),
    )


def _has_complex(graph: Graph) -> bool:
    dtypes = {value.dtype for node in graph.nodes for value in node.outputs} | {value.dtype for value in graph.inputs}
    return any(map(is_complex, dtypes)) or any(_has_complex(part) for node in graph.nodes for part in node.op.regions)


def _paired(type: ArrayType) -> ArrayType:
    return ArrayType((*type.shape, 2), part_dtype(type.dtype)) if is_complex(type.dtype) else type


def _paired_strides(value: Value, strides: Shape) -> Shape:
    return (*[2 * stride for stride in strides], 1) if is_complex(value.dtype) else strides


def _is_zero(value: Value) -> bool:
    return isinstance(value.op, ops.Full) and not any(value.op.bits)


class _PartSplitter:
    def __init__(self, builder: Builder, rows: set[Value]) -> None:
        """Start the pass. `rows` are the arrays in memory whose last axis has no gaps."""
        self._builder, self._rows = builder, rows
        self._interleaved: dict[Pair, Value] = {}

    def run(self, graph: Graph, arguments: Sequence[RealForm]) -> list[RealForm]:
        lowered = dict(zip(graph.inputs, arguments, strict=True))
        for node in graph.nodes:
            self._builder.source = node.source
            lowered.update(zip(node.outputs, self._node(node, [lowered[value] for value in node.inputs]), strict=True))
        return [lowered[value] for value in graph.outputs]

    def from_memory(self, value: Value, original: Value) -> RealForm:
        if not is_complex(original.dtype):
            return value
        sections = [ops.Section.along(value.shape, len(original.shape), start, 1) for start in (0, 1)]
        pair = Pair(*[ops.reshape(ops.Slice(section)(value), original.shape) for section in sections])
        self._interleaved[pair] = value
        return pair

    def in_memory(self, x: RealForm) -> Value:
        if not isinstance(x, Pair):
            return x
        if x not in self._interleaved:
            # It belongs to the operation that made the parts, so that it can share their kernel.
            asking = self._builder.source
            self._builder.source = x.real.node.source if x.real.node else asking
            self._interleaved[x] = ops.concat([ops.reshape(part, (*part.shape, 1)) for part in x], len(x.real.shape))
            self._builder.source = asking
        return self._interleaved[x]

    def _node(self, node: Node, operands: list[Any]) -> Sequence[RealForm]:
        op = node.op
        if isinstance(op, ops.Call):
            return self.run(op.body, operands)
        if isinstance(op, ops.SparseProduct):
            return self.run(
                graph_of(lambda *given: [op.expanded(*given)], types_of(node.inputs), node.source), operands
            )
        if isinstance(op, ops.Kink | ops.Checkpoint):
            return operands[:1]
        if isinstance(op, Scan | Cond):
            return _joined(_on_parts(op).results(*_parts(operands)), node.outputs)
        if not any([is_complex(value.dtype) for value in node.inputs + node.outputs]):
            return self._builder.add(op, tuple(operands))
        elif isinstance(op, ops.Store):
            return [self.from_memory(self._stored(op, *operands), node.outputs[0])]
        elif isinstance(op, ops.Contract) and (product := self._product_by_rows(op, *operands)):
            return [product]
        elif not op.is_library and (result := _formula(node, operands)) is not None:
            return [result]
        name = getattr(op, "name", None) or getattr(op, "combine", None) or type(op).__name__
        function = OnPairs(op, tuple(is_complex(value.dtype) for value in node.inputs + node.outputs))
        step = Library(str(name), function, tuple(_paired(value.type) for value in node.outputs))
        return [*map(self.from_memory, step.results(*map(self.in_memory, operands)), node.outputs)]

    def _stored(self, op: ops.Store, base: Pair, part: RealForm, mask: Value, *indices: Value) -> Value:
        """Stores into the pairs as they lie in the argument's memory, and returns those."""
        pairs, shape = self.in_memory(base), base.real.shape
        path: list[Op] = [step for step in op.path if not isinstance(step, Component)]
        if isinstance(part, Pair):
            path, part = [*map(_on_pairs, path)], self.in_memory(part)
            mask = ops.broadcast(ops.reshape(mask, (*mask.shape, 1)), part.shape) if mask.shape else mask
        else:
            (component,) = [step for step in op.path if isinstance(step, Component)]
            section = ops.Section.along(pairs.shape, len(shape), int(component.imaginary), 1)
            path[:0] = ops.Slice(section), ops.Reshape(shape)
        return replace(op, path=tuple(path))(pairs, part, mask, *indices)

    def _product_by_rows(self, op: ops.Contract, left: Pair, right: Pair) -> Pair | None:
        """Return the product of a complex matrix and a vector, or None for any other.

        With a vector, reading the matrix is the cost, so its rows are read as they lie, both parts together.
        """
        if left.real.type.size < right.real.type.size:
            op, left, right = ops.Contract(op.right, op.left, op.result), right, left
        paired = self._interleaved.get(left)
        if paired is None or paired not in self._rows or not set(op.right) < set(op.left):
            return None
        rows, label = _merged(paired, len(op.left) - 1), op.left[-1]
        if label in op.right and label not in op.result:
            (c, d), axis = right, op.right.index(label)
            return Pair(op(rows, _alternating(c, -d, axis)), op(rows, _alternating(d, c, axis)))
        if label in op.right:
            return None
        axis = op.result.index(label)
        (ac, bc), (ad, bd) = (_alternate_elements(op(rows, part), axis) for part in right)
        return Pair(ac - bd, ad + bc)


def _on_pairs(op: Op) -> Op:
    """Return the same movement for an array that has a last axis of 2 more."""
    if isinstance(op, ops.Slice):
        starts, steps, counts = op.section
        return ops.Slice(ops.Section((*starts, 0), (*steps, 1), (*counts, 2)))
    if isinstance(op, ops.Transpose):
        return ops.Transpose((*op.order, len(op.order)))
    assert isinstance(op, ops.Reshape)
    return ops.Reshape((*op.shape, 2))


def _parts(values: Sequence[RealForm]) -> list[Value]:
    return [part for value in values for part in (value if isinstance(value, Pair) else (value,))]


def _joined(parts: Sequence[Value], like: Sequence[Value]) -> list[RealForm]:
    remaining = iter(parts)
    return [Pair(next(remaining), next(remaining)) if is_complex(value.dtype) else next(remaining) for value in like]


def _part_types(values: Sequence[Value]) -> list[ArrayType]:
    return [ArrayType(x.shape, part_dtype(x.dtype)) for x in values for _ in range(1 + is_complex(x.dtype))]


def _on_parts(op: Scan | Cond) -> Scan | Cond:
    def separated(graph: Graph) -> Graph:
        def run(*inputs: Value) -> list[Value]:
            return _parts(_PartSplitter(current_builder(), set()).run(graph, _joined(inputs, graph.inputs)))

        return graph_of(run, _part_types(graph.inputs), current_builder().source)

    if isinstance(op, Cond):
        return Cond((separated(op.branches[0]), separated(op.branches[1])))
    carried, shared, _ = (len(_part_types(values)) for values in op.parts(op.body.inputs))
    return replace(op, body=separated(op.body), carried=carried, shared=shared)


def _merged(x: Value, axis: int) -> Value:
    """Return `x` with `axis` and the next one merged into one."""
    return ops.reshape(x, (*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]))


def _alternating(even: Value, odd: Value, axis: int) -> Value:
    shape = (*even.shape[: axis + 1], 1, *even.shape[axis + 1 :])
    return _merged(ops.concat([ops.reshape(x, shape) for x in (even, odd)], axis + 1), axis)


def _alternate_elements(x: Value, axis: int) -> Pair:
    split = ops.reshape(x, (*x.shape[:axis], x.shape[axis] // 2, 2, *x.shape[axis + 1 :]))
    halves = [ops.Slice(ops.Section.along(split.shape, axis + 1, start, 1))(split) for start in (0, 1)]
    return Pair(*[_merged(half, axis) for half in halves])


def _formula(node: Node, operands: list[Any]) -> RealForm | None:
    op, (shape, dtype) = node.op, node.outputs[0].type
    part = ArrayType(shape, part_dtype(dtype))
    if isinstance(op, ops.Map):
        return FORMULAS[op.name](*operands) if op.name in FORMULAS else None
    if isinstance(op, ops.Select):
        return FORMULAS["where"](*operands)
    if type(op) is not ops.Pad and getattr(op, "combine", "add" if isinstance(op, Linear) else None) == "add":
        return Pair(_linear(op, operands, 0, part), _linear(op, operands, 1, part))
    match op:
        case ops.Full():
            half = len(op.bits) // 2
            return Pair(ops.Full(op.bits[:half], part)(), ops.Full(op.bits[half:], part)())
        case ops.Const():
            return Pair(*[ops.constant(array.copy(order="K")) for array in (op.array.real, op.array.imag)])
        case ops.Iota():
            return Pair(ops.Iota(part)(), ops.full(0, part))
        case Component():
            return operands[0][op.imaginary]
        case Complex():
            return Pair(*operands)
        case ops.Cast():
            return _cast(operands[0], dtype)
        case ops.Bilinear():
            return _product(op, *operands)
        case ops.Pad():
            fill = complex(op.fill)
            return Pair(*[replace(op, fill=number)(x) for number, x in zip((fill.real, fill.imag), operands[0])])
    return None


def _linear(op: Op, operands: list[Any], which: int, result: ArrayType) -> Value:
    """Apply a linear op to one part of its operands.

    Zeros stay recognisable, which makes a product with a real operand half the work.
    """
    parts = tuple([x[which] if type(x) is Pair else x for x in operands])
    if isinstance(uniform := parts[0].op, ops.Full):
        pairs = [x[which] for x in operands if type(x) is Pair]
        if isinstance(op, ops.Movement) or all(map(_is_zero, pairs)):
            return ops.Full(uniform.bits, result)()
    return current_builder().add(op, parts, result)[0]


def _cast(x: RealForm, dtype: np.dtype) -> RealForm:
    if not isinstance(x, Pair):
        real = ops.cast(x, part_dtype(dtype))
        return Pair(real, ops.full(0, real.type))
    if is_complex(dtype):
        return Pair(*[ops.cast(part, part_dtype(dtype)) for part in x])
    return ops.cast(x.real, BOOL) | ops.cast(x.imaginary, BOOL) if dtype == BOOL else ops.cast(x.real, dtype)


def _product(op: Op, left: Pair, right: Pair) -> Pair:
    (a, b), (c, d) = left, right
    times = partial(_part_product, op)
    return Pair(op(a, c) - times(b, d), times(a, d) + times(b, c))


def _part_product(op: Op, left: Value, right: Value) -> Value:
    """Return op(left, right).

    One with zeros is still NaN where it meets an infinity, but one row of them shows that.
    """
    if not isinstance(op, ops.Contract) or not (_is_zero(left) or _is_zero(right)):
        return op(left, right)
    shape = op.infer(left.type, right.type).shape

    def thinned(x: Value, own: Shape, others: Shape) -> Value:
        extents = [extent if label in others else 1 for label, extent in zip(own, x.shape)]
        return ops.full(0, x.type.with_shape(extents)) if _is_zero(x) else x

    return ops.broadcast(op(thinned(left, op.left, op.right), thinned(right, op.right, op.left)), shape)
