"""Python's operators and NumPy's dispatch protocols, on tracers and numbers."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tracejit.errors import TraceError
from tracejit.frontend.core.interfaces import SpecialMethods
from tracejit.frontend.core.numbers import Number, compute, with_numbers
from tracejit.frontend.core.opaque import Opaque
from tracejit.frontend.core.trace import current_trace, refuse, refuse_opaque, run_operation
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.dispatch import are_scalars, attempt, dispatch
from tracejit.frontend.numpy_api import (
    padded_functions,
    products,
    shortcuts,
    statistics,
    subscripts,
    ufuncs,
)
from tracejit.frontend.operands import as_array, as_value, python_type, specimen
from tracejit.frontend.scalars import choices, integers
from tracejit.ir import ops
from tracejit.ir.graph import Value
from tracejit.ir.sizes import Size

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
PYTHON_NUMBERS = (bool, int, float, complex)


def _ufunc_method(ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    if method == "__call__":
        if ufunc.signature is None:
            return padded_functions.call_ufunc(ufunc, *inputs, **kwargs)
        if ufunc is np.matmul:
            return padded_functions.matmul(*inputs, **kwargs)
        return products.vector_product(ufunc, *inputs, **kwargs)
    if method == "reduce":
        return statistics.reduce(ufunc, *inputs, **kwargs)
    if method == "accumulate":
        return statistics.accumulate(ufunc, *inputs, **kwargs)
    if method == "outer":
        left, right = map(as_array, inputs)
        return padded_functions.call_ufunc(ufunc, left[(..., *[None] * right.ndim)], right, **kwargs)
    if method == "at" and ufunc.nin == 2:
        return subscripts.combine_at(ufunc, *inputs)
    refuse(f"`{ufunc.__name__}.{method}` cannot be compiled. Call it outside the function.")


def _array_ufunc(self: Any, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    if choices.Choice in map(type, inputs) or Opaque in map(type, inputs):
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
    if name == "pow":
        operands = operands[0], ufuncs.settled_exponent(*operands)
    if name == "pow" and type(operands[1]) is int and operands[1] == 2 and isinstance(operands[0], np.ndarray):
        return np.square(operands[0])  # which differs from np.power for booleans
    if name == "pow" and _is_complex_root(*operands):
        return np.sqrt(operands[0])
    if name == "pow" and type(operands[0]) is Tracer and not any(isinstance(x, np.ndarray) for x in operands):
        operands = run_operation("power", ufuncs.as_scalar_power, *operands), operands[1]
    elif name == "pow" and type(operands[1]) is int and operands[1] == -1 and operands[0].dtype.kind == "c":
        return np.reciprocal(operands[0])  # which rounds differently from a quotient
    if all(python_type(x) in PYTHON_NUMBERS for x in operands):
        return run_operation(ufunc.__name__, _on_python_numbers, name, ufunc, operands)
    return ufunc(*operands)


def _is_complex_root(base: Any, exponent: Any, *_: Any) -> bool:
    """Return whether a power is the square root of a complex array.

    An array's `** 0.5` is its square root, which differs from the complex power at infinities.
    """
    is_given = type(exponent) is not Tracer and python_type(exponent) is float
    return is_given and isinstance(base, np.ndarray) and base.dtype.kind == "c" and exponent == 0.5


def _on_python_numbers(name: str, ufunc: np.ufunc, operands: tuple) -> Any:
    """Trace an operator on Python's own numbers.

    Python's own numbers keep Python's types and errors, even when they were computed from arrays.
    """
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
        operands = with_numbers(operands) if type(operands[-1]) is Size else operands
        if type(operands[0]) is Tracer and not all(map(_is_operand, operands)):
            if name in ("eq", "ne"):
                refuse_opaque(f"comparing an array with {python_type(operands[1]).__name__} cannot be compiled.")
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


OPERATORS: SpecialMethods = {
    **{name: _operator(name, ufunc) for name, ufunc in (_ARITHMETIC | _COMPARISONS | _UNARY).items()},
    **{f"r{name}": _operator(name, ufunc, reflected=True) for name, ufunc in _ARITHMETIC.items()},
    "divmod": lambda self, other: (self // other, self % other),
    "rdivmod": lambda self, other: (other // self, other % self),
    "array_ufunc": _array_ufunc,
    "array_function": _array_function,
}
IN_PLACE_OPERATORS: SpecialMethods = {f"i{name}": _in_place(ufunc) for name, ufunc in _ARITHMETIC.items()}
