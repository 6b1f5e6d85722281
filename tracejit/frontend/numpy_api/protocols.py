"""Gives tracers and numbers their operators, methods and NumPy's dispatch protocols."""

from __future__ import annotations

import math
import operator
import sys
import weakref
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import numpy as np

from tracejit.errors import TraceError, is_user_file
from tracejit.frontend.core.numbers import Number, compute
from tracejit.frontend.core.trace import current_trace, operation, refuse, run_operation
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.dispatch import are_scalars, attempt, call_library, dispatch
from tracejit.frontend.numpy_api import (
    choosing,
    complex_numbers,
    creation,
    masked_functions,
    products,
    shapes,
    shortcuts,
    statistics,
    subscripts,
    ufuncs,
)
from tracejit.frontend.numpy_api.masks import is_selected
from tracejit.frontend.operands import as_array, as_value, assignable, python_type, require_storable, specimen
from tracejit.frontend.scalars import choices, integers
from tracejit.ir import ops
from tracejit.ir.graph import Value

_ARITHMETIC: dict[str, Any] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "matmul": np.matmul,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
}
_COMPARISONS: dict[str, Any] = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}
_UNARY: dict[str, Any] = {"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert}
_PYTHON_NUMBERS = (bool, int, float, complex)
_AS_FUNCTIONS = (
    "sum prod mean var std max min any all argmax argmin clip round dot take repeat ravel squeeze swapaxes "
    "cumsum cumprod diagonal trace nonzero"
)


def _ufunc_method(ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    if method == "__call__":
        if ufunc.signature is None:
            return masked_functions.call_ufunc(ufunc, *inputs, **kwargs)
        if ufunc is np.matmul:
            return masked_functions.matmul(*inputs, **kwargs)
        return products.vector_product(ufunc, *inputs, **kwargs)
    if method == "reduce":
        return statistics.reduce(ufunc, *inputs, **kwargs)
    if method == "accumulate":
        return statistics.accumulate(ufunc, *inputs, **kwargs)
    if method == "outer":
        left, right = map(as_array, inputs)
        return masked_functions.call_ufunc(ufunc, left[(..., *[None] * right.ndim)], right, **kwargs)
    if method == "at" and ufunc.nin == 2:
        return subscripts.combine_at(ufunc, *inputs)
    refuse(f"`{ufunc.__name__}.{method}` cannot be compiled. Call it outside the function.")


def _array_ufunc(self: Any, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    if choices.Choice in map(type, inputs):
        return NotImplemented
    name, real = ufunc.__name__, ufunc if method == "__call__" else getattr(ufunc, method)
    if real in shortcuts.MAPS and not kwargs and (like := shortcuts.leader(*inputs)) is not None:
        return run_operation(name, shortcuts.arithmetic, ufunc, like, *inputs)
    if not kwargs and are_scalars(inputs):
        return compute(real, *inputs)
    return run_operation(name, attempt, name, partial(_ufunc_method, ufunc, method), real, inputs, kwargs)


def _array_function(self: Any, function: Callable[..., Any], types: Any, args: tuple, kwargs: dict) -> Any:
    return dispatch(function, *args, **kwargs)


def _is_operand(x: Any) -> bool:
    return isinstance(x, np.ndarray | np.generic | int | float | complex | list | tuple | range)


def _python_operator(name: str, ufunc: np.ufunc, *operands: Any) -> Any:
    if all(type(x) is not Tracer and not isinstance(x, np.ndarray) for x in operands):
        function = getattr(operator, f"__{name}__")
        is_constant = are_scalars([x for x in operands if x is not None and type(x) is not str])
        return compute(function, *operands) if is_constant else function(*map(_pinned, operands))
    if name == "matmul" and not any(isinstance(x, np.ndarray | list | tuple) for x in operands):
        return operator.matmul(*map(specimen, operands))  # which raises
    if name == "pow" and type(operands[1]) is int and operands[1] == 2 and isinstance(operands[0], np.ndarray):
        return np.square(operands[0])  # which differs from np.power for booleans
    if name == "pow" and _is_complex_root(*operands):
        return np.sqrt(operands[0])
    if name == "pow" and type(operands[0]) is Tracer and not any(isinstance(x, np.ndarray) for x in operands):
        operands = run_operation("power", ufuncs.as_scalar_power, *operands), operands[1]
    elif name == "pow" and type(operands[1]) is int and operands[1] == -1 and operands[0].dtype.kind == "c":
        return np.reciprocal(operands[0])  # which rounds differently from a quotient
    if all(python_type(x) in _PYTHON_NUMBERS for x in operands):
        return run_operation(ufunc.__name__, _on_python_numbers, name, ufunc, operands)
    return ufunc(*operands)


def _is_complex_root(base: Any, exponent: Any, *_: Any) -> bool:
    """An array's `** 0.5` is its square root, which differs from the complex power at infinities."""
    is_given = type(exponent) is not Tracer and python_type(exponent) is float
    return is_given and isinstance(base, np.ndarray) and base.dtype.kind == "c" and exponent == 0.5


def _on_python_numbers(name: str, ufunc: np.ufunc, operands: tuple) -> Any:
    """Python's own numbers keep Python's types and errors, even when they were computed from arrays."""
    if name != "truediv" and all(python_type(x) in (bool, int) for x in operands):
        return integers.operate(name, ufunc, operands)
    kind = type(getattr(operator, f"__{name}__")(*[python_type(x)(1) for x in operands]))
    result = as_value(ufunc(*operands), np.dtype(kind))
    if name in ("truediv", "floordiv", "mod"):
        divisor = as_value(operands[1], result.dtype)
        current_trace().check(ops.apply("equal", divisor, 0), divisor, ZeroDivisionError, "float division by zero")
    if name == "pow" and kind is complex:
        base, exponent = (as_value(x, result.dtype) for x in operands)
        undefined = ops.apply("equal", base, 0) & ops.apply("not_equal", result, result)
        current_trace().check(undefined, exponent, ZeroDivisionError, "zero to a negative or complex power")
    elif name == "pow":
        _check_python_power(result, *[as_value(x, result.dtype) for x in operands])
    return Tracer.holding(result, (), kind)


def _check_python_power(result: Value, base: Value, exponent: Value) -> None:
    finite = (ops.apply("absolute", base) < math.inf) & (ops.apply("absolute", exponent) < math.inf)
    for wrong, kind, message in (
        (ops.apply("equal", base, 0) & (exponent < 0), ZeroDivisionError, "0.0 cannot be raised to a negative power"),
        (ops.apply("not_equal", result, result), TraceError, "this power is complex, and cannot be compiled."),
        (ops.apply("absolute", result) >= math.inf, OverflowError, "the power is too large for a float"),
    ):
        current_trace().check(finite & wrong, base, kind, message)


def _pinned(x: Any) -> Any:
    return x.pin() if type(x) is Number else x


def _operator(name: str, ufunc: np.ufunc, reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        if hasattr(type(operands[-1]), "outranks_tracers"):
            return NotImplemented
        if type(operands[0]) is Tracer and not all(map(_is_operand, operands)):
            if name in ("eq", "ne"):
                refuse(f"comparing an array with {python_type(operands[1]).__name__} cannot be compiled.")
            return NotImplemented
        repeats = name == "mul" and isinstance(operands[1], list | tuple) and python_type(operands[0]) is not np.ndarray
        if type(operands[0]) is Tracer and (repeats or len(operands) > 2):
            return NotImplemented
        return _python_operator(name, ufunc, *(operands[::-1] if reflected else operands))

    def quick_method(self: Any, other: Any) -> Any:
        if (like := shortcuts.leader(self, other)) is None:
            return method(self, other)
        left, right = (other, self) if reflected else (self, other)
        return run_operation(ufunc.__name__, shortcuts.arithmetic, ufunc, like, left, right)

    return quick_method if ufunc in shortcuts.MAPS else method


def _in_place(ufunc: np.ufunc) -> Callable[..., Any]:
    def method(self: Tracer, other: Any) -> Any:
        if self.python_type is not np.ndarray:
            return NotImplemented
        if type(other) is choices.Choice:
            other = run_operation(ufunc.__name__, choices.operand_of, self, other)
        if ufunc in shortcuts.MAPS and shortcuts.leader(other, self) is self:
            return run_operation(ufunc.__name__, shortcuts.in_place, ufunc, self, other)
        if ufunc is np.power and _is_complex_root(self, other):
            return _array_ufunc(self, np.sqrt, "__call__", self, out=(self,))
        return ufunc(self, other, out=(self,))

    return method


def _install(kind: type, **members: Any) -> None:
    for name, member in members.items():
        setattr(kind, name, member)


for _kind in (Tracer, Number):
    _install(_kind, __array_ufunc__=_array_ufunc, __array_function__=_array_function)
    _install(_kind, __doc__=property(lambda self: specimen(self).__doc__))
    _install(_kind, __reduce__=lambda self: self.__reduce_ex__(2))
    for _name, _ufunc in (_ARITHMETIC | _COMPARISONS | _UNARY).items():
        setattr(_kind, f"__{_name}__", _operator(_name, _ufunc))
    for _name, _ufunc in _ARITHMETIC.items():
        setattr(_kind, f"__r{_name}__", _operator(_name, _ufunc, reflected=True))
for _name, _ufunc in _ARITHMETIC.items():
    setattr(Tracer, f"__i{_name}__", _in_place(_ufunc))


def _concretely(purpose: str, function: Callable[..., Any]) -> Callable[..., Any]:
    return operation(purpose, lambda self, *args: function(self.concrete(purpose), *args))


def _to_array(self: Tracer, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    """Read-only, and the tracer is too while it lives: a write to either would not reach the other."""
    array = np.asarray(self.concrete("code that is not traced"), dtype)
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
    return (self[position] for position in range(self.shape[0]))


def _is_asked_by_user(depth: int = 2) -> bool:
    """The user's code can do with a traced length of a selection. Ours relies on shapes being numbers."""
    return is_user_file(sys._getframe(depth).f_code.co_filename)


def _size(self: Tracer) -> Any:
    if self.selection is not None and _is_asked_by_user():
        return run_operation("size", lambda: reduce(operator.mul, self.selection.traced_shape()))
    return math.prod(self.shape)


def length(x: Any, /) -> Any:
    """`len(x)`, which unlike `__len__` may give a traced integer."""
    return run_operation("len", x.selection.traced_shape)[0] if is_selected(x) else len(x)


def _require_attribute(kind: type, name: str) -> None:
    """A special attribute that the user's code names is refused. NumPy probes for several, and finds none."""
    frame = sys._getframe(2)
    if name.startswith("_") and hasattr(kind, name) and name in frame.f_code.co_names and _is_asked_by_user(3):
        refuse(f"`.{name}` of a traced value cannot be compiled. Use it outside the function.")
    if name.startswith("_") or not hasattr(kind, name):
        raise AttributeError(f"'{kind.__name__}' object has no attribute '{name}'")


def _other_attribute(self: Tracer, name: str) -> Any:
    if name == "shape" and _is_asked_by_user():
        return run_operation("shape", self.selection.traced_shape)
    if name in ("storage", "views", "shape", "element_strides", "writable"):
        run_operation("mask", self.selection.settle, self)
        return getattr(self, name)
    _require_attribute(self.python_type, name)
    if not callable(getattr(self.python_type, name)) or name in ("resize", "setflags", "tofile", "dump"):
        refuse(f"`.{name}` of a traced array cannot be compiled.")
    return partial(run_operation, name, call_library, name, getattr(self.python_type, name), self)


def _set_attribute(self: Tracer, name: str, value: Any) -> None:
    if name in ("real", "imag"):
        return complex_numbers.set_part(self, name, value)
    if name == "flat" and self.python_type is np.ndarray:
        return choosing.Flat(self).__setitem__(slice(None), value)
    refuse(f"assigning to `.{name}` of an array cannot be compiled. Use reshape or astype.")


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: dispatch(function, self, *args, **kwargs)


def _gathered(sizes: tuple) -> Any:
    """Methods take `2, 3` as well as `(2, 3)`."""
    return sizes[0] if len(sizes) == 1 else sizes


def to_float(x: Any) -> Any:
    """`float(x)`, which stays traced."""
    if type(x) is not Tracer or x.known:
        return compute(float, x)
    float(specimen(x))  # which arrays convert depends on NumPy's version
    return Tracer.holding(ops.reshape(as_value(x, np.dtype(float)), ()), (), float)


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
    return (complex_numbers.to_complex if self.dtype.kind == "c" else to_float)(element)


def _get_item(self: Tracer, key: Any) -> Any:
    if self.python_type in _PYTHON_NUMBERS:
        return specimen(self)[key]  # which raises
    return subscripts.getitem(self, choices.as_subscript(key))


def _contains(self: Tracer, item: Any) -> bool:
    return bool((self == item).any()) if self.python_type is np.ndarray else item in specimen(self)


def _part(name: str, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`real`, `imag` or `conjugate`. Those of Python's booleans are integers."""
    return operation(name, lambda self: function(+self if self.python_type is bool else self))


def _put(self: Tracer, indices: Any, values: Any, mode: str = "raise") -> None:
    dispatch(np.put, as_array(self), indices, values, mode)  # a scalar puts into a copy


def _choose(self: Tracer, *options: Any, **keywords: Any) -> Any:
    return dispatch(np.choose, self, *[_gathered(options)] * bool(options), **keywords)


_hash = _concretely("a dict key", hash)


def _set_item(self: Tracer, key: Any, new: Any) -> None:
    new = choices.stored_in(self, new) if type(new) is choices.Choice else new
    subscripts.setitem(self, choices.as_subscript(key), new)


def _to_list(self: Any) -> Any:
    if self.known:
        return np.asarray(run_operation("tolist", self.concrete, "`tolist`")).tolist()
    return [_to_list(row) for row in self] if self.ndim else self.item()


def _fill(self: Tracer, value: Any) -> None:
    if self.python_type is np.ndarray:
        value = choices.stored_in(self, value) if type(value) is choices.Choice else value
        np.empty(0, self.dtype).fill(specimen(value))
        require_storable(value, self.dtype)
        self.write(assignable(value, self.dtype, self.shape))


def _astype(
    self: Tracer, dtype: Any, order: str = "K", casting: str = "unsafe", subok: bool = True, copy: bool = True
) -> Any:
    """The method has more parameters than `np.astype`, and takes them all by name."""
    if (order, casting) == ("K", "unsafe"):
        return dispatch(np.astype, self, dtype, copy=copy)
    return run_operation("astype", creation.astype, self, dtype, order, casting, copy=copy)


def _copy(self: Any, order: str = "C") -> Any:
    if self.selection is not None and self.ndim == 1:
        return np.copy(self)
    return creation.array(self, order=order) if self.python_type is np.ndarray else self


_install(
    Tracer,
    **{name: _method(getattr(np, name)) for name in _AS_FUNCTIONS.split()},
    __getitem__=lambda self, key: run_operation("index", _get_item, self, key),
    __setitem__=lambda self, key, new: run_operation("assign", _set_item, self, key, new),
    __delitem__=lambda self, key: operator.delitem(specimen(self), 0),
    __getattr__=_other_attribute,
    __setattr__=_set_attribute,
    __array__=operation("asarray", _to_array),
    __len__=_length,
    __iter__=_iterate,
    __contains__=_contains,
    __divmod__=lambda self, other: (self // other, self % other),
    __rdivmod__=lambda self, other: (other // self, other % self),
    __float__=_concretely("a conversion to a Python float", float),
    __complex__=_concretely("`complex`", complex),
    __index__=_concretely("a size, slice bound or list index", operator.index),
    __hash__=property(lambda self: None if self.python_type is np.ndarray else partial(_hash, self)),
    __reduce_ex__=_concretely("pickling", lambda array, protocol: array.__reduce_ex__(protocol)),
    __copy__=operation("copy", lambda self: _copy(self, "K")),
    __deepcopy__=operation("copy", lambda self, memo: _copy(self, "K")),
    T=property(lambda self: np.transpose(self) if self.ndim else self),
    mT=property(np.matrix_transpose),
    real=property(_part("real", complex_numbers.real)),
    imag=property(_part("imag", complex_numbers.imag)),
    size=property(_size),
    flags=property(shapes.TracedFlags),
    flat=property(choosing.Flat),
    strides=property(lambda self: tuple(stride * self.dtype.itemsize for stride in self.element_strides)),
    compress=lambda self, condition, *args, **options: dispatch(np.compress, condition, self, *args, **options),
    tolist=_to_list,
    itemsize=property(lambda self: self.dtype.itemsize),
    nbytes=property(lambda self: self.size * self.dtype.itemsize),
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


def _with_pinned(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: function(self.pin(), *args, **kwargs)


def _number_attribute(self: Number, name: str) -> Any:
    _require_attribute(type(self.current), name)
    if name in ("shape", "ndim", "size", "dtype", "itemsize"):
        return getattr(self.current, name)
    if name in ("real", "imag"):
        return compute(operator.attrgetter(name), self)
    if name == "conjugate":
        return partial(compute, operator.methodcaller(name), self)
    if hasattr(Tracer, name) and isinstance(self.current, np.generic):
        return getattr(run_operation(name, as_array, self)[()], name)
    return getattr(self.pin(), name)


def _item_of_number(self: Number, key: Any) -> Any:
    """As in `label[None]`. Only NumPy's scalars can be subscripted."""
    if not isinstance(self.current, np.generic):
        return self.current[key]
    return run_operation("index", as_array, self)[()][key]


def _index_of_number(self: Number) -> int:
    operator.index(self.current)  # a float is rejected, and need not be pinned for that
    return operator.index(self.pin())


_install(
    Number,
    **{f"__{f.__name__}__": _with_pinned(f) for f in (int, float, complex, bytes, hash, str, repr, format)},
    **{f"__{f.__name__}__": (lambda *args, f=f: compute(f, *args)) for f in (bool, round, math.trunc)},
    __getattr__=_number_attribute,
    __index__=_index_of_number,
    __getitem__=_item_of_number,
    __reduce_ex__=_with_pinned(lambda number, protocol: number.__reduce_ex__(protocol)),
    __iter__=None,
    __array__=_with_pinned(lambda number, dtype=None, copy=None: np.asarray(number, dtype)),
    __divmod__=lambda self, other: (self // other, self % other),
    __rdivmod__=lambda self, other: (other // self, other % self),
    __copy__=lambda self: self,
    __deepcopy__=lambda self, memo: self,
)
