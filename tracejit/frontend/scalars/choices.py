"""A scalar that is one thing or another, as `max(0, x[i])` is, without a guard on which.

Where both are of one type it is an ordinary tracer. Otherwise it is a `Choice`, which lasts until the types stop
mattering: when it is stored in an array, say. Any other use has the function traced again, with a guard on that line.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tracejit.errors import Source
from tracejit.frontend.operands import as_value, assignable, is_weak, python_type, require_storable, specimen
from tracejit.frontend.scalars.numbers import is_number_type
from tracejit.frontend.trace import current_trace, operation, refuse
from tracejit.frontend.tracer import Tracer
from tracejit.ir import ops
from tracejit.ir.graph import BOOL, Value, current_builder

_LARGEST_INTEGER = 2**53  # that every signed 64-bit type holds
_ARITHMETIC = "add sub mul truediv floordiv mod pow".split()
_UNSUPPORTED = "int float complex index hash str repr format round len iter getitem array array_function".split()


class Sides(NamedTuple):
    is_first: Value
    first: Any
    second: Any
    lines: frozenset[Source]  # that made the choices which it comes from


class Choice:
    __slots__ = ("sides",)
    outranks_tracers = True  # whose operators defer to its own

    def __init__(self, sides: Sides) -> None:
        _SIDES.__set__(self, sides)

    def __getattribute__(self, name: str, *_: Any, **__: Any) -> NoReturn:
        current_trace().misjudged |= sides_of(self).lines
        refuse("the type of this number depends on the data. Give `max` or `min` numbers of one type.")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return give_up(self) if method != "__call__" or kwargs else _apply(ufunc, *inputs)


_SIDES = vars(Choice)["sides"]
sides_of: Callable[[Choice], Sides] = _SIDES.__get__


def give_up(choice: Choice, *_: Any, **__: Any) -> NoReturn:
    Choice.__getattribute__(choice, "")


def _on_each_side(choice: Choice, function: Callable[[Any], Any]) -> tuple[Any, Any]:
    """Neither side may raise or be checked, since it may be the one that is not taken."""
    trace, sides = current_trace(), sides_of(choice)
    checks = trace.checks
    try:
        with np.errstate(all="ignore"):
            results = function(sides.first), function(sides.second)
    except Exception:
        give_up(choice)
    return results if trace.checks == checks else give_up(choice)


def as_dtype(x: Any, dtype: np.dtype) -> Value:
    """Any scalar, as an element of an array of `dtype` would hold it."""

    def stored(side: Any) -> Value:
        require_storable(side, dtype)
        return assignable(side, dtype, ())

    return ops.where(sides_of(x).is_first, *_on_each_side(x, stored)) if type(x) is Choice else stored(x)


def stored_in(array: Tracer, choice: Choice) -> Tracer:
    return Tracer.holding(as_dtype(choice, array.dtype), (), array.dtype.type)


def beside(other: Any, choice: Choice) -> Any:
    """A plain tracer if arithmetic with `other` promotes both sides alike, and otherwise None."""
    if type(other) is not Tracer or is_weak(other) or other.python_type is bool:
        return None
    first, second = _on_each_side(choice, lambda side: np.result_type(other.dtype, specimen(side)))
    return Tracer.holding(as_dtype(choice, first), (), first.type) if first == second else None


def operand_of(array: Tracer, choice: Choice) -> Any:
    return give_up(choice) if (plain := beside(array, choice)) is None else plain


def _apply(function: Callable[..., Any], *operands: Any, promotes: bool = False) -> Any:
    place = next((place for place, x in enumerate(operands) if type(x) is Choice), None)
    if place is None:
        return function(*operands)
    choice = operands[place]

    def with_side(side: Any) -> Any:
        return _apply(function, *operands[:place], side, *operands[place + 1 :], promotes=promotes)

    if promotes and (plain := beside(operands[1 - place], choice)) is not None:
        return with_side(plain)
    sides = sides_of(choice)
    result = select(sides.is_first, *_on_each_side(choice, with_side), sides.lines)
    return give_up(choice) if result is None else result


def _by_type(x: Any) -> dict[type, Any]:
    sides = sides_of(x)[1:3] if type(x) is Choice else (x,)
    return {python_type(side): side for side in sides}


def _is_selectable(kind: type, x: Any) -> bool:
    if kind is int:
        return type(x) is Tracer or -_LARGEST_INTEGER <= x <= _LARGEST_INTEGER
    return is_number_type(kind) or kind in (bool, np.bool_)


def _has_type(x: Any, kind: type) -> Value:
    if type(x) is not Choice:
        return as_value(python_type(x) is kind, BOOL)
    sides = sides_of(x)
    if python_type(sides.first) is kind:
        return sides.is_first
    return ops.apply("equal", sides.is_first, False) if python_type(sides.second) is kind else as_value(False, BOOL)


def select(condition: Value, chosen: Any, otherwise: Any, lines: frozenset[Source] = frozenset()) -> Any:
    """`chosen if condition else otherwise` for scalars, or None if that takes a guard."""
    trace, left, right = current_trace(), _by_type(chosen), _by_type(otherwise)
    kinds = list(left | right)
    if len(kinds) > 2 or not all(_is_selectable(*item) for side in (left, right) for item in side.items()):
        return None
    if (len(kinds) == 2 or int in kinds) and not trace.may_defer():
        return None

    def merged(kind: type) -> Any:
        if kind not in left or kind not in right or left[kind] is right[kind]:
            return left.get(kind, right.get(kind))
        values = [as_value(side[kind], np.dtype(kind)) for side in (left, right)]
        return Tracer.holding(ops.where(condition, *values), (), kind)

    if len(kinds) == 1:
        return merged(kinds[0])
    lines = lines.union(
        [current_builder().source], *[sides_of(x).lines for x in (chosen, otherwise) if type(x) is Choice]
    )
    if len(left) == len(right) == 1:
        return Choice(Sides(condition, chosen, otherwise, lines))
    is_first = ops.where(condition, _has_type(chosen, kinds[0]), _has_type(otherwise, kinds[0]))
    return Choice(Sides(is_first, merged(kinds[0]), merged(kinds[1]), lines))


def _install(name: str, method: Callable[..., Any]) -> None:
    setattr(Choice, f"__{name}__", operation(name, method))


def _reflected(apply: Callable[..., Any], choice: Choice, other: Any) -> Any:
    return apply(other, choice)


for _name in (*_ARITHMETIC, "lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs"):
    _method = partial(_apply, getattr(operator, _name), promotes=_name not in ("pow", "neg", "pos", "abs"))
    _install(_name, _method)
    if _name in _ARITHMETIC:
        _install(f"r{_name}", partial(_reflected, _method))
for _name in (*_UNSUPPORTED, *[f"{r}{name}" for name in "and or xor lshift rshift divmod".split() for r in ("", "r")]):
    setattr(Choice, f"__{_name}__", give_up)
_install("invert", give_up)
_install("bool", lambda choice: bool(current_trace().guard(as_dtype(choice, BOOL))))
