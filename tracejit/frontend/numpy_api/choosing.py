"""Functions that compare, and that choose each element from several arrays or store into chosen ones."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tracejit.frontend.core.facade import Facade
from tracejit.frontend.core.registry import Registry
from tracejit.frontend.core.trace import called_back, current_trace, operation, refuse
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.numpy_api import creation, indexing, masks, shapes
from tracejit.frontend.numpy_api.matrices import broadcast_arrays, counting
from tracejit.frontend.numpy_api.overlaps import as_assigned
from tracejit.frontend.operands import as_array, as_mask, as_operand, is_weak, specimen
from tracejit.ir import ops
from tracejit.ir.graph import BOOL, INT64

implements = Registry()


def _common_dtype(operands: list[Any]) -> np.dtype:
    return np.result_type(*[specimen(x) if is_weak(x) else x.dtype for x in operands])


def _python_bool(truth: Any) -> Any:
    return Tracer.holding(truth.read(), (), bool) if type(truth) is Tracer else bool(truth)


@implements(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    a, b = as_operand(a), b * 1.0 if is_weak(b) else as_array(b)
    b = b if is_weak(b) else np.astype(b, np.result_type(b.dtype, 1.0), copy=False)
    close = (abs(a - b) <= as_operand(atol) + as_operand(rtol) * abs(b)) & np.isfinite(b) | (a == b)
    return close | (np.isnan(a) & np.isnan(b)) if equal_nan else close


implements(np.allclose)(lambda *args, **options: _python_bool(np.all(isclose(*args, **options))))


@implements(np.array_equal)
def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Any:
    a, b = as_array(a1), as_array(a2)
    if a.shape != b.shape:
        return False
    return _python_bool(np.all((a == b) | (np.isnan(a) & np.isnan(b)) if equal_nan else a == b))


@implements(np.nan_to_num)
def nan_to_num(x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    a = creation.array(x, copy=copy)
    if a.dtype.kind == "c":
        refuse("`nan_to_num` of complex numbers cannot be compiled. Apply it to the real and imaginary parts.")
    if a.dtype.kind == "f":
        largest = np.finfo(a.dtype).max
        low, high = -largest if neginf is None else neginf, largest if posinf is None else posinf
        for wrong, number in [(np.isnan(a), nan), (a == math.inf, high), (a == -math.inf, low)]:
            copyto(a, number, where=wrong)
    return a[()] if a.ndim == 0 else a


implements(np.isposinf)(lambda x: np.isinf(as_array(x)) & ~np.signbit(as_array(x)))
implements(np.isneginf)(lambda x: np.isinf(as_array(x)) & np.signbit(as_array(x)))
implements(np.fix)(lambda x: np.trunc(as_array(x)))


@implements(np.select)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    conditions, choices = [as_array(x) for x in condlist], [as_operand(x) for x in (*choicelist, default)]
    if not conditions or len(conditions) != len(choices) - 1:
        raise ValueError("list of cases must be same length as list of conditions, and not empty")
    if any(condition.dtype != BOOL for condition in conditions):
        raise TypeError("invalid entry in condlist: should be boolean ndarray")
    dtype = _common_dtype(choices)
    *choices, result = (as_array(as_array(x), dtype) for x in choices)
    for condition, choice in zip(conditions[::-1], choices[::-1]):
        result = np.where(condition, choice, result)
    return result


def _in_range(indices: Any, extent: int, mode: str) -> Any:
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"clipmode must be one of 'clip', 'raise', or 'wrap' (got {mode!r})")
    indices = indexing.index_array(indices)
    if indices.dtype.kind not in "biu":
        raise TypeError(f"Cannot cast array data from {indices.dtype} to int64 according to the rule 'safe'")
    indices = as_array(indices, INT64)
    if mode == "raise" or extent == 0:
        return indices
    return as_array(indices % extent if mode == "wrap" else np.clip(indices, 0, extent - 1))


@implements(np.choose)
def choose(a: Any, choices: Any, *, mode: str = "raise") -> Any:
    options = [as_operand(x) for x in choices]
    which, dtype = _in_range(a, len(options), mode), _common_dtype(options)
    value = which.read()
    current_trace().check((value < 0) | (value >= len(options)), value, ValueError, "invalid entry in choice array")
    result = broadcast_arrays(as_array(options[0], dtype), which)[0].copy()
    for number, option in enumerate(options[1:], 1):
        result = np.where(which == number, as_array(option, dtype), result)
    return result[()]


@implements(np.take)
def take(a: Any, indices: Any, axis: Any = None, *, mode: str = "raise") -> Any:
    a = shapes.flatten(a) if axis is None else as_array(a)
    axis = normalize_axis_index(axis or 0, a.ndim)
    taken = shapes.along(a, axis, _in_range(indices, a.shape[axis], mode))
    return Tracer.holding(taken.read()) if taken.ndim else taken


def _along_axis(a: Any, indices: Any, axis: Any) -> tuple:
    indices = as_array(indices)
    if a.ndim != indices.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    if indices.dtype.kind not in "iu":
        raise IndexError("`indices` must be an integer array")
    key = list(np.ix_(*map(counting, a.shape)))
    key[normalize_axis_index(axis or 0, a.ndim)] = indices
    return tuple(key)


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    a = shapes.flatten(arr) if axis is None else as_array(arr)
    return a[_along_axis(a, indices, axis)]


@implements(np.put_along_axis)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> None:
    a = _flat_view(creation.target(arr)) if axis is None else creation.target(arr)
    a[_along_axis(a, indices, axis)] = values


@implements(np.copyto)
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    sample = specimen(src) if is_weak(src) else np.empty(0, as_array(src).dtype)
    np.copyto(np.empty(0, creation.target(dst).dtype), sample, casting)
    if masks.is_selected(dst) and masks.shared([dst, src, where]):
        dst, src, where = map(masks.unselected, (dst, src, where))
    value = creation.copied(as_assigned(dst, src) if where is True else src, dst.dtype, dst.shape)
    dst.write(value, None if where is True else shapes.broadcast_to(as_mask(where), dst.shape).read())


def _cycled(values: Any, dtype: np.dtype, count: int) -> Any:
    """Return the values flat, and repeated or cut to `count` elements. None if there is nothing to repeat."""
    flat = shapes.flatten(as_array(values, dtype))
    if flat.size <= 1:
        return np.broadcast_to(flat, count) if flat.size else None
    return np.tile(flat, -(-count // flat.size))[:count]


@implements(np.resize)
def resize(a: Any, new_shape: Any) -> Any:
    a, shape = as_array(a), shapes.as_shape(new_shape)
    resized = creation.full(shape, 0, a.dtype)
    resized.flat[:] = a
    return resized


def _mask_for(a: Any, mask: Any) -> Any:
    mask = as_array(mask, BOOL)
    if mask.size != creation.target(a).size:
        raise ValueError("mask and data must be the same size")
    return shapes.reshape(mask, a.shape)


@implements(np.putmask)
def putmask(a: Any, mask: Any, values: Any) -> None:
    mask = _mask_for(a, mask)
    if isinstance(values, np.ndarray) and not np.can_cast(values.dtype, a.dtype):
        raise TypeError(f"Cannot cast array data from {values.dtype} to {a.dtype} according to the rule 'safe'")
    if (cycled := _cycled(values, a.dtype, a.size)) is not None:
        copyto(a, shapes.reshape(cycled, a.shape), where=mask)


@implements(np.place)
def place(arr: Any, mask: Any, vals: Any) -> None:
    mask, values = _mask_for(arr, mask), shapes.flatten(as_array(vals, arr.dtype))
    if not (arr.size and values.size) or (isinstance(vals, np.ndarray) and not np.can_cast(vals.dtype, arr.dtype)):
        refuse("this form of `place` cannot be compiled. Assign to arr[mask].")
    iterations = Tracer.holding(masks.ranks(mask.read())) % values.size
    copyto(arr, shapes.reshape(values[iterations], arr.shape), where=mask)


@implements(np.put)
def put(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    creation.target(a).flat[shapes.flatten(_in_range(ind, a.size, mode))] = v


def _flat_view(a: Any) -> Any:
    """Return a flat view of an array.

    Unlike `ravel`, it writes through whatever the strides.
    """
    return a if a.ndim == 1 else a.viewed(ops.Reshape((a.size,)), (a.size,), (1,))


class Flat(Facade):
    """The stand-in for `a.flat`. Like NumPy's, it is its own iterator, and a subscript rewinds it."""

    __slots__ = ("_base", "_index", "_view")
    _what, _kind = "`.flat`", np.flatiter
    base, index = property(lambda self: self._base), property(lambda self: self._index)

    def __init__(self, base: Any) -> None:
        self._base, self._index, self._view = base, 0, _flat_view(base)

    def __len__(self) -> int:
        return self.base.size

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if self.index >= len(self):
            raise StopIteration
        self._index += 1
        return self._view[self.index - 1]

    def _get(self, key: Any) -> Any:
        self._index = 0
        return self._view[key].copy()

    def _set(self, key: Any, new: Any) -> None:
        self._index = 0
        if not np.ndim(specimen(new)) or indexing.is_integer(key):
            self._view[key] = new
        elif (cycled := _cycled(new, self.base.dtype, (old := self._view[key]).size)) is not None:
            self._view[key] = shapes.reshape(cycled, old.shape)

    __getitem__, __setitem__ = operation("index", _get), operation("assign", _set)

    def copy(self) -> Any:
        return self[:]

    def _needs_ravel(self, *_: Any, **__: Any) -> Any:
        refuse("this use of `.flat` cannot be compiled. Use ravel.")

    __array__ = __array_ufunc__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _needs_ravel
    __hash__ = None  # type: ignore[assignment]


