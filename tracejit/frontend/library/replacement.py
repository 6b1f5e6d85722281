"""The stand-in for a library's function whose calls have to go elsewhere while tracing."""

from __future__ import annotations

import copy
import sys
import types
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

from tracejit.frontend.core.trace import refuse

_DESCRIPTIVE = frozenset(("__class__", "__doc__", "__module__", "__name__", "__qualname__"))


class Replacement(partial):
    """The stand-in for a library's function.

    It calls another function and has some `attributes` of its own. Otherwise it is like the original, or refuses.
    """

    def __new__(cls, original: Any, function: Callable[..., Any], /, *args: Any, **attributes: Any) -> Replacement:
        self = super().__new__(cls, function, *args)
        object.__setattr__(self, "original", original)
        object.__setattr__(self, "attributes", attributes)
        return self

    def __getattribute__(self, name: str) -> Any:
        if name == "__deepcopy__":
            return lambda memo: self
        if name in (attributes := object.__getattribute__(self, "attributes")):
            return attributes[name]
        original = replaced_by(self)
        found = getattr(original, name) if name.startswith("__") else None
        if name not in _DESCRIPTIVE and sys._getframe(1).f_code is update_wrapper.__code__:
            return type(found)() if name == "__dict__" else copy.copy(found)
        if name not in _DESCRIPTIVE:
            refuse(f"`.{name}` of `{getattr(original, '__name__', 'a function')}` cannot be compiled. Read it outside.")
        return found

    def __setattr__(self, name: str, *_: Any) -> None:
        refuse("changing a library's function cannot be compiled. Do that outside the function.")

    __delattr__ = __setattr__

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        binds = instance is not None and hasattr(type(replaced_by(self)), "__get__")
        return types.MethodType(self, instance) if binds else self

    def __copy__(self) -> Replacement:
        return self

    def __repr__(self) -> str:
        return repr(replaced_by(self))


def replaced_by(replacement: Replacement) -> Any:
    return object.__getattribute__(replacement, "original")
