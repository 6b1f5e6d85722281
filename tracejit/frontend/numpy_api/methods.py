"""The methods and attributes of traced arrays and numbers."""

from __future__ import annotations

import math
import operator
import sys
import weakref
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import numpy as np

from tracejit.errors import is_user_file
from tracejit.frontend.core.host_values import size_of_value
from tracejit.frontend.core.hot_loops import FEWEST_ROLLED
from tracejit.frontend.core.interfaces import SpecialMethods
from tracejit.frontend.core.numbers import Number, compute, number_of, with_numbers
from tracejit.frontend.core.opaque import Opaque, opaque_call
from tracejit.frontend.core.poison import contents_of, is_list_stand_in
from tracejit.frontend.core.trace import current_trace, operation, refuse, run_operation
from tracejit.frontend.core.tracer import Tracer, reads_sizes
from tracejit.frontend.dispatch import call_library, dispatch
from tracejit.frontend.numpy_api import (
    choosing,
    complex_numbers,
    conversions,
    creation,
    lengths,
    record_arrays,
    shapes,
    subscripts,
)
from tracejit.frontend.numpy_api.array_api import STANDARD_ATTRIBUTES
from tracejit.frontend.numpy_api.operators import IN_PLACE_OPERATORS, OPERATORS, PYTHON_NUMBERS
from tracejit.frontend.numpy_api.padded import is_padded
from tracejit.frontend.operands import as_array, assignable, require_storable, specimen
from tracejit.frontend.records import RecordArray
from tracejit.frontend.scalars import choices, integers

_AS_FUNCTIONS = (
    "sum prod mean var std max min any all argmax argmin clip round dot take repeat ravel squeeze swapaxes "
    "cumsum cumprod diagonal trace nonzero"
)


def _concretely(purpose: str, function: Callable[..., Any]) -> Callable[..., Any]:
    return operation(purpose, lambda self, *args: function(self.concrete(purpose), *args))


