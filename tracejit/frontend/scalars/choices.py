"""A scalar that is one thing or another, as `max(0, x[i])` and the result of a `cond` may be, without a guard on which.

Where both are of one type it is an ordinary tracer. Otherwise it is a `Choice`, which lasts until the types stop
mattering: when it is stored in an array, say. An operation on it is traced for each side. A use that cannot be has the
function traced again, with a guard on the line that made the choice.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tracejit import tree
from tracejit.errors import Source
from tracejit.frontend.core.numbers import is_number_type
from tracejit.frontend.core.opaque import Opaque
from tracejit.frontend.core.special_methods import text_method
from tracejit.frontend.core.trace import current_trace, operation, refuse, run_operation
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.operands import (
    as_array,
    as_value,
    assignable,
    is_weak,
    python_type,
    require_storable,
    specimen,
    traced_within,
)
from tracejit.ir import ops
from tracejit.ir.equality import are_same
from tracejit.ir.graph import BOOL, INT64, Value, current_builder

_LARGEST_INTEGER = 2**53  # that every signed 64-bit type holds
_ARITHMETIC = "add sub mul truediv floordiv mod pow and or xor lshift rshift".split()
_UNARY = "neg pos abs invert round".split()
_UNSUPPORTED = "int float complex index hash len iter setitem delitem array array_function".split()
# These make one array of a list before they do anything else, so a Python number in it counts as a NumPy scalar.
_TAKE_LISTS = (np.array, np.asarray, np.stack, np.hstack, np.sum, np.mean, np.max, np.min)


class Sides(NamedTuple):
    is_first: Value
    first: Any  # a scalar, or an array without axes that nothing else refers to
    second: Any
    lines: frozenset[Source]  # that made the choices which it comes from


class Choice:
    __slots__ = ("casts", "sides")
    outranks_tracers = True  # whose operators defer to its own

    def __init__(self, sides: Sides) -> None:
        _SIDES.__set__(self, sides)
        _CASTS.__set__(self, {})

    def __getattribute__(self, name: str) -> Any:
        return give_up(self) if name.startswith("_") else run_operation(name, _attribute, self, name)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return call_ufunc(ufunc, *inputs, **kwargs) if method == "__call__" else give_up(self)

    __str__, __repr__, __format__ = (text_method(f, lambda self, *_: give_up(self)) for f in (str, repr, format))


_SIDES, _CASTS = vars(Choice)["sides"], vars(Choice)["casts"]
# The number as a value of some dtypes, where the graph has that at hand whichever side is taken.
casts_of: Callable[[Choice], dict[np.dtype, Value]] = _CASTS.__get__
sides_of: Callable[[Choice], Sides] = _SIDES.__get__
tree.OPAQUE.add(Choice)


def give_up(choice: Choice, *_: Any, **__: Any) -> NoReturn:
    trace, lines = current_trace(), sides_of(choice).lines
    trace.verdict.misjudged |= lines
    trace.verdict.deferred |= lines
    refuse("the type of this number depends on the data. Give all the numbers that it may be the same type.")


def _on_each_side(choice: Choice, function: Callable[[Any], Any]) -> list[Any]:
    """Apply a function to both sides of a choice.

    Neither side may raise, and its checks count only where it is the one that is taken.
    """
    trace, (is_first, first, second, _) = current_trace(), sides_of(choice)
    outer, results = trace.only_if, []
    try:
        for side, is_taken in (first, is_first), (second, ops.apply("invert", is_first)):
            trace.only_if = is_taken if outer is None else outer & is_taken
            with np.errstate(all="ignore"):
                results.append(function(side))
    except Exception:
        give_up(choice)
    finally:
        trace.only_if = outer
    return results


def as_dtype(x: Any, dtype: np.dtype) -> Value:
    """Return any scalar, as an element of an array of `dtype` would hold it."""

    def stored(side: Any) -> Value:
        require_storable(side, dtype)
        return assignable(side, dtype, ())

    if type(x) is not Choice:
        return stored(x)
    return casts_of(x).get(dtype) or select_values(sides_of(x).is_first, *_on_each_side(x, stored))


def select_values(is_first: Value, first: Value, second: Value) -> Value:
    """Return one of two scalars. The larger or smaller of two integers is made so that its bounds can be told."""
    if _are_alike(first, second):
        return first
    if is_first.op == ops.Map("less") and first.dtype == INT64:
        for name, order in ("minimum", (first, second)), ("maximum", (second, first)):
            if all(map(are_same, is_first.operands, order)):
                return ops.apply(name, first, second)
    return ops.where(is_first, first, second)


def _are_alike(first: Value, second: Value, depth: int = 4) -> bool:
    """Return whether a few equal steps compute both from the same values, as with `i + 1` for two integer types."""
    if first is second or not depth or not isinstance(first.op, ops.Map | ops.Full | ops.Cast):
        return first is second
    return first.op == second.op and all(map(partial(_are_alike, depth=depth - 1), first.operands, second.operands))


def _as_scalar(choice: Choice, dtype: np.dtype) -> Tracer:
    return Tracer.holding(as_dtype(choice, dtype), (), dtype.type)


def _dtypes(x: Any) -> set[np.dtype]:
    """Return the dtypes that np.asarray(x) may have."""
    return {np.asarray(specimen(side)).dtype for side in (sides_of(x)[1:3] if type(x) is Choice else (x,))}


def as_numpy(x: Any) -> Any:
    """Return `x`, or for a choice the NumPy scalar that its sides promote to. Its derivatives have that type."""
    return _as_scalar(x, np.result_type(*map(specimen, sides_of(x)[1:3]))) if type(x) is Choice else x


def copied(choice: Choice) -> Choice:
    """Return a choice that later writes to this one do not reach."""
    sides = sides_of(choice)
    first, second = (side.copy() if python_type(side) is np.ndarray else side for side in sides[1:3])
    return Choice(sides._replace(first=first, second=second))


def stored_in(array: Tracer, choice: Choice) -> Tracer:
    return _as_scalar(choice, array.dtype)


def as_subscript(key: Any) -> Any:
    """Return `key` with a plain integer for each choice between integers, whose types make no difference there."""
    if type(key) is tuple:
        return key if {Choice, Opaque, slice}.isdisjoint(map(type, key)) else tuple(map(as_subscript, key))
    if type(key) is Opaque:
        return as_array(key)
    if type(key) is slice and Choice in (type(key.start), type(key.stop)):
        return slice(as_subscript(key.start), as_subscript(key.stop), key.step)
    if type(key) is not Choice:
        return key
    kinds = [python_type(side) for side in sides_of(key)[1:3]]
    are_integers = all(kind is int or issubclass(kind, np.integer) for kind in kinds)
    return _as_scalar(key, INT64) if are_integers else give_up(key)


def beside(other: Any, choice: Choice) -> Any:
    """Return a plain tracer if arithmetic with `other` promotes both sides alike, and otherwise None."""
    if type(other) is not Tracer or is_weak(other) or other.python_type is bool:
        return None
    first, second = (np.result_type(other.dtype, specimen(side)) for side in sides_of(choice)[1:3])
    return _as_scalar(choice, first) if first == second else None


def operand_of(array: Tracer, choice: Choice) -> Any:
    return give_up(choice) if (plain := beside(array, choice)) is None else plain


def is_among(function: Callable[..., Any], args: tuple, kwargs: dict) -> bool:
    """Return whether a call of a library's function has a choice that `call` has to deal with.

    `math` takes them itself.
    """
    if Choice in map(type, args) or Choice in map(type, kwargs.values()):
        return getattr(function, "__module__", None) != "math"
    is_listed = bool(args) and type(args[0]) in (list, tuple) and function in _TAKE_LISTS
    return (
        is_listed
        and bool(current_trace().verdict.deferred or current_trace().regions)
        and Choice in map(type, _flat(args[0]))
    )


def _flat(items: Any) -> list[Any]:
    return [x for item in items for x in _flat(item)] if type(items) in (list, tuple) else [items]


def _listed(items: Any, dtype: Any) -> Any:
    """Return a list with plain scalars for its choices, if its array has the same dtype whichever sides are taken."""
    dtypes = {np.dtype(bool if dtype is None else dtype)}
    for item in _flat(items) if dtype is None else ():
        dtypes = {np.result_type(so_far, own) for so_far in dtypes for own in _dtypes(item)}

    def plain(x: Any) -> Any:
        if type(x) is Choice:
            return _as_scalar(x, *dtypes) if len(dtypes) == 1 else give_up(x)
        return type(x)(map(plain, x)) if type(x) in (list, tuple) else x

    return plain(items)


def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a pure function of choices, traced for each of their sides."""

    def by_position(*values: Any) -> Any:
        return function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :])))

    return _apply(by_position, *args, *kwargs.values())


