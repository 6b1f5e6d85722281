"""Two ways to give a derivative in NumPy: by a function's own tangent, or by a composition that equals a step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracejit import tree
from tracejit.frontend.core.numbers import Number
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.library.tangents import ArgumentTangents, NoDerivative
from tracejit.frontend.operands import as_array, as_value, shape_of, traced_within
from tracejit.ir import ops
from tracejit.ir.dtypes import is_inexact
from tracejit.ir.graph import INT64, ArrayType, Builder, Graph, Value, building, current_builder


def _region(function: Callable[..., Sequence[Any]], types: Sequence[ArrayType]) -> Graph:
    inputs = [Value(type) for type in types]
    with building(Builder(current_builder().source)) as builder:
        results = function(*map(Tracer.holding, inputs))
        return builder.finish(inputs, [as_array(result).read() for result in results])


def call_with_tangent(
    body: Callable[..., Sequence[Any]],
    tangent: Callable[..., Sequence[Any]],
    *operands: Tracer,
    kind: type[ops.Call] = ops.Call,
) -> tuple[Value, ...]:
    """Return body(*operands), whose results' tangents are tangent(*operands, *results, *operand tangents).

    Both are NumPy code that closes over no traced value.
    """
    values = tuple(operand.read() for operand in operands)
    types = [value.type for value in values]
    forward = _region(body, types)
    derivative = _region(tangent, [*types, *[value.type for value in forward.outputs], *types])
    return current_builder().add(kind(body.__name__, forward, derivative), values)


def tangent_through(d: ArgumentTangents, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Return the tangents of function(*args, **kwargs), for arguments of the step that `d` belongs to.

    The function is NumPy code without loops, branches or checks in its graph. What it closes over has no tangent here,
    yet still varies in the next derivative.
    """
    tangents = {x.read(): d(x).read() for x in traced_within([args, kwargs]) if d.varies(x)}
    builder = current_builder()
    start = len(builder.nodes)
    results = tree.map_leaves(as_array, function(*args, **kwargs))
    values = [result.read() for result in tree.leaves(results)]
    for node in Builder(nodes=builder.nodes[start:]).finish((), values).nodes:
        given = [*map(tangents.get, node.inputs)]
        if any(given) and any(is_inexact(x.dtype) for x in node.outputs):
            tangents |= {x: found for x, found in zip(node.outputs, node.op.jvp(node, given)) if found is not None}
    changes = iter([Tracer.holding(ops.or_zeros(tangents.get(x), x)) for x in values])
    return tree.map_leaves(lambda _: next(changes), results)


def by_composition(composition: Callable[..., Any]) -> Callable[..., Any]:
    """Return the tangent rule of a step that equals composition(result, *args, **kwargs).

    The step still gives the value. So the composition may be off by a constant, and need not check its arguments. Of
    the step's `result` it may use the shape and dtype, and the elements in conditions.
    """

    def rule(result: Any, d: ArgumentTangents, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return tangent_through(d, composition, result, *args, **kwargs)
        except TypeError as error:  # the library may have gained an option
            if unknown := [name for name in kwargs if f"unexpected keyword argument '{name}'" in str(error)]:
                raise NoDerivative(f"with `{unknown[0]}`") from None
            raise

    return rule


def constant_option(name: str, option: Any) -> Any:
    """Return the value of an option that a derivative's graph depends on. An integer that may change is pinned."""
    if isinstance(option, list | tuple):
        return [constant_option(name, item) for item in option]
    if type(option) is Tracer and not option.known:
        raise NoDerivative(f"when `{name}` is not a constant")
    return option.concrete(name)[()] if type(option) is Tracer else option.pin() if type(option) is Number else option


def for_each_axis(option: Any, count: int) -> list[Any]:
    """Return an option that is given once for all of `count` axes, or for each of them, as a list."""
    if isinstance(option, list | tuple | range) or (type(option) is Tracer and option.ndim):
        return [option[number] for number in range(count)]
    return [option] * count


def held(x: Any) -> Any:
    """Return an array that no derivative passes through."""
    x = as_array(x)
    return Tracer.holding(ops.apply("stop_gradient", x.read()), x.element_strides)


def gathered(x: Any, *positions: Any) -> Any:
    """Return x[positions], with the positions clamped in place of the check that indexing makes."""
    shape = ops.broadcast_shapes(*map(shape_of, positions))
    return Tracer.holding(ops.Gather()(x.read(), *[as_value(position, INT64, shape) for position in positions]))


def weighted(weight: Any, x: Any) -> Any:
    """Return weight * x, which is 0 where the weight is, whatever x."""
    weight, x = as_array(weight), as_array(x)
    dtype, shape = np.result_type(weight.dtype, x.dtype, 1.0), ops.broadcast_shapes(weight.shape, x.shape)
    return Tracer.holding(ops.scale(as_value(weight, dtype, shape), as_value(x, dtype, shape)))
