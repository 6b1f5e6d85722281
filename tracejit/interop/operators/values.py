"""How an importer makes arrays, reads those that stand for shapes and options, and checks its data."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tracejit.frontend.core.extents import as_size
from tracejit.frontend.core.host_values import sizes_held_by
from tracejit.frontend.core.numbers import number_of
from tracejit.frontend.core.trace import current_trace, operation, run_operation
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.numpy_api import creation, matrices
from tracejit.frontend.operands import as_array, from_array
from tracejit.ir.dtypes import is_half
from tracejit.nn.arguments import widened

Operator = Callable[..., Any]

array, counting = operation("array", as_array), operation("arange", matrices.counting)


def full(shape: Any, value: Any, dtype: Any) -> Any:
    return run_operation("full", creation.full, tuple(shape), number_of(value), dtype)


def constant(data: np.ndarray) -> Any:
    """Return an array that never changes as a constant of the graph, without a copy."""
    return run_operation("constant", lambda: Tracer.holding(from_array(data.view(), copy=False).read(), writable=False))


def positions(shape: Any, axis: int) -> Any:
    """Return each element's position along an axis, in a shape that broadcasts to `shape`."""
    return counting(shape[axis]).reshape(
        [shape[axis] if place == axis % len(shape) else 1 for place in range(len(shape))]
    )


def sizes_of(x: Any) -> list[int] | None:
    """Return the elements of an integer or boolean array, if they follow from constants and shapes alone."""
    return run_operation("shape", lambda: sizes_held_by(current_trace(), x.read()))


def sizes(x: Any) -> list[int]:
    """Return a list, or the elements of an integer array, as sizes. They may change without a new trace."""
    if type(x) is not Tracer:
        return [*x] if np.iterable(x) else [x]
    if x.dtype.kind not in "iu":
        raise TypeError(f"sizes must be integers, not {x.dtype}.")
    if (found := sizes_of(x)) is not None:
        return found
    return [run_operation("shape", as_size, x.reshape(-1)[place]) for place in range(x.size)]


def contents(x: Any) -> list[Any]:
    """Return a list, or the elements of an array, as Python's numbers. Each new value costs a trace."""
    if type(x) is not Tracer:
        return [*x] if np.iterable(x) else [x]
    if x.make_known():
        return x.concrete("an option").ravel().tolist()
    bits = x if x.dtype.kind in "biu" else x.reshape(-1).copy().view(f"i{x.dtype.itemsize}")
    return np.array(run_operation("option", lambda: current_trace().guard(bits.read()))).view(x.dtype).ravel().tolist()


def require(is_wrong: Any, culprits: Any, kind: type[Exception], message: str) -> None:
    """Raise on every call on which any element `is_wrong`. The message may have a {} for one of the culprits."""
    if (known := sizes_of(is_wrong := array(is_wrong))) is None or any(known):
        run_operation("check", lambda: current_trace().check(is_wrong.read(), culprits.read(), kind, message))


def in_float32(operator: Operator) -> Operator:
    """Decorate an operator so that it rounds 16-bit floats only once. Its result has its first operand's dtype."""

    @functools.wraps(operator)
    def rounding_once(x: Any, *others: Any, **options: Any) -> Any:
        if not is_half(x.dtype):
            return operator(x, *others, **options)
        wide = [widened(each) if type(each) is Tracer else each for each in (x, *others)]
        return array(operator(*wide, **options), x.dtype)

    return rounding_once
