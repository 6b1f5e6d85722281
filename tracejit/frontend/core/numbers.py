"""The stand-in for a scalar that may differ on the next call, such as a learning rate.

Arithmetic on numbers is recorded in the call's guard function and redone there by Python, with Python's own rules.
A comparison becomes a guard on its outcome. Only code that needs the number itself pins it to its value.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tracejit.errors import user_source
from tracejit.frontend.core.invalid import watch
from tracejit.frontend.core.mentions import ANY
from tracejit.frontend.core.special_methods import OperatorMixin, special, text_method
from tracejit.frontend.core.trace import Trace, active_trace, current_trace
from tracejit.ir import ops
from tracejit.ir.dtypes import DTYPES
from tracejit.ir.graph import ArrayType, Value

_KEEPS_TYPE = (operator.add, operator.sub, operator.mul, operator.truediv, operator.neg)
_INFIX = {
    getattr(operator, name): f"{{}} {symbol} {{}}"
    for name, symbol in zip("add sub mul truediv lt le gt ge eq ne".split(), "+ - * / < <= > >= == !=".split())
}


def is_number_type(kind: type) -> bool:
    if kind in (int, float, complex):
        return True
    return issubclass(kind, np.generic) and kind is not np.bool_ and np.dtype(kind) in DTYPES


def _pinned_text(function: Callable[..., str]) -> Any:
    return text_method(function, lambda number, *args: function(number.pin(), *args))


class Number(OperatorMixin):
    """A scalar whose value on this call is `current`, and which the guard function holds in the variable `name`."""

    __slots__ = ("current", "is_pinned", "name", "trace")

    def __init__(self, current: Any, name: str, trace: Trace) -> None:
        self.current, self.name, self.trace, self.is_pinned = current, name, trace, False
        self._methods = trace.semantics.number_methods

    __str__, __repr__, __format__ = _pinned_text(str), _pinned_text(repr), _pinned_text(format)
    __hash__, __bytes__, __trunc__ = special("hash"), special("bytes"), special("trunc")
    __doc__ = property(special("doc"))
    __iter__ = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.current)

    def pin(self) -> Any:
        """Return the value, and guard it, so that every call that reuses this trace has it too."""
        if not self.is_pinned and self.trace is active_trace.get():
            self.is_pinned = True
            # Equality alone would confuse the two zeros and never match a NaN.
            exact = self.current != 0 and self.current == self.current and not np.iscomplexobj(self.current)
            subject, wanted = (self.name, self.current) if exact else (f"repr({self.name})", repr(self.current))
            reason = f"{{}} changes, and its value is needed at {user_source()}"
            self.trace.guard_function.require(f"{subject} == {self.trace.guard_function.constant(wanted)}", reason)
            if self.current != self.current:  # a container finds a NaN by its identity
                self.trace.identity.compared.add(ANY)
        return self.current

    def as_input(self, dtype: np.dtype) -> Value:
        converted = _evaluate(np.array, self, dtype)  # an integer that does not fit raises here, at the user's line
        if self.is_pinned:
            return ops.full(converted, ArrayType((), dtype))
        trace, guard_function = self.trace, self.trace.guard_function
        expression = f"{guard_function.constant(np.array)}({self.name}, {guard_function.constant(dtype)})"
        if not isinstance(self.current, np.generic) or self.current.dtype == dtype:  # an item of a list casts alike
            trace.scalars[expression] = self.name
        return trace.input(expression, ArrayType((), dtype), (), converted)


def _evaluate(function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*[argument.current if type(argument) is Number else argument for argument in args])
    except Exception:
        # The user may catch the error, and what follows then holds only for these values.
        for argument in args:
            if type(argument) is Number:
                argument.pin()
        raise


def compute(function: Callable[..., Any], *args: Any) -> Any:
    """Trace function(*args) on numbers and immutable constants. The function must be pure."""
    result = _evaluate(function, *args)
    numbers = [argument for argument in args if type(argument) is Number]
    if all(number.is_pinned for number in numbers):
        return result
    trace = current_trace()
    trace.require_no_traps()
    guard_function = trace.guard_function
    names = [argument.name if type(argument) is Number else guard_function.literal(argument) for argument in args]
    call = (
        _INFIX[function].format(*names)
        if type(function) is type(abs) and function in _INFIX
        else f"{guard_function.constant(function)}({', '.join(names)})"
    )
    if type(result) in (bool, np.bool_):
        reason = f"the outcome of a test on {{}} at {user_source()} changes"
        guard_function.require(call if result else f"not ({call})", reason)
        if function is operator.eq and not result:
            _require_no_shared_nan(trace, args, names)
    elif is_number_type(type(result)):
        if call not in trace.numbers:  # a loop may well compute the same number on each iteration
            trace.numbers[call] = number = Number(result, guard_function.assign(call), trace)
            guard_function.labels[number.name] = guard_function.labels.get(numbers[0].name, "")
            if function not in _KEEPS_TYPE:
                guard_function.require(f"type({number.name}) is {guard_function.constant(type(result))}")
            watch(number, numbers, function)
        return trace.numbers[call]
    else:
        for number in numbers:
            number.pin()
    return result


def _require_no_shared_nan(trace: Trace, args: tuple, names: list[str]) -> None:
    """Refuse to compare containers that share a NaN.

    `in`, `index` and the `==` of containers take one NaN for equal to itself, but would not its two stand-ins.
    """
    first, second = (x.current if type(x) is Number else x for x in args)
    if args[0] is args[1] or any(type(x) is not Number and x == x for x in args) or type(first) is int:
        return
    if first is second:
        trace.identity.compared.add(ANY)
    else:
        trace.guard_function.require(f"{names[0]} is not {names[1]} or {names[0]} == {names[0]}")