def call_ufunc(ufunc: np.ufunc, /, *args: Any, **kwargs: Any) -> Any:
    """Call a ufunc for arguments that have a choice among them. NumPy's own dispatch might ask that for its class."""
    choice = next(x for x in (*args, *kwargs.values(), *_flat(kwargs.get("out"))) if type(x) is Choice)
    if len(args) == ufunc.nin and not kwargs:
        return run_operation(ufunc.__name__, call, ufunc, *args)
    if not (len(args) == ufunc.nin == 2 and kwargs.keys() == {"out"}) or Choice in map(type, _flat(kwargs["out"])):
        give_up(choice)
    # A write cannot be traced for each side, so the choice has to take the dtype of the array beside it.
    plain = run_operation(ufunc.__name__, operand_of, args[args[0] is choice], choice)
    return ufunc(*[plain if x is choice else x for x in args], **kwargs)


def call_library(dispatch: Callable[..., Any], function: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    """Call dispatch(function, *args, **kwargs), where the arguments have a choice among them."""
    if function in _TAKE_LISTS and args and type(args[0]) in (list, tuple):
        dtype = (args[1] if args[1:] else kwargs.get("dtype")) if function in (np.array, np.asarray) else None
        args = (_listed(args[0], dtype), *args[1:])
    return call(partial(dispatch, function), *args, **kwargs)


def _attribute(choice: Choice, name: str) -> Any:
    trace, (is_first, first, second, _) = current_trace(), sides_of(choice)
    owners = [side for side in (first, second) if hasattr(python_type(side), name)]
    if len(owners) == 1 and trace.region is not None:  # the other side would raise, like a bad index
        trace.expect(is_first if owners[0] is first else ops.apply("invert", is_first))
        return getattr(owners[0], name)
    if len(owners) < 2:
        give_up(choice)
    if callable(getattr(python_type(first), name)):
        return partial(run_operation, name, call, partial(_call_method, name), choice)
    return _apply(operator.attrgetter(name), choice)


def _call_method(name: str, side: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(side, name)(*args, **kwargs)


def _apply(function: Callable[..., Any], *operands: Any, promotes: bool = False) -> Any:
    place = next((place for place, x in enumerate(operands) if type(x) is Choice), None)
    if place is None:
        return function(*operands)
    choice = operands[place]

    def with_side(side: Any) -> Any:
        return _apply(function, *[side if x is choice else x for x in operands], promotes=promotes)

    if promotes and (plain := beside(operands[1 - place], choice)) is not None:
        return with_side(plain)
    sides, (first, second) = sides_of(choice), _on_each_side(choice, with_side)
    if np.ndarray in (python_type(first), python_type(second)):
        result = _select_arrays(sides, first, second, operands)
    elif _are_equal_constants(first, second):
        result = first
    else:
        result = select(sides.is_first, first, second, sides.lines)
    return give_up(choice) if result is None else result


def _are_equal_constants(first: Any, second: Any) -> bool:
    """Return whether two objects are equal constants, as the `ndim`, `shape` and `dtype` of two sides may be."""
    is_plain = type(first) is int or issubclass(type(first), np.dtype) or (type(first) is tuple and not first)
    return is_plain and type(first) is type(second) and first == second


def _select_arrays(sides: Sides, first: Any, second: Any, operands: tuple) -> Any:
    """Select between two arrays. Return None unless they are new ones, since a selection is a view of neither."""
    given = [side for x in operands for side in (sides_of(x)[1:3] if type(x) is Choice else (x,))]
    storages = [x.storage for x in traced_within(given) if type(x) is Tracer and x.selection is None]
    arrays = [x for x in (first, second) if python_type(x) is np.ndarray]
    if not all(type(x) is Tracer and x.selection is None and x.writable and x.storage not in storages for x in arrays):
        return None
    if len(arrays) == 1:
        other = second if arrays[0] is first else first
        is_scalar = not arrays[0].shape and _is_selectable(python_type(other), other)
        return Choice(sides._replace(first=first, second=second)) if is_scalar else None
    if (first.shape, first.dtype, first.element_strides) != (second.shape, second.dtype, second.element_strides):
        return None
    chosen = ops.where(ops.broadcast(sides.is_first, first.shape), first.read(), second.read())
    return Tracer.holding(chosen, first.element_strides)


def _in_place(function: Callable[[Any, Any], Any], choice: Choice, other: Any) -> Any:
    """Apply an in-place operator to a choice.

    A side that is an array changes, which every other name for the choice then sees.
    """
    sides = sides_of(choice)
    if np.ndarray not in map(python_type, sides[1:3]):
        return NotImplemented
    first, second = _on_each_side(choice, lambda side: function(side, other))
    return (
        give_up(choice) if Choice in (type(first), type(second)) else Choice(sides._replace(first=first, second=second))
    )


def _by_type(x: Any) -> dict[type, Any]:
    sides = sides_of(x)[1:3] if type(x) is Choice else (x,)
    return {python_type(side): side for side in sides}


def _is_selectable(kind: type, x: Any) -> bool:
    if kind is int:
        return type(x) is Tracer or -_LARGEST_INTEGER <= x <= _LARGEST_INTEGER
    return is_number_type(kind) or kind in (bool, np.bool_)


def has_type(x: Any, kind: type) -> Value:
    if type(x) is not Choice:
        return as_value(python_type(x) is kind, BOOL)
    sides = sides_of(x)
    if python_type(sides.first) is kind:
        return sides.is_first
    return ops.apply("equal", sides.is_first, False) if python_type(sides.second) is kind else as_value(False, BOOL)


def select(condition: Value, chosen: Any, otherwise: Any, lines: frozenset[Source] = frozenset()) -> Any:
    """Return `chosen if condition else otherwise` for scalars, or None if that takes a guard."""
    trace, left, right = current_trace(), _by_type(chosen), _by_type(otherwise)
    kinds = list(left | right)
    if len(kinds) > 2 or not all(_is_selectable(*item) for side in (left, right) for item in side.items()):
        return None
    if not lines and (len(kinds) == 2 or int in kinds) and not trace.may_defer():
        return None

    def merged(kind: type) -> Any:
        if kind not in left or kind not in right or left[kind] is right[kind]:
            return left.get(kind, right.get(kind))
        values = [as_value(side[kind], np.dtype(kind)) for side in (left, right)]
        return Tracer.holding(select_values(condition, *values), (), kind)

    if len(kinds) == 1:
        return merged(kinds[0])
    lines = (lines or frozenset([current_builder().source])).union(
        *[sides_of(x).lines for x in (chosen, otherwise) if type(x) is Choice]
    )
    if len(left) == len(right) == 1:
        return Choice(Sides(condition, chosen, otherwise, lines))
    is_first = ops.where(condition, has_type(chosen, kinds[0]), has_type(otherwise, kinds[0]))
    return Choice(Sides(is_first, merged(kinds[0]), merged(kinds[1]), lines))


def require_steady(test: Value, what: str, advice: str) -> None:
    """Refuse, in words that fit, if `what` would take a guard on a `test` that varies in an open region."""
    region = current_trace().region
    while region is not None:
        if region.varies(test):
            refuse(f"{what} depends on data that varies inside {region.title}, and here that matters. {advice}")
        region = region.outer


def either(is_first: Value, first: Any, second: Any, line: Source) -> Any:
    """Return one of two scalars of different types, for the construct on `line`.

    The result is a `Choice`. If an earlier attempt found that a choice will not do there, `is_first` is guarded.
    """
    trace = current_trace()
    if not is_first.known and trace.may_roll(line) and not (trace.options.single_use and trace.region is None):
        if trace.region is None:
            trace.verdict.deferred.add(line)
        return Choice(Sides(is_first, first, second, frozenset([line])))
    names = " or ".join(python_type(side).__name__ for side in (first, second))
    advice = "Use one type throughout: np.float32(0) in place of 0.0 beside float32, say."
    require_steady(is_first, f"the type of {line.operation}, {names},", advice)
    return first if trace.guard(is_first) else second


def _install(name: str, method: Callable[..., Any]) -> None:
    setattr(Choice, f"__{name}__", operation(name, method))


def _reflected(apply: Callable[..., Any], choice: Choice, other: Any) -> Any:
    return apply(other, choice)


for _name in (*_ARITHMETIC, "lt", "le", "gt", "ge", "eq", "ne"):
    _method = partial(_apply, getattr(operator, f"__{_name}__"), promotes=_name != "pow")
    _install(_name, _method)
    if _name in _ARITHMETIC:
        _install(f"r{_name}", partial(_reflected, _method))
        _install(f"i{_name}", partial(_in_place, getattr(operator, f"__i{_name}__")))
for _name in (*_UNARY, "getitem"):
    _install(_name, partial(_apply, getattr(operator, _name, round)))
for _name in (*_UNSUPPORTED, "divmod", "rdivmod", "setattr"):
    setattr(Choice, f"__{_name}__", give_up)
_install("bool", lambda choice: bool(current_trace().guard(as_dtype(choice, BOOL))))
