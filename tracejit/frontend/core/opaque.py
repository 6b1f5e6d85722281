"""The stand-in for an object that a trace cannot see into, where each use of one is a step of the program."""

from __future__ import annotations

import copy
import inspect
import math
import operator
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tracejit import tree
from tracejit.errors import is_user_file
from tracejit.frontend.core.poison import OPERATORS, Poison
from tracejit.frontend.core.trace import current_trace, run_operation
from tracejit.ir.graph import Value

_DESCRIPTIVE = ("__name__", "__qualname__", "__module__", "__doc__")


class Referent(NamedTuple):
    """What an `Opaque` stands for."""

    real: Any  # on the call that is being traced
    name: str  # the guard function's expression for it
    mark: Value | None = None  # a float that has a tangent if anything that went into the object has one
    owner: Any = None  # if it is a method: the stand-in that it is bound to


class Opaque(Poison):
    """The stand-in for a library's object, function or class, of which only the type is known.

    Its attributes, calls, subscripts and operators are opaque steps. Any other use is refused.
    """

    outranks_tracers = True

    def __init__(self, referent: Referent) -> None:
        message = f"this use of a {type(referent.real).__qualname__} cannot be compiled. Convert it to an array first."
        Poison.__init__(self, referent.real, message)
        object.__setattr__(self, "referent", referent)

    def __getattribute__(self, name: str, *args: Any, **kwargs: Any) -> Any:
        (real, spelled, mark, _), caller = referent_of(self), sys._getframe(1).f_code
        if name == "tripped":
            return Poison.__getattribute__(self, name)
        if name == "__class__" and (name in caller.co_names or is_user_file(caller.co_filename)):
            return current_trace().opaque.class_of(real)
        if name == "__deepcopy__":
            return lambda memo: opaque_call("deepcopy", copy.deepcopy, self)
        if name.startswith("__") and not (name in caller.co_names and is_user_file(caller.co_filename)):
            # `isinstance` in this package must not take it for a list, and NumPy has to go by `__array__`.
            return getattr(real, name) if name in _DESCRIPTIVE else object.__getattribute__(self, name)
        if _is_method(real, name):  # which needs no step until it is called
            return Opaque(Referent(getattr(real, name), f"{spelled}.{name}", mark, self))
        return opaque_call(f"{type(real).__name__}.{name}", getattr, self, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        real = referent_of(self).real
        name = real.__qualname__ if inspect.isroutine(real) or isinstance(real, type) else type(real).__name__
        return opaque_call(name, operator.call, self, *args, **kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return opaque_call(ufunc.__name__, ufunc if method == "__call__" else getattr(ufunc, method), *inputs, **kwargs)

    def __array_function__(self, function: Callable[..., Any], types: Any, args: tuple, kwargs: dict) -> Any:
        return opaque_call(function.__name__, function, *args, **kwargs)


tree.OPAQUE.add(Opaque)


def referent_of(x: Opaque) -> Referent:
    return object.__getattribute__(x, "referent")


def opaque_call(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Trace function(*args, **kwargs) as an opaque step. The function is real, and the arguments are traced code's."""
    return run_operation(name, current_trace().opaque.call, name, function, args, kwargs)


def has_opaque(x: Any) -> bool:
    """Return whether there is an `Opaque` in nested lists, tuples and dicts."""
    kind = type(x)
    return kind is Opaque or (kind in (list, tuple, dict) and any(map(has_opaque, x.values() if kind is dict else x)))


def _is_method(real: Any, name: str) -> bool:
    member = None if isinstance(real, type) else getattr(type(real), name, None)
    is_function = isinstance(member, types.FunctionType | types.MethodDescriptorType)
    return is_function and inspect.getattr_static(real, name, None) is member


def _forward(name: str, function: Callable[..., Any], reflected: bool = False, convert: Any = None) -> None:
    """Give `Opaque` a special method. `convert` makes a real value of the result, where Python insists on one."""

    def method(*operands: Any) -> Any:
        label = f"{type(referent_of(operands[0]).real).__name__}.__{name}__"
        result = opaque_call(label, function, *operands[:: -1 if reflected else 1])
        return result if convert is None else convert(result)

    setattr(Opaque, f"__{name}__", method)


def _real_text(text: Any) -> str:
    return text if type(text) is str else text.tripped


_function: Any
for _name in OPERATORS:
    _forward(_name, getattr(operator, f"__{_name}__"))
    _forward(f"r{_name}", getattr(operator, f"__{_name}__"), reflected=True)
    _forward(f"i{_name}", getattr(operator, f"__i{_name}__"))
for _name in "lt le gt ge eq ne neg pos abs invert getitem setitem delitem contains".split():
    _forward(_name, getattr(operator, _name))
for _function in (iter, next, reversed, round, divmod, setattr, delattr, copy.copy, math.floor, math.ceil):
    _forward(_function.__name__, _function)
for _function in (bool, int, float, complex, operator.index):
    _forward(_function.__name__, _function, convert=_function)
for _function in (str, repr, format):
    _forward(_function.__name__, _function, convert=_real_text)
_forward("len", len, convert=operator.index)
