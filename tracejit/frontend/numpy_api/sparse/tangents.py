"""Gives what SciPy has computed from sparse matrices the derivative of an expression, or a reason for having none."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tracejit.frontend.core.trace import current_trace
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.numpy_api.derivatives import call_with_tangent
from tracejit.frontend.operands import as_array
from tracejit.ir import ops
from tracejit.ir.dtypes import is_inexact
from tracejit.ir.graph import current_builder
from tracejit.ir.ops.library import UnknownTangent, no_derivative

_MOST_VISITS = 512


def are_constant(arrays: Sequence[Any]) -> bool:
    """Return whether a short search shows that these tracers depend on nothing that is being differentiated."""
    pending, seen = [as_array(x).read() for x in arrays], {value for value, _ in current_trace().inputs.values()}
    for _ in range(_MOST_VISITS):
        if not pending:
            return True
        if (value := pending.pop()) in seen or value.known or not is_inexact(value.dtype):
            continue
        if value.op is None or type(value.op) is ops.Independent:  # what a loop carries may turn out to vary
            return False
        seen.add(value)
        pending += value.operands
    return False


def _first(*operands: Any) -> list[Any]:
    return [operands[0]]


def with_tangent_of(x: Any, equal: Any) -> Any:
    """Return x, with the derivatives of another array that has its elements. Only they compute that one."""
    equal = as_array(equal if x.dtype.kind == "c" else as_array(equal).real, x.dtype).reshape(x.shape)
    (value,) = call_with_tangent(_first, lambda *given: [given[-1]], x, equal)
    return Tracer.holding(value, x.element_strides, x.python_type)


def without_derivative(x: Any, name: str, lacking: str, causes: Sequence[Any]) -> Any:
    """Return x, with a tangent that raises if it is needed while one of the `causes` varies."""
    causes = [cause for cause in causes if is_inexact(cause.dtype)]
    if not (causes and is_inexact(x.dtype)):
        return x
    unknown = UnknownTangent(name, x.read().type, current_builder().source, no_derivative(name, lacking))

    def tangent(*given: Any) -> list[Any]:
        return [Tracer.holding(unknown(*[change.read() for change in given[-len(causes) :]]))]

    (value,) = call_with_tangent(_first, tangent, x, *causes)
    return Tracer.holding(value, x.element_strides, x.python_type)
