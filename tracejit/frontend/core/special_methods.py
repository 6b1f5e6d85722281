"""The special methods of stand-ins. Each class declares its own, and the trace's `Semantics` supplies the behaviour."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from tracejit.errors import is_user_file
from tracejit.frontend.core.interfaces import SpecialMethods
from tracejit.frontend.core.text_flow import is_applying_percent
from tracejit.frontend.core.trace import active_trace


def special(name: str) -> Any:
    """Return the special method that calls the stand-in's implementation of `name`."""

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._methods[name](self, *args, **kwargs)

    method.__name__ = method.__qualname__ = f"__{name}__"
    return method


def text_method(function: Callable[..., str], plain: Callable[..., str]) -> Any:
    """Return the method behind `str`, `repr` or `format`. It is `plain` unless traced user code is what asks."""

    def method(self: Any, *args: Any) -> str:
        trace, frame = active_trace.get(), sys._getframe(1)
        if trace is None or (trace.depth and not is_user_file(frame.f_code.co_filename)):
            return plain(self, *args)
        return trace.semantics.text_of(function, frame, self, *args)

    return method


def conversion(function: type) -> Any:
    """Return the method behind `float` or `int`, which a string's `%` uses only in order to make text."""
    name = function.__name__

    def method(self: Any) -> Any:
        trace, frame = active_trace.get(), sys._getframe(1)
        if trace is not None and not trace.depth and is_applying_percent(frame):
            return trace.semantics.text_of(function, frame, self)
        return self._methods[name](self)

    return method


class OperatorMixin:
    """The operators and protocols that stand-ins for arrays and for numbers have in common."""

    __slots__ = ("_methods",)
    _methods: SpecialMethods

    __add__, __radd__ = special("add"), special("radd")
    __sub__, __rsub__ = special("sub"), special("rsub")
    __mul__, __rmul__ = special("mul"), special("rmul")
    __truediv__, __rtruediv__ = special("truediv"), special("rtruediv")
    __floordiv__, __rfloordiv__ = special("floordiv"), special("rfloordiv")
    __mod__, __rmod__ = special("mod"), special("rmod")
    __divmod__, __rdivmod__ = special("divmod"), special("rdivmod")
    __pow__, __rpow__ = special("pow"), special("rpow")
    __matmul__, __rmatmul__ = special("matmul"), special("rmatmul")
    __and__, __rand__ = special("and"), special("rand")
    __or__, __ror__ = special("or"), special("ror")
    __xor__, __rxor__ = special("xor"), special("rxor")
    __lshift__, __rlshift__ = special("lshift"), special("rlshift")
    __rshift__, __rrshift__ = special("rshift"), special("rrshift")
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(special, ("lt", "le", "gt", "ge", "eq", "ne"))
    __neg__, __pos__, __abs__, __invert__, __round__ = map(special, ("neg", "pos", "abs", "invert", "round"))
    __bool__, __index__, __complex__ = map(special, ("bool", "index", "complex"))
    __int__, __float__ = conversion(int), conversion(float)
    __array__, __array_ufunc__, __array_function__ = map(special, ("array", "array_ufunc", "array_function"))
    __copy__, __deepcopy__, __reduce_ex__ = map(special, ("copy", "deepcopy", "reduce_ex"))
    __getitem__ = special("getitem")

    def __getattr__(self, name: str) -> Any:
        """Return an attribute or an ordinary method of what this stands for, such as `T` or `sum`."""
        return self._methods["getattr"](self, name)

    def __reduce__(self) -> Any:
        return self.__reduce_ex__(2)
