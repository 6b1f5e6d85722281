"""The stand-in for a scalar that may differ on the next call, such as a learning rate.

Arithmetic on numbers is recorded in the call's guard function and redone there by Python, with Python's own rules.
A comparison becomes a guard on its outcome. Only code that needs the number itself pins it to its value.

Traced code sees a symbolic size as a number too. `number_of` goes from the size to the number, and `size_of` back.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tracejit.errors import user_source
from tracejit.frontend.core.invalid import watch
from tracejit.frontend.core.mentions import ANY
from tracejit.frontend.core.special_methods import OperatorMixin, special, text_method
from tracejit.frontend.core.symbols import LARGEST
from tracejit.frontend.core.trace import Trace, active_trace, current_trace
from tracejit.ir import ops
from tracejit.ir.dtypes import DTYPES
from tracejit.ir.graph import INT64, ArrayType, Value
from tracejit.ir.sizes import Size, maximum, minimum, value_of

_KEEPS_TYPE = (operator.add, operator.sub, operator.mul, operator.truediv, operator.neg)
_INFIX = {
    getattr(operator, name): f"{{}} {symbol} {{}}"
    for name, symbol in zip("add sub mul truediv lt le gt ge eq ne".split(), "+ - * / < <= > >= == !=".split())
}
_COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne, bool)
# The functions of integers that sizes have too.
_FORMULAS: dict[Any, Callable[..., int]] = {
    **{function: function for function in (operator.add, operator.sub, operator.mul, operator.neg, operator.abs)},
    **{function: function for function in (operator.floordiv, operator.mod)},
    **dict.fromkeys((operator.pos, operator.index, int, np.int64, np.int32), operator.pos),
    **{np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul},
    **{max: maximum, min: minimum, np.maximum: maximum, np.minimum: minimum},
}
_LONGEST_FORMULA, _DEEPEST = 200, 24  # in characters and in operations. Beyond them a number has a symbol of its own
_HOLD_SIZES = tuple(map(np.dtype, (np.int64, np.float32, np.float64)))


def is_number_type(kind: type) -> bool:
    if kind in (int, float, complex):
        return True
    return issubclass(kind, np.generic) and kind is not np.bool_ and np.dtype(kind) in DTYPES


def _pinned_text(function: Callable[..., str]) -> Any:
    return text_method(function, lambda number, *args: function(number.pin(), *args))


class Number(OperatorMixin):
    """A scalar whose value on this call is `current`, and which the guard function holds in the variable `name`.

    One that `varies` comes from an integer that has changed, and was a constant in the function's first trace.
    """

    __slots__ = ("current", "formula", "is_pinned", "name", "recipe", "trace", "varies")

    def __init__(self, current: Any, name: str, trace: Trace, varies: bool = False) -> None:
        self.current, self.name, self.trace, self.is_pinned, self.varies = current, name, trace, False, varies
        self.formula: int | None = None  # the size that it equals, once it has been used as one
        self.recipe: tuple[Callable[..., int], tuple] | None = None  # how that follows from the sizes of others
        self._methods = trace.semantics.number_methods

    __str__, __repr__, __format__ = _pinned_text(str), _pinned_text(repr), _pinned_text(format)
    __hash__, __bytes__, __trunc__ = special("hash"), special("bytes"), special("trunc")
    __doc__ = property(special("doc"))
    __iter__ = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.current)

    @property
    def comes_from_data(self) -> bool:
        """Whether it is a size that the guard function has only once the program has run."""
        return self.trace.lengths.comes_from_data(self.formula)

    def pin(self) -> Any:
        """Return the value, and guard it, so that every call that reuses this trace has it too."""
        if not self.is_pinned and self.trace is active_trace.get():
            self.is_pinned = True
            if type(self.formula) is Size:
                self.trace.sizes.pin(self.formula)
                return self.current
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
        if type(size := self.formula) is Size and dtype in _HOLD_SIZES and -LARGEST < size < LARGEST:
            return ops.full(size, ArrayType((), dtype))
        if self.comes_from_data:
            limits = np.iinfo(dtype if dtype.kind in "iu" else np.int64)
            if limits.min <= self.formula <= limits.max:  # type: ignore[operator]
                return ops.cast(ops.full(self.formula, ArrayType((), INT64)), dtype)
            self.pin()
        if _is_constant(self) or self.comes_from_data:
            return ops.full(converted, ArrayType((), dtype))
        trace, guard_function = self.trace, self.trace.guard_function
        expression = f"{guard_function.constant(np.array)}({self.name}, {guard_function.constant(dtype)})"
        if not isinstance(self.current, np.generic) or self.current.dtype == dtype:  # an item of a list casts alike
            trace.scalars[expression] = self.name
        trace.number_inputs[value := trace.input(expression, ArrayType((), dtype), (), converted)] = self
        return value


def _is_constant(number: Number) -> bool:
    """Return whether it is pinned, and no size. What follows from a pinned size stays symbolic, to share kernels."""
    return number.is_pinned and type(number.formula) is not Size


def number_of(size: int) -> Any:
    """Return what traced code sees for a size: a constant as it is, and a symbolic one as a `Number`."""
    if type(size) is not Size:
        return size
    trace = current_trace()
    if (name := repr(size) if size.text.isidentifier() else f"({size.source})") not in trace.numbers:
        trace.numbers[name] = number = Number(value_of(size), name, trace, varies=True)
        number.formula, trace.guard_function.labels[name] = size, trace.guard_function.label(name) or ""
    return trace.numbers[name]


def with_numbers(x: Any) -> Any:
    """Return `x` with a `Number` for each symbolic size in it, or in its tuples and lists."""
    if type(x) is tuple or type(x) is list:
        items = [*map(with_numbers, x)]
        return x if all(map(operator.is_, items, x)) else type(x)(items)
    return number_of(x)


def size_of(number: Number, depth: int = _DEEPEST) -> int:
    """Return an integer as a size. Its arithmetic is followed, so that `(pos + n) - pos` is the size of `n`."""
    if number.formula is not None:
        return number.formula
    trace, value = current_trace(), operator.index(number.current)
    if number.is_pinned or number.trace is not trace or abs(value) >= LARGEST:
        return operator.index(number.pin())
    size, is_plain = None, type(number.current) is int
    if number.recipe is not None and depth:
        function, args = number.recipe
        size = _formula(function, [size_of(x, depth - 1) if type(x) is Number else int(x) for x in args])
    if size is not None and value_of(size) == value:
        if not is_plain:  # NumPy's integers wrap
            trace.guard_function.require(f"{number.name} == {size}", "an integer that comes from {} overflows")
    else:
        label, environment = trace.guard_function.labels.get(number.name, ""), trace.environment
        has_changed = environment.changes_of(value, environment.history_key(f"a size from {label}")) is not None
        if trace.options.fixes_sizes or not (has_changed or number.varies):
            return operator.index(number.pin())
        size = trace.sizes.integer(value, number.name if is_plain else f"int({number.name})", label)
    number.formula = size
    return size


def _formula(function: Callable[..., int], sizes: Sequence[int]) -> int | None:
    if function in (operator.floordiv, operator.mod) and sizes[1] == 0:
        return None
    size = function(*sizes)
    return None if type(size) is Size and len(size.source) > _LONGEST_FORMULA else size


def _on_sizes(function: Callable[..., Any], args: tuple) -> Any:
    """Return function(*args) if these are Python integers with sizes, and sizes have that function. Otherwise None."""
    sizes = [x.formula if type(x) is Number and type(x.current) is int else x for x in args]
    if not all(type(size) is int or type(size) is Size for size in sizes):
        return None
    if function in _COMPARISONS:
        current_trace().loops.note_test(user_source(), on_data=False)
        return function(*sizes)
    if function is operator.pow and type(sizes[1]) is int and 0 <= sizes[1] < 4:
        return number_of(_formula(function, sizes))  # type: ignore[arg-type]
    return number_of(_formula(_FORMULAS[function], sizes)) if function in _FORMULAS else None  # type: ignore[arg-type]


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
    if all(map(_is_constant, numbers)):
        return result
    is_listed = type(function).__hash__ is not None
    may_have_sizes = is_listed and type(result) in (int, bool) and numbers[0].formula is not None
    if may_have_sizes and (found := _on_sizes(function, args)) is not None:
        return found
    trace = current_trace()
    trace.require_no_traps()
    if trace.lengths.names and any(number.comes_from_data for number in numbers):
        return trace.semantics.number_methods["in_program"](function, args, result)
    guard_function = trace.guard_function
    names = [argument.name if type(argument) is Number else guard_function.literal(argument) for argument in args]
    call = (
        _INFIX[function].format(*names)
        if type(function) is type(abs) and function in _INFIX
        else f"{guard_function.constant(function)}({', '.join(names)})"
    )
    if type(result) in (bool, np.bool_):
        trace.loops.note_test(source := user_source(), on_data=False)
        reason = f"the outcome of a test on {{}} at {source} changes"
        guard_function.require(call if result else f"not ({call})", reason)
        if function is operator.eq and not result:
            _require_no_shared_nan(trace, args, names)
    elif is_number_type(type(result)):
        if call not in trace.numbers:  # a loop may well compute the same number on each iteration
            varies = any(number.varies for number in numbers)
            trace.numbers[call] = number = Number(result, guard_function.assign(call), trace, varies)
            if is_listed and function in _FORMULAS and all(isinstance(x, int | np.integer) for x in args):
                number.recipe = _FORMULAS[function], args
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
