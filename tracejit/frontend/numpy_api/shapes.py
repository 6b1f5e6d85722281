"""Functions that give a view where NumPy gives one, and the questions about shape."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tracejit.frontend.core import strides
from tracejit.frontend.core.extents import as_extent, as_shape, as_size
from tracejit.frontend.core.facade import Facade
from tracejit.frontend.core.numbers import number_of, with_numbers
from tracejit.frontend.core.registry import Registry
from tracejit.frontend.core.trace import current_trace, refuse
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.numpy_api.masks import is_selected
from tracejit.frontend.operands import as_array, shape_of, specimen
from tracejit.ir import ops
from tracejit.ir.graph import Shape
from tracejit.ir.sizes import Size, minimum

implements = Registry()


def _completed(a: Tracer, shape: Shape) -> Shape:
    """Return the shape that a reshape gives, with its -1 worked out."""
    if Size not in map(type, (*a.shape, *shape)):
        return specimen(a).reshape(shape).shape
    given = [extent for extent in shape if extent >= 0]
    if len(given) == len(shape) - 1 and 0 not in given:
        missing = as_extent(a.size // math.prod(given))
        shape = tuple(missing if extent < 0 else extent for extent in shape)
    if any(extent < 0 for extent in shape) or math.prod(shape) != a.size:
        raise ValueError(f"cannot reshape array of size {a.size} into shape {shape}")
    return shape


def _is_fortran(a: Tracer, order: str) -> bool:
    if order not in ("C", "F", "A", None):
        refuse(f"order={order!r} cannot be compiled here. Use 'C' or 'F'.")
    return order == "F" or (order == "A" and strides.is_only_fortran(a.shape, a.element_strides))


@implements(np.reshape)
def reshape(a: Any, shape: Any, order: str = "C", *, copy: bool | None = None) -> Any:
    if isinstance(a, np.generic) and not as_shape(shape):
        return a
    a = as_array(a)
    shape = _completed(a, as_shape(shape))
    if _is_fortran(a, order):
        return transpose(reshape(transpose(a), shape[::-1], copy=copy))
    if copy or (new_strides := strides.reshaped(a.shape, a.element_strides, shape)) is None:
        if copy is not None and not copy:
            raise ValueError("Unable to avoid creating a copy while reshaping.")
        return Tracer.holding(ops.reshape(a.read(), shape))
    return a.viewed(a.part.with_unit_axes(shape) or ops.Reshape(shape), shape, new_strides)


def _in_order(a: Tracer, order: str) -> Any:
    """Return an array transposed, so that C's order reads it in `order`."""
    if order == "K" and all(stride or extent == 1 for extent, stride in zip(a.shape, a.element_strides)):
        return transpose(a, sorted(range(a.ndim), key=lambda axis: -abs(a.element_strides[axis])))
    return transpose(a) if _is_fortran(a, order) else a


def flatten(a: Any, order: str = "C") -> Any:
    a = as_array(a)
    if is_selected(a) and a.ndim == 1:
        return np.copy(a)
    return Tracer.holding(ops.reshape(_in_order(a, order).read(), (a.size,)))


@implements(np.ravel)
def ravel(a: Any, order: str = "C") -> Any:
    a = as_array(a)
    if is_selected(a) and a.ndim == 1 and a.selection.owner is None:
        return a[:]
    a = _in_order(a, order)
    return reshape(a, a.size) if strides.is_contiguous(a.shape, a.element_strides) else flatten(a)


@implements(np.transpose)
def transpose(a: Any, axes: Any = None) -> Any:
    if isinstance(a, np.generic) and not axes:
        return a
    a = as_array(a)
    order = tuple(reversed(range(a.ndim))) if axes is None else normalize_axis_tuple(axes, a.ndim)
    if len(order) != a.ndim:
        raise ValueError(f"axes {order} don't match an array of shape {a.shape}")
    return a.viewed(a.part.transposed(order), ops.permute(a.shape, order), ops.permute(a.element_strides, order))


def _as_transpose(function: Callable[..., np.ndarray]) -> Callable[..., Any]:
    """Return the traced form of a function that only permutes axes.

    NumPy works out the order of the axes, on an empty array whose extents are their numbers.
    """

    def implementation(a: Any, *args: Any, **kwargs: Any) -> Any:
        return transpose(a, function(np.empty(range(np.ndim(specimen(a))), bool), *args, **kwargs).shape)

    return implementation


def _as_reshape(function: Callable[..., np.ndarray]) -> Callable[..., Any]:
    def implementation(a: Any, *args: Any, **kwargs: Any) -> Any:
        result = function(sample := specimen(a), *args, **kwargs)
        kept = (extent for extent in shape_of(a) if extent != 1)
        shape = [1 if extent == 1 else next(kept) for extent in result.shape]
        return a if result is sample and type(a) is Tracer else reshape(a, shape)

    return implementation


