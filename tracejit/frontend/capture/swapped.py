"""An array in the other byte order. Arithmetic gives native results, so it can be done on a native copy.

Copies and most other functions would keep the byte order, which no tracer has, so they are refused.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tracejit.frontend.core.poison import OPERATORS, Poison

_MESSAGE = "only arithmetic compiles on a byte-swapped array. Convert it first, as with astype(float)."
_AS_FOR_NATIVE = frozenset("shape ndim size sum prod mean var std min max argmin argmax any all".split())


class Swapped(Poison):
    outranks_tracers = True  # whose operators defer to its own

    def __init__(self, dtype: np.dtype, native: Any) -> None:
        super().__init__(None, _MESSAGE)
        object.__setattr__(self, "contents", (dtype, native))

    def __getattribute__(self, name: str, *_: Any, **__: Any) -> Any:
        if name == "dtype":
            return object.__getattribute__(self, "contents")[0]
        if name == "astype":  # NumPy's would have to copy
            return lambda *args, copy=True, **kwargs: _native(self).astype(*args[:4], **kwargs)
        return getattr(_native(self), name) if name in _AS_FOR_NATIVE else Poison.__getattribute__(self, name)

    def __len__(self) -> int:
        return len(_native(self))

    def __getitem__(self, key: Any) -> Any:
        part = _native(self)[key]
        return Swapped(self.dtype, part) if isinstance(part, np.ndarray) else part

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method == "at" or "out" in kwargs:
            Poison.__getattribute__(self, method)
        return getattr(ufunc, method)(*map(_native, inputs), **kwargs)


def _native(x: Any) -> Any:
    return object.__getattribute__(x, "contents")[1] if type(x) is Swapped else x


def _method(name: str, order: int = 1) -> Callable[..., Any]:
    return lambda *operands: getattr(operator, f"__{name}__")(*map(_native, operands[::order]))


for _name in (*OPERATORS, *"lt le gt ge eq ne neg pos abs invert".split()):
    setattr(Swapped, f"__{_name}__", _method(_name))
for _name in OPERATORS:
    setattr(Swapped, f"__r{_name}__", _method(_name, -1))
    setattr(Swapped, f"__i{_name}__", vars(Poison)["__setitem__"])
