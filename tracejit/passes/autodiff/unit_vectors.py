"""The matrix of a linear graph: what it makes of a 1 in each element of its inputs in turn."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from tracejit.ir import ops
from tracejit.ir.graph import INT64, ArrayType, Graph, Node, Value, inline
from tracejit.ir.regions import dependents
from tracejit.passes.graph.batch import batched, for_each_example


def starts_of(values: Sequence[Value]) -> list[int]:
    """Return where each value begins if all their elements are numbered in a row, and then the total."""
    return [*itertools.accumulate([value.type.size for value in values], initial=0)]


def on_unit_vectors(graph: Graph, coefficients: Sequence[Value]) -> list[Value]:
    """Return a linear graph's outputs for every unit vector, along a new first axis.

    The graph is linear in the inputs after its `coefficients`.
    """
    variables = graph.inputs[len(coefficients) :]
    *starts, count = starts_of(variables)
    if count == 1:
        ones = inline(graph, [*coefficients, *[ops.full(1, x.type) for x in variables]])
        return [ops.reshape(y, (1, *y.shape)) for y in ones]
    stacks = {x: _unit_vectors(x.type, start, count) for x, start in zip(variables, starts)}

    linear = dependents(graph, variables)
    fixed_nodes = tuple(node for node in graph.nodes if node.outputs[0] not in linear)
    fixed = (*graph.inputs[: len(coefficients)], *[value for node in fixed_nodes for value in node.outputs])
    copies = dict(zip(fixed, inline(Graph(fixed[: len(coefficients)], fixed_nodes, fixed), coefficients)))

    # A matrix times the unit vectors is the matrix, so such a product becomes one more input.
    places, nodes = dict(zip(variables, starts)), []
    for node in graph.nodes:
        if isinstance(node.op, ops.Independent | ops.Reshape) and node.inputs[0] in places:
            places[node.outputs[0]] = places[node.inputs[0]]
        if isinstance(node.op, ops.Contract) and (rows := _rows_of(node, places, count, copies)):
            stacks[node.outputs[0]] = rows
        elif node.outputs[0] in linear:
            nodes.append(node)
    rest = Graph((*copies, *stacks), tuple(nodes), graph.outputs)
    flags = [False] * len(copies) + [True] * len(stacks)
    results = batched(rest, [*copies.values(), *stacks.values()], flags, count)
    return [for_each_example(y, flag, count) for y, flag in zip(*results)]


def _unit_vectors(type: ArrayType, start: int, count: int) -> Value:
    shape, dtype = (count, *type.shape), np.dtype(np.int32) if count < 2**31 else INT64
    iteration = ops.Iota(ArrayType((count, *[1] * len(type.shape)), dtype))()
    element = ops.Iota(ArrayType(type.shape, dtype))() + start
    return ops.cast(ops.apply("equal", ops.broadcast(iteration, shape), ops.broadcast(element, shape)), type.dtype)


def _rows_of(product: Node, places: dict[Value, int], count: int, copies: dict[Value, Value]) -> Value | None:
    """Return the product for every unit vector, if it sums over the whole of a variable."""
    op, (result,) = product.op, product.outputs
    assert isinstance(op, ops.Contract)
    sides = [*zip(product.inputs, (op.left, op.right))]
    (vector, summed), (matrix, labels) = sides if product.inputs[0] in places else sides[::-1]
    if vector not in places or any(extent != 1 and label in op.result for label, extent in zip(summed, vector.shape)):
        return None
    order = sorted(range(len(labels)), key=lambda axis: (*summed, *op.result).index(labels[axis]))
    rows = ops.reshape(ops.Transpose(tuple(order))(copies.get(matrix, matrix)), (vector.type.size, *result.shape))
    shape = (count, *result.shape)
    return ops.Pad(ops.Section.along(shape, 0, places[vector], vector.type.size), shape)(rows)