def _each(function: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda *arrays: function(*arrays) if len(arrays) == 1 else tuple(map(function, arrays))


def _asked_of_specimen(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(*map(specimen, args), **{k: specimen(v) for k, v in kwargs.items()})


_function: Any
for _function in (np.swapaxes, np.moveaxis, np.rollaxis, np.matrix_transpose, np.linalg.matrix_transpose):
    implements(_function)(_as_transpose(_function))
for _function in (np.squeeze, np.expand_dims):
    implements(_function)(_as_reshape(_function))
for _function in (np.atleast_1d, np.atleast_2d, np.atleast_3d):
    implements(_function)(_each(_as_reshape(_function)))
for _function in (np.ndim, np.isscalar, np.iterable, np.iscomplexobj, np.isrealobj):
    implements(_function)(_asked_of_specimen(_function))
for _function in (np.result_type, np.can_cast, np.finfo, np.iinfo):
    implements(_function)(_asked_of_specimen(_function))


implements(np.shape)(lambda a: with_numbers(shape_of(a)))


@implements(np.size)
def size(a: Any, axis: Any = None) -> Any:
    np.size(specimen(a), specimen(axis))  # for its errors
    shape = shape_of(a)
    return number_of(math.prod(shape if axis is None else ops.permute(shape, normalize_axis_tuple(axis, len(shape)))))


@implements(np.broadcast_to)
def broadcast_to(array: Any, shape: Any) -> Any:
    a = as_array(array)
    np.broadcast_to(specimen(a), specimen(shape := as_shape(shape)))  # for its errors
    a = reshape(a, (1,) * (len(shape) - a.ndim) + a.shape)
    ops.broadcast_shapes(a.shape, shape)  # for its guards
    stretched = tuple(stride * (extent != 1) for extent, stride in zip(a.shape, a.element_strides))
    return a.viewed(ops.Broadcast(shape), shape, stretched)


@implements(np.flip)
def flip(m: Any, axis: Any = None) -> Any:
    a = as_array(m)
    axes = range(a.ndim) if axis is None else normalize_axis_tuple(axis, a.ndim)
    return a[tuple(slice(None, None, -1 if other in axes else 1) for other in range(a.ndim))]


implements(np.flipud)(lambda m: flip(m, 0))
implements(np.fliplr)(lambda m: flip(m, 1))


class TracedFlags(Facade):
    """The stand-in for `a.flags`, as far as they follow from the strides or tell whether it may be written."""

    __slots__ = ("_a",)
    _what, _kind = "an array's flags", type(np.empty(0).flags)
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, a: Tracer) -> None:
        self._a = a

    def _attribute(self, name: str) -> bool:
        if name in ("writeable", "w"):
            trace = current_trace()
            for key, array in trace.environment.arrays.items():  # it may have the flag from any of them
                trace.guard_function.require(f"{key}.flags.writeable is {array.writable}", "the flags of {} change")
            return self._a.writable and self._a.python_type is np.ndarray
        if name not in ("contiguous", "c_contiguous", "f_contiguous", "fortran", "c", "f"):
            refuse(f"the flag `{name}` of an array cannot be compiled.")
        step = -1 if name.startswith("f") else 1
        return strides.is_contiguous(self._a.shape[::step], self._a.element_strides[::step])

    def __getitem__(self, name: str) -> bool:
        return self._attribute(str(name).lower())

    def __eq__(self, *_: Any) -> NoReturn:
        self._refuse()

    __setitem__ = __eq__


def along(a: Any, axis: int, key: Any) -> Any:
    return a[(slice(None),) * axis + (key,)]


@implements(np.array_split)
def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    a = as_array(ary)
    axis = normalize_axis_index(axis, a.ndim)
    if np.iterable(indices_or_sections):
        cuts = [*map(as_size, indices_or_sections)]
    elif (count := operator.index(indices_or_sections)) > 0:
        each, extra = divmod(a.shape[axis], count)
        extra = 0 if extra == 0 else extra
        cuts = [number * each + minimum(number, extra) for number in range(1, count)]
    else:
        raise ValueError("number sections must be larger than 0.")
    return [along(a, axis, slice(start, stop)) for start, stop in zip([0, *cuts], [*cuts, None])]


@implements(np.split)
def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    a = as_array(ary)
    if not np.iterable(indices_or_sections) and a.shape[axis] % indices_or_sections:
        raise ValueError(f"array split does not result in an equal division: {a.shape[axis]} by {indices_or_sections}")
    return array_split(a, indices_or_sections, axis)