def _to_array(self: Tracer, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    """Return a real array for a tracer.

    Read-only, and the tracer is too while it lives: a write to either would not reach the other.
    """
    array = np.asarray(self.concrete("the library's own code"), dtype)
    if not copy:
        array.flags.writeable = False
        self.storage.untracked_views.append(weakref.ref(array))
    return array


def _length(self: Tracer) -> int:
    if not self.shape:
        raise TypeError("len() of unsized object")
    return self.shape[0]


def _iterate(self: Any) -> Iterator[Any]:
    if not self.shape:
        raise TypeError("iteration over a 0-d array")
    if type(self.shape[0]) is not int or self.shape[0] >= FEWEST_ROLLED:
        current_trace().loops.notice(over_arrays=True)
    return (self[position] for position in range(self.shape[0]))


def _is_asked_by_user(depth: int = 3) -> bool:
    """Return whether user code is reading the attribute. It can do with a traced length, where ours needs a number."""
    return is_user_file(sys._getframe(depth).f_code.co_filename)


def _size(self: Tracer) -> Any:
    if _is_asked_by_user():
        return run_operation("size", lambda: reduce(operator.mul, with_numbers(self.selection.traced_shape())))
    return math.prod(self.shape) if reads_sizes(sys._getframe(2), "size") else number_of(math.prod(self.shape))


def length(x: Any, /) -> Any:
    """Return `len(x)`, which unlike `__len__` may give a traced integer."""
    if type(x) is Opaque:
        return opaque_call("len", len, x)
    if is_list_stand_in(x):
        return run_operation("len", contents_of(x).traced_length)
    if type(x) is RecordArray and not contents_of(x).is_scalar:
        x = contents_of(x).outline
    if type(x) is Tracer and x.selection is not None:
        return number_of(run_operation("len", x.selection.traced_shape)[0])
    return number_of(_length(x)) if type(x) is Tracer else len(x)


def _require_attribute(kind: type, name: str) -> None:
    """Refuse an attribute that the stand-in lacks.

    A special attribute that the user's code names is refused. NumPy probes for several, and finds none.
    """
    frame = sys._getframe(3)
    if name.startswith("_") and hasattr(kind, name) and name in frame.f_code.co_names and _is_asked_by_user(4):
        refuse(f"`.{name}` of a traced value cannot be compiled. Use it outside the function.")
    if name.startswith("_") or not hasattr(kind, name):
        raise AttributeError(f"'{kind.__name__}' object has no attribute '{name}'")


def _array_attribute(self: Tracer, name: str) -> Any:
    if name in STANDARD_ATTRIBUTES:
        getattr(self.python_type, name)  # Python's own numbers lack them
    if name in ARRAY_ATTRIBUTES:
        return ARRAY_ATTRIBUTES[name].__get__(self)
    if name == "shape":
        if self.selection is not None and _is_asked_by_user():
            return with_numbers(run_operation("shape", self.selection.traced_shape))
        return self.extents if reads_sizes(sys._getframe(2), name) else with_numbers(self.extents)
    if name in ("storage", "views", "extents", "element_strides", "writable"):
        run_operation("mask", self.selection.settle, self)
        return getattr(self, name)
    _require_attribute(self.python_type, name)
    if not callable(getattr(self.python_type, name)) or name in ("resize", "setflags", "tofile", "dump"):
        refuse(f"`.{name}` of a traced array cannot be compiled.")
    if name == "view":
        return partial(run_operation, name, record_arrays.view, self)
    method = getattr(self.python_type, name)
    is_bound = hasattr(method, "__self__")  # a class method, such as `fromhex`
    return partial(run_operation, name, call_library, name, method, *([] if is_bound else [self]))


def _set_attribute(self: Tracer, name: str, value: Any) -> None:
    if name in ("real", "imag"):
        return complex_numbers.set_part(self, name, value)
    if name == "flat" and self.python_type is np.ndarray:
        return choosing.Flat(self).__setitem__(slice(None), value)
    refuse(f"assigning to `.{name}` of an array cannot be compiled. Use reshape or astype.")


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: dispatch(function, self, *args, **kwargs)


def _gathered(sizes: tuple) -> Any:
    """Return a method's sizes as one tuple.

    Methods take `2, 3` as well as `(2, 3)`.
    """
    return sizes[0] if len(sizes) == 1 else sizes


def _item(self: Any, *position: Any) -> Any:
    specimen(self).item(*position)
    if self.known:
        return self.concrete("`item`").item(*position)
    key = _gathered(position) if position else 0
    element = self[key] if type(key) is tuple else shapes.flatten(self)[key]
    if self.dtype.kind == "b":
        return Tracer.holding(element.read(), (), bool)
    if self.dtype.kind in "iu":
        return integers.to_integer(element, int, "trunc")
    return (complex_numbers.to_complex if self.dtype.kind == "c" else conversions.to_float)(element)


def _get_item(self: Tracer, key: Any) -> Any:
    if self.python_type in PYTHON_NUMBERS:
        return specimen(self)[key]  # which raises
    return subscripts.getitem(self, choices.as_subscript(key))


def _contains(self: Tracer, item: Any) -> bool:
    return bool((self == item).any()) if self.python_type is np.ndarray else item in specimen(self)


def _part(name: str, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Return the method for `real`, `imag` or `conjugate`. Those of Python's booleans are integers."""
    return operation(name, lambda self: function(+self if self.python_type is bool else self))


def _put(self: Tracer, indices: Any, values: Any, mode: str = "raise") -> None:
    dispatch(np.put, as_array(self), indices, values, mode)  # a scalar puts into a copy


def _choose(self: Tracer, *options: Any, **keywords: Any) -> Any:
    return dispatch(np.choose, self, *[_gathered(options)] * bool(options), **keywords)


def _as_size(self: Tracer) -> int:
    is_index = self.selection is None and not self.shape and self.dtype.kind in "iu"
    return size_of_value(current_trace(), self.read()) if is_index else operator.index(self)


_hash = _concretely("a dict key", hash)


def _set_item(self: Tracer, key: Any, new: Any) -> None:
    new = choices.stored_in(self, new) if type(new) is choices.Choice else new
    subscripts.setitem(self, choices.as_subscript(key), new)


def _to_list(self: Any) -> Any:
    if self.make_known():
        return np.asarray(run_operation("tolist", self.concrete, "`tolist`")).tolist()
    return [_to_list(row) for row in self] if self.ndim else self.item()


def _fill(self: Tracer, value: Any) -> None:
    if self.python_type is np.ndarray:
        value = choices.stored_in(self, value) if type(value) is choices.Choice else value
        np.empty(0, self.dtype).fill(specimen(value))
        require_storable(value, self.dtype)
        subscripts.setitem(self, ..., Tracer.holding(assignable(value, self.dtype, ())))


def _astype(
    self: Tracer, dtype: Any, order: str = "K", casting: str = "unsafe", subok: bool = True, copy: bool = True
) -> Any:
    """Trace the method `astype`.

    The method has more parameters than `np.astype`, and takes them all by name.
    """
    if (order, casting) == ("K", "unsafe"):
        return dispatch(np.astype, self, dtype, copy=copy)
    return run_operation("astype", creation.astype, self, dtype, order, casting, copy=copy)


def _copy(self: Any, order: str = "C") -> Any:
    if self.selection is not None and self.ndim == 1:
        return np.copy(self)
    if is_padded(self):
        return dispatch(np.array, self, copy=True, order=order)
    return creation.array(self, order=order) if self.python_type is np.ndarray else self


ARRAY_ATTRIBUTES: dict[str, Any] = dict(
    **STANDARD_ATTRIBUTES,
    **{name: _method(getattr(np, name)) for name in _AS_FUNCTIONS.split()},
    T=property(lambda self: np.transpose(self) if self.ndim else self),
    mT=property(np.matrix_transpose),
    real=property(_part("real", complex_numbers.real)),
    imag=property(_part("imag", complex_numbers.imag)),
    flags=property(shapes.TracedFlags),
    flat=property(choosing.Flat),
    strides=property(lambda self: tuple(number_of(stride * self.dtype.itemsize) for stride in self.element_strides)),
    compress=lambda self, condition, *args, **options: dispatch(np.compress, condition, self, *args, **options),
    tolist=_to_list,
    itemsize=property(lambda self: self.dtype.itemsize),
    nbytes=property(lambda self: number_of(self.size * self.dtype.itemsize)),
    reshape=lambda self, *shape, **options: dispatch(np.reshape, self, _gathered(shape), **options),
    transpose=lambda self, *axes: dispatch(np.transpose, self, _gathered(axes) if axes else None),
    astype=_astype,
    put=_put,
    choose=_choose,
    flatten=operation("flatten", shapes.flatten),
    copy=operation("copy", _copy),
    **dict.fromkeys(("conj", "conjugate"), _part("conjugate", complex_numbers.conjugated)),
    item=operation("item", _item),
    fill=operation("fill", _fill),
)

ARRAY_METHODS: SpecialMethods = {
    **OPERATORS,
    **IN_PLACE_OPERATORS,
    **conversions.SPECIAL_METHODS,
    "getitem": lambda self, key: run_operation("index", _get_item, self, key),
    "setitem": lambda self, key, new: run_operation("assign", _set_item, self, key, new),
    "delitem": lambda self, key: operator.delitem(specimen(self), 0),
    "getattr": _array_attribute,
    "setattr": _set_attribute,
    "array": operation("asarray", _to_array),
    "len": _length,
    "size": _size,
    "iter": _iterate,
    "contains": _contains,
    "float": _concretely("a conversion to a Python float", float),
    "complex": _concretely("`complex`", complex),
    "index": _concretely("a size, slice bound or list index", operator.index),
    "as_size": _as_size,
    "hash": lambda self: None if self.python_type is np.ndarray else partial(_hash, self),
    "doc": lambda self: specimen(self).__doc__,
    "reduce_ex": _concretely("pickling", lambda array, protocol: array.__reduce_ex__(protocol)),
    "copy": operation("copy", lambda self: _copy(self, "K")),
    "deepcopy": operation("copy", lambda self, memo: _copy(self, "K")),
}


def _with_pinned(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: function(self.pin(), *args, **kwargs)


def _number_attribute(self: Number, name: str) -> Any:
    if name in STANDARD_ATTRIBUTES and hasattr(self.current, name):
        return STANDARD_ATTRIBUTES[name].__get__(self)
    _require_attribute(type(self.current), name)
    if name in ("shape", "ndim", "size", "dtype", "itemsize"):
        return getattr(self.current, name)
    if name in ("real", "imag"):
        return compute(operator.attrgetter(name), self)
    if name == "conjugate":
        return partial(compute, operator.methodcaller(name), self)
    if (name in ARRAY_ATTRIBUTES or hasattr(Tracer, name)) and isinstance(self.current, np.generic):
        return getattr(run_operation(name, as_array, self)[()], name)
    return getattr(self.pin(), name)


def _item_of_number(self: Number, key: Any) -> Any:
    """Index a scalar, as in `label[None]`. Only NumPy's scalars can be subscripted."""
    if not isinstance(self.current, np.generic):
        return self.current[key]
    return run_operation("index", as_array, self)[()][key]


def _index_of_number(self: Number) -> int:
    operator.index(self.current)  # a float is rejected, and need not be pinned for that
    return operator.index(self.pin())


NUMBER_METHODS: SpecialMethods = {
    **OPERATORS,
    **{function.__name__: _with_pinned(function) for function in (int, float, complex, bytes, hash)},
    **{function.__name__: partial(compute, function) for function in (bool, round, math.trunc)},
    "getattr": _number_attribute,
    "in_program": partial(run_operation, "size", lengths.compute_in_program),
    "index": _index_of_number,
    "getitem": _item_of_number,
    "doc": lambda self: self.current.__doc__,
    "reduce_ex": _with_pinned(lambda number, protocol: number.__reduce_ex__(protocol)),
    "array": _with_pinned(lambda number, dtype=None, copy=None: np.asarray(number, dtype)),
    "copy": lambda self: self,
    "deepcopy": lambda self, memo: self,
}
