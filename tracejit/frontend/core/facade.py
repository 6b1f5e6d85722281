"""The base of the stand-ins that model a few uses of a library's object."""

from __future__ import annotations

import types
from typing import Any, NoReturn

from tracejit.frontend.core.trace import refuse_opaque

_NOT_MODELS = ("__init__", "__new__", "__init_subclass__")


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


class Facade:
    """A stand-in that refuses every attribute which it does not model.

    It has the attributes that its subclass defines, and those that `_attribute` gives. It refuses all others.

    A subclass keeps its own state in `__slots__`. `_kind` is the class that it stands for, and `_what` describes that.
    """

    __slots__ = ()
    _what: Any
    _kind: Any

    def _attribute(self, name: str) -> Any:
        self._refuse(f"`.{name}`")

    def _refuse(self, use: str = "this use") -> NoReturn:
        refuse_opaque(f"{use} of {self._what} cannot be compiled. Do that outside the function.")

    def __getattribute__(self, name: str) -> Any:
        if name == "__class__":
            return self._kind
        member = getattr(type(self), name, None)
        if not _is_special(name):
            return self._attribute(name) if member is None else object.__getattribute__(self, name)
        if type(member) is types.FunctionType and name not in _NOT_MODELS:
            return object.__getattribute__(self, name)
        if hasattr(self._kind, name):
            self._refuse(f"`.{name}`")
        raise AttributeError(f"'{self._kind.__name__}' object has no attribute '{name}'")

    def __setattr__(self, name: str, value: Any) -> None:
        if type(getattr(type(self), name, None)) is not types.MemberDescriptorType:
            self._refuse(f"assigning to `.{name}`")
        object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        self._refuse(f"deleting `.{name}`")

    def __repr__(self) -> str:
        self._refuse("the text")

    def __dir__(self, *_: Any) -> Any:
        self._refuse()

    # Python would otherwise make some of these out of others.
    __reversed__ = __setitem__ = __delitem__ = __reduce_ex__ = __dir__

    def __iter__(self) -> Any:
        self._refuse()
