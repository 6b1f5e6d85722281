"""Functions with a derivative of their own, as a `Call` whose regions are traced here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.operands import as_array
from tracejit.ir import ops
from tracejit.ir.graph import ArrayType, Builder, Graph, Value, building, current_builder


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
