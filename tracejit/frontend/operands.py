"""Conversions between what user code holds (tracers, numbers, arrays, lists) and graph values."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from tracejit.frontend.core import strides
from tracejit.frontend.core.extents import are_all_equal
from tracejit.frontend.core.numbers import Number, number_of
from tracejit.frontend.core.opaque import Opaque, opaque_call
from tracejit.frontend.core.poison import refuse_if_poison
from tracejit.frontend.core.trace import current_trace, refuse_opaque
from tracejit.frontend.core.tracer import Tracer
from tracejit.ir import ops
from tracejit.ir.dtypes import DTYPES, is_float, is_inexact, part_dtype
from tracejit.ir.graph import ArrayType, Shape, Value, current_builder, same_shape
from tracejit.ir.ops.rounding import is_unordered
from tracejit.ir.sizes import Size, value_of

WEAK_TYPES = (int, float, complex)


def supported(dtype: Any) -> np.dtype:
    dtype = np.dtype(dtype)
    if dtype not in DTYPES:
        refuse_opaque(
            f"the dtype {dtype} cannot be compiled. Use a native boolean, integer or float dtype of at most 64 bits, "
            "complex64 or complex128."
        )
    return dtype


def converted(value: Value, dtype: np.dtype) -> Value:
    """Cast a value as the user asked, with NumPy's warnings."""
    if value.dtype.kind == "c" and dtype.kind not in "bc":
        source, message = current_builder().source, "Casting complex values to real discards the imaginary part"
        warnings.warn_explicit(message, np.exceptions.ComplexWarning, source.file, source.line)
    return ops.cast(value, dtype)


def python_type(x: Any) -> type:
    """Return the type that `x` would have outside the trace."""
    return x.__class__ if type(x) in (Tracer, Number, Size) else type(x)


def is_weak(x: Any) -> bool:
    """Return whether x is a Python number.

    Python's numbers adapt to the other operand's dtype.
    """
    return (x.python_type if type(x) is Tracer else python_type(x)) in WEAK_TYPES


def traced_within(x: Any) -> list[Any]:
    """Return the tracers and numbers in nested lists, tuples and dicts."""
    if type(x) in (Tracer, Number):
        return [x]
    if isinstance(x, list | tuple | dict):
        return [found for item in (x.values() if isinstance(x, dict) else x) for found in traced_within(item)]
    return []


def specimen(x: Any) -> Any:
    """Return something with the same shape and dtype and no memory, to ask NumPy what it would do.

    Its extents are those of this call. All that is guarded of a symbolic one is whether it is 0, 1 or more.
    """
    if type(x) is Tracer:
        if x.python_type is not np.ndarray:
            return x.python_type(0)
        return np.broadcast_to(x.dtype.type(0), [value_of(n) if n >= 2 else n for n in x.shape])
    if isinstance(x, list | tuple):
        return [specimen(item) for item in x]
    return x.current if type(x) is Number else value_of(x)


def shape_of(x: Any) -> Shape:
    """Return `np.shape(x)`, with its symbolic sizes."""
    return x.shape if type(x) is Tracer else _survey(x)[0] if traced_within(x) else np.shape(specimen(x))


