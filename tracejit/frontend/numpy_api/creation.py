"""Functions that make arrays. Even an array of zeros is a tracer, since traced values may be put into it."""

from __future__ import annotations

import enum
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tracejit.frontend import records
from tracejit.frontend.core import strides
from tracejit.frontend.core.extents import as_extent, as_shape
from tracejit.frontend.core.registry import Registry
from tracejit.frontend.core.trace import current_trace, refuse
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.dispatch import call_library
from tracejit.frontend.numpy_api.shapes import reshape
from tracejit.frontend.operands import as_array, assignable, python_type, specimen, supported, traced_within
from tracejit.ir import ops
from tracejit.ir.dtypes import is_inexact
from tracejit.ir.graph import INT64, ArrayType, Shape, Value
from tracejit.ir.index import dense_strides

implements = Registry()

_COPY_MODES = {"ALWAYS": True, "NEVER": False, "IF_NEEDED": None}  # the members of `np._CopyMode`


def _ordered(shape: Shape, order: str | None, like: Tracer | None = None) -> Shape:
    if order not in ("C", "F", "A", "K", None):
        raise ValueError(f"order must be one of 'C', 'F', 'A', or 'K' (got {order!r})")
    if like is not None and like.ndim == len(shape):
        if order in ("K", None):
            return strides.compact(shape, like.element_strides)
        if order == "A" and strides.is_only_fortran(like.shape, like.element_strides):
            order = "F"
    return strides.fortran(shape) if order == "F" else dense_strides(shape)


def target(a: Any) -> Any:
    """Return an argument that a function writes into."""
    if type(a) is not Tracer:
        refuse("this writes into an array that NumPy made by itself. Make it with np.zeros, np.empty or np.array.")
    if a.python_type is not np.ndarray:
        raise TypeError(f"the array to write into must be a numpy.ndarray, not {a.python_type.__name__}")
    return a


def copied(source: Any, dtype: np.dtype, shape: Shape) -> Value:
    """Return what `np.copyto` stores.

    Unlike an assignment, np.copyto casts a Python float as it would an array. Only an int must fit.
    """
    return assignable(source if python_type(source) is int else as_array(source), dtype, shape)


def _filled(shape: Any, fill: Any, dtype: Any, order: str | None, like: Tracer | None = None) -> Any:
    shape, dtype = as_shape(shape), supported(dtype)
    np.empty(specimen(shape), dtype)  # untouched pages cost nothing, and an impossible size fails as it does in NumPy
    return Tracer.holding(copied(fill, dtype, shape), _ordered(shape, order, like))


@implements(np.full, creates=True)
def full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Any:
    return _filled(shape, fill_value, np.asarray(specimen(fill_value)).dtype if dtype is None else dtype, order)


@implements(np.full_like, creates=True)
def full_like(a: Any, fill_value: Any, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Any:
    a = as_array(a)
    return _filled(a.shape if shape is None else shape, fill_value, a.dtype if dtype is None else dtype, order, a)


def _uniform(fill: int) -> Callable[..., Any]:
    def implementation(shape: Any, dtype: Any = None, order: str = "C", *, like: Any = None) -> Any:
        if not fill and order == "C" and records.has_separate_fields(np.dtype(dtype)):
            return records.zeroed(as_shape(shape), np.dtype(dtype))
        return _filled(shape, fill, dtype, order)

    return implementation


def _uniform_like(fill: int) -> Callable[..., Any]:
    return lambda a, dtype=None, order="K", *, shape=None: full_like(a, fill, dtype, order, shape=shape)


implements(np.zeros, np.empty, creates=True)(_uniform(0))
implements(np.ones, creates=True)(_uniform(1))
implements(np.ndarray, creates=True)(lambda shape, dtype=None: _filled(shape, 0, dtype, "C"))
implements(np.zeros_like, np.empty_like, creates=True)(_uniform_like(0))
implements(np.ones_like, creates=True)(_uniform_like(1))


@implements(np.array)
def array(object: Any, dtype: Any = None, *, copy: bool | None = True, order: str | None = "K", ndmin: int = 0) -> Any:
    a, copy = as_array(object, dtype), _COPY_MODES[copy.name] if isinstance(copy, enum.Enum) else copy
    wanted = _ordered(a.shape, order, a)
    in_order = order in ("K", "A", None) or all(n == 1 or s == t for n, s, t in zip(a.shape, a.element_strides, wanted))
    if copy or not in_order:
        a = Tracer.holding(a.read(), wanted)
    if copy is False and a is not object:
        raise ValueError("Unable to avoid copy while creating an array as requested.")
    if current_trace().array_classes.get(id(a)) is np.memmap:  # the result is a plain view of it
        a = a[...]
    return reshape(a, (1,) * (ndmin - a.ndim) + a.shape) if ndmin > a.ndim else a


@implements(np.asarray, np.asanyarray)
def asarray(a: Any, dtype: Any = None, order: str | None = None, *, copy: bool | None = None) -> Any:
    return array(a, dtype, copy=copy, order=order)


implements(np.ascontiguousarray)(lambda a, dtype=None: array(a, dtype, copy=None, order="C", ndmin=1))
implements(np.asfortranarray)(lambda a, dtype=None: array(a, dtype, copy=None, order="F", ndmin=1))
implements(np.copy)(lambda a, order="K": array(a, order=order))


@implements(np.astype)
def astype(x: Any, dtype: Any, order: str = "K", casting: Any = "unsafe", *, copy: bool = True) -> Any:
    sample = np.empty(0, x.dtype)
    # An unsafe cast from the real part has the same dtype, and does not warn a second time.
    dtype = (sample.real if casting == "unsafe" else sample).astype(dtype, casting=casting).dtype
    converted = array(x, dtype, copy=True if copy else None, order=order)
    return converted if isinstance(x, np.ndarray) else converted[()]


def convert_scalar(kind: type, x: Any) -> Any:
    """Return `kind(x)` for a scalar type, such as np.float32, and a traced value."""
    converted = as_array(x, kind)
    return converted if converted.ndim else converted[()]


for _code in "?bBhHiIlLqQefdFD":
    implements(np.dtype(_code).type)(partial(convert_scalar, np.dtype(_code).type))


@implements(np.linspace, creates=True)
def linspace(start: Any, stop: Any, num: Any = 50, endpoint: bool = True, *, dtype: Any = None) -> Any:
    num, is_traced = as_extent(num), bool(traced_within([start, stop]))
    intervals = num - bool(endpoint)
    is_usual = intervals >= 1 and is_inexact(np.dtype(dtype))
    # Constant points are computed as symbolic ones are, or what is folded from them would round otherwise.
    if not is_traced and not (is_usual and _are_ordinary(start, stop)):
        return call_library("linspace", np.linspace, start, stop, num, endpoint, dtype=dtype)
    sample = np.linspace(specimen(start), specimen(stop), min(num, 2), endpoint)
    if not is_usual:
        refuse("this form of `linspace` cannot be compiled with traced ends.")
    start, stop = as_array(start, sample.dtype), as_array(stop, sample.dtype)
    counts = Tracer.holding(ops.Iota(ArrayType((num, *[1] * (sample.ndim - 1)), INT64))())
    points = as_array(counts, sample.dtype) * (as_array(stop - start) / intervals) + start
    return as_array(np.where(counts == intervals, stop, points) if endpoint else points, dtype)


def _are_ordinary(start: Any, stop: Any) -> bool:
    """Return whether these are real numbers between which no step overflows or vanishes."""
    are_real = all(type(end) in (int, float, np.float64) for end in (start, stop))
    return are_real and 1e-100 < abs(float(stop) - float(start)) < 1e100