@implements(np.ndenumerate)
def ndenumerate(arr: Any) -> Iterator[tuple[tuple[int, ...], Any]]:
    a = as_array(arr)
    return ((position, a[position]) for position in np.ndindex(a.shape))


@implements(np.apply_along_axis)
def apply_along_axis(func1d: Callable[..., Any], axis: Any, arr: Any, *args: Any, **kwargs: Any) -> Any:
    a = as_array(arr)
    axis = normalize_axis_index(operator.index(axis), a.ndim)
    lines, results = np.moveaxis(a, axis, -1), None
    for position in np.ndindex(lines.shape[:-1]):
        result = called_back(lambda key: as_array(func1d(lines[key], *args, **kwargs)), (*position, ...))
        results = creation.full(lines.shape[:-1] + result.shape, 0, result.dtype) if results is None else results
        called_back(operator.setitem, results, position, result)
    if results is None:
        raise ValueError("Cannot apply_along_axis when any iteration dimensions are 0")
    return np.moveaxis(results, range(a.ndim - 1, results.ndim), range(axis, axis + results.ndim - a.ndim + 1))


@implements(np.piecewise)
def piecewise(x: Any, condlist: Any, funclist: Any, *args: Any, **kw: Any) -> Any:
    a = as_array(x)
    conditions = as_array(condlist, BOOL)
    conditions = conditions[None] if conditions.shape == a.shape else conditions
    if a.ndim == 0 or conditions.shape[1:] != a.shape:
        refuse("`piecewise` compiles only with conditions in the shape of its array.")
    if len(funclist) - len(conditions) not in (0, 1):
        raise ValueError(f"with {len(conditions)} condition(s), as many functions or one more are expected")
    result = np.zeros_like(a)
    for condition, piece in zip([*conditions, ~np.any(conditions, 0)], funclist):
        if callable(piece):
            piece = _piece(piece, a[condition], *args, **kw)
        result[condition] = piece
    return result


def _piece(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Trace one piece of `np.piecewise`.

    NumPy skips a function that no element is left for, so one that has effects cannot be traced for all inputs.
    """
    environment = current_trace().environment
    before, effects = environment.snapshot([function]), environment.effect_count()
    result = called_back(function, *args, **kwargs)
    if effects != environment.effect_count() or not before.is_same_as(environment.snapshot([function])):
        refuse("`piecewise` cannot be compiled with a function that has effects. Select with np.where.")
    return result