def from_array(array: np.ndarray, copy: bool = True) -> Tracer:
    supported(array.dtype)
    value = ops.constant(array.copy(order="K") if copy else array)
    return Tracer.holding(value, strides.compact(array.shape, [step // array.itemsize for step in array.strides]))


def as_array(x: Any, dtype: Any = None) -> Any:
    """Return x as the tracer of an ndarray, as `np.asarray` would."""
    if type(x) is Tracer:
        if dtype is None or x.dtype == dtype:
            return x if x.python_type is np.ndarray else Tracer.holding(x.read())
        if x.python_type is int:
            require_storable(x, supported(dtype))
        return Tracer.holding(converted(x.read(), supported(dtype)), strides.compact(x.shape, x.element_strides))
    if type(x := number_of(x)) is Number:
        return Tracer.holding(x.as_input(supported(np.asarray(x.current).dtype if dtype is None else dtype)))
    if type(x) is Opaque:
        return as_array(_converted_opaque(x, dtype))
    if not traced_within(x):
        if isinstance(x, np.ndarray) and type(x) is not np.ndarray:
            refuse_if_poison(x)
            refuse_opaque(f"{type(x).__name__} has its own arithmetic, which cannot be compiled. Use a plain ndarray.")
        return from_array(np.asarray(x, dtype))
    shape, found = _survey(x)
    dtype = supported(found if dtype is None else dtype)
    return Tracer.holding(ops.concat([ops.reshape(as_array(item, dtype).read(), (1, *shape[1:])) for item in x], 0))


def _converted_opaque(x: Any, dtype: Any) -> Any:
    """Return the numbers in an opaque object, by a step."""
    refuse_if_poison(array := opaque_call("asarray", np.asarray, x, dtype))
    return array


def as_operand(x: Any) -> Any:
    """Return x as an array, unless it is a number that adapts to the others."""
    return x if is_weak(x) else as_array(x)


def as_mask(where: Any) -> Any:
    """Return a `where=` argument as a mask."""
    if isinstance(where, np.ndarray) and where.dtype != bool:
        raise TypeError(f"Cannot cast array data from {where.dtype} to bool according to the rule 'safe'")
    return as_array(where, bool)


def _survey(x: Any) -> tuple[Shape, np.dtype]:
    if not isinstance(x, list | tuple) or not x:
        sample = np.asarray(specimen(x))
        return x.shape if type(x) is Tracer else sample.shape, sample.dtype
    shapes, dtypes = zip(*map(_survey, x))
    if not are_all_equal(shapes):
        raise ValueError(f"setting an array element with a sequence: the items have shapes {[*dict.fromkeys(shapes)]}")
    return (len(x), *shapes[0]), np.result_type(*set(dtypes))


def as_value(x: Any, dtype: np.dtype, shape: Shape | None = None) -> Value:
    """Return `x` cast and then broadcast."""
    kind = type(x)
    if kind is Tracer:
        value = x.read()
    elif kind in (int, float, bool, complex, Size) or kind is dtype.type:
        return ops.full(x, ArrayType(shape or (), dtype))
    elif kind is Number:
        value = x.as_input(dtype if is_weak(x) else x.current.dtype)
    else:
        value = as_array(x).read()
    if value.dtype is not dtype:
        if kind is Tracer and x.python_type is complex:
            np.array(0j, dtype)  # unlike NumPy's own scalars, Python's complex numbers never become real
        if kind is Tracer and x.python_type is int:
            require_storable(x, dtype)
        value = converted(value, dtype)
    return value if shape is None or same_shape(value.shape, shape) else ops.broadcast(value, shape)


def as_result(value: Value, element_strides: Shape | None = None) -> Any:
    """Return what a NumPy computation returns: an array, or a scalar if there are no axes."""
    if value.shape:
        return Tracer.holding(value, element_strides)
    # A known scalar is immutable, so the real thing can stand in for it, as a size or a dict key too.
    if value.known and not _comes_from_a_sum(value):
        return current_trace().array(value)[()]
    return Tracer.holding(value, (), value.dtype.type)


def _comes_from_a_sum(value: Value) -> bool:
    """Return whether a known scalar is a sum of floats, or is computed from one. Only a kernel may round that."""
    pending, sums = [value], current_trace().known_sums
    for each in pending:
        if (node := each.node) is not None and is_inexact(each.dtype) and each.type.size == 1:
            if each in sums or is_unordered(node):
                sums.add(value)
                return True
            pending += [operand for operand in node.inputs if operand not in pending]
    return False


def require_storable(x: Any, dtype: np.dtype) -> None:
    """Raise if NumPy would refuse to store x.

    A store into a view wraps an array's elements, but rejects a scalar that a signed integer cannot hold.
    """
    if type(x) is not Tracer:
        if isinstance(x, np.generic):
            np.empty(1, dtype)[0] = specimen(x)
        return
    if dtype.kind not in ("iu" if is_weak(x) else "i") or isinstance(x, np.ndarray) or np.can_cast(x.dtype, dtype):
        return
    value, limits, check = ops.widen(ops.cast(x.read(), part_dtype(x.dtype))), np.iinfo(dtype), current_trace().check
    if is_float(value.dtype):
        check(ops.apply("not_equal", value, value), value, ValueError, "cannot convert float NaN to integer")
        outside = (ops.apply("trunc", value) < float(limits.min)) | (value >= float(limits.max + 1))
    elif current_trace().ranges.of(value).lies_in(limits.min, limits.max):
        return
    else:
        own = np.iinfo(x.dtype)
        outside = (value < max(limits.min, own.min)) | (value > min(limits.max, own.max))
    check(outside, value, OverflowError, f"the number is out of bounds for {dtype}")


def assignable(x: Any, dtype: np.dtype, shape: Shape) -> Value:
    """Return the value that `destination[...] = x` stores."""
    if not (is_weak(x) or (type(x) is Tracer and same_shape(x.shape, shape))):
        x = as_array(x, dtype if isinstance(x, list | tuple) else None)
        given = x.shape
        while len(given) > len(shape) and given[0] == 1:
            given = given[1:]
        if len(given) > len(shape) or any(n not in (1, wanted) for n, wanted in zip(given[::-1], shape[::-1])):
            raise ValueError(f"could not broadcast input array from shape {x.shape} into shape {shape}")
        return ops.broadcast(ops.reshape(converted(x.read(), dtype), given), shape)
    return as_value(x, dtype, shape)
