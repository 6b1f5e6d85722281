"""What the operators share: their decorator, and the reading of their arguments."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from tracejit.frontend.core.extents import as_extent
from tracejit.frontend.core.numbers import Number
from tracejit.frontend.core.strides import elementwise
from tracejit.frontend.core.trace import current_trace, operation
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.operands import as_array, as_value, python_type, specimen, traced_within
from tracejit.ir import ops
from tracejit.ir.dtypes import is_float, working_dtype
from tracejit.ir.graph import INT64, Shape, Value
from tracejit.ir.sizes import Size, maximum
from tracejit.jit.compiled import Compiled
from tracejit.jit.options import ALWAYS_TRACED

SomeOperator = TypeVar("SomeOperator", bound=Callable[..., Any])


def operator_function(function: SomeOperator) -> SomeOperator:
    """Decorate an operator: inside a trace it is one operation, and outside it is a compiled function of its own."""

    @functools.wraps(function)
    def on_real_numbers(*args: Any, **kwargs: Any) -> Any:
        for x in traced_within([args, kwargs]):
            if (dtype := np.result_type(specimen(x))).kind == "c":
                raise TypeError(f"{function.__name__} needs real numbers, not {dtype}. Apply it to each part.")
        return function(*args, **kwargs)

    return cast(SomeOperator, Compiled(operation(function.__name__, on_real_numbers), ALWAYS_TRACED))


def floating(name: str, x: Any) -> Any:
    array = as_array(x)
    if not is_float(array.dtype):
        raise TypeError(f"{name} must be a floating-point array, not {array.dtype}. Convert it with astype.")
    return array


def widened(x: Any) -> Any:
    """Return 16-bit floats as float32, for an operator whose inner sums and squares would overflow float16."""
    return as_array(x, working_dtype(x.dtype))


def updatable(name: str, x: Any) -> Any:
    """Check and return state that is changed in place.

    A number or a list would be changed in a copy, and the update lost.
    """
    if not isinstance(x, np.ndarray):
        raise TypeError(f"{name} is updated in place, so it must be an array, not {python_type(x).__name__}.")
    array = floating(name, x)
    if not array.writable:
        raise ValueError(f"{name} is updated in place, but is read-only or frozen. Pass a copy of it.")
    return array


def constant(x: Any) -> Any:
    """Return x, with no part in any derivative."""
    return Tracer.holding(ops.apply("stop_gradient", as_array(x).read()))


def class_numbers(name: str, labels: Any, classes: int) -> Value:
    """Return labels as class numbers.

    Checked on every call. Unlike an index, a negative one is a mistake.
    """
    numbers = as_value(labels, INT64)
    message = f"{name} {{}} is out of bounds for {classes} classes"
    current_trace().check((numbers < 0) | (numbers >= classes), numbers, IndexError, message)
    return numbers


def like(x: Any, shape: Shape | None = None) -> Shape:
    """Return strides for a result whose axes are in the order of x's, so that channels-last stays channels-last."""
    return elementwise(x.shape if shape is None else shape, [(x.shape, x.element_strides)])


def spatial_rank(x: Any) -> int:
    if not 3 <= x.ndim <= 5:
        raise ValueError(f"x must have shape (N, C, *spatial) with 1, 2 or 3 spatial axes, but has shape {x.shape}.")
    return x.ndim - 2


def per_axis(name: str, option: Any, rank: int, may_be_symbolic: bool = False) -> Shape:
    """Return a positive int for each spatial axis. Only one that `may_be_symbolic` and comes from a shape is."""

    def size_of(x: Any) -> int:
        is_from_shape = type(x) is Size or (type(x) is Number and x.formula is not None)
        return as_extent(x) if may_be_symbolic and is_from_shape else operator.index(x)

    values = tuple(map(size_of, option)) if np.iterable(option) else (size_of(option),) * rank
    if len(values) != rank or any(value < 1 for value in values):
        raise ValueError(f"{name} must be a positive int, or one for each of the {rank} spatial axes, not {values}.")
    return values


def paddings(padding: Any, extents: Shape, spans: Shape, strides: Shape) -> list[tuple[int, int]]:
    """Return (before, after) for each spatial axis. "same" gives ceil(n / stride) outputs, with any odd cell last."""
    if isinstance(padding, str):
        if padding not in ("same", "valid"):
            raise ValueError(f"padding must be 'same', 'valid', an int or one entry per axis, not {padding!r}.")
        totals = [(n - 1) // step * step + span - n for n, span, step in zip(extents, spans, strides)]
        totals = [total if span >= step else maximum(total, 0) for total, span, step in zip(totals, spans, strides)]
        return [(total // 2, total - total // 2) if padding == "same" else (0, 0) for total in totals]
    entries = list(padding) if np.iterable(padding) else [padding] * len(extents)
    if len(extents) == 1 and len(entries) == 2 and not any(map(np.iterable, entries)):
        entries = [entries]
    pairs: list[Any] = [tuple(map(operator.index, e)) if np.iterable(e) else (operator.index(e),) * 2 for e in entries]
    if len(pairs) != len(extents) or any(len(pair) != 2 or min(pair) < 0 for pair in pairs):
        raise ValueError(
            f"padding needs a non-negative int or (before, after) pair for each of the {len(extents)} spatial axes, "
            f"but is {pairs}."
        )
    return pairs


def window_counts(extents: Shape, spans: Shape, strides: Shape, pairs: list[tuple[int, int]]) -> Shape:
    padded = tuple(extent + sum(pair) for extent, pair in zip(extents, pairs))
    if any(map(operator.lt, padded, spans)):
        raise ValueError(f"a window that spans {spans} does not fit the padded input {padded}. Add padding.")
    return tuple(as_extent((extent - span) // step + 1) for extent, span, step in zip(padded, spans, strides))


def per_channel(name: str, parameter: Any, x: Any, channels: int) -> Any:
    """Return a vector, shaped to broadcast along axis 1."""
    if parameter.shape != (channels,):
        raise ValueError(
            f"{name} must have shape ({channels},), one value per channel, but has shape {parameter.shape}."
        )
    return parameter.reshape(channels, *[1] * (x.ndim - 2))
