"""Stand-ins for modules, for their globals and for the builtins. Each name is captured when it is first read."""

from __future__ import annotations

import builtins
import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from tracejit.errors import is_library
from tracejit.frontend.capture import libraries
from tracejit.frontend.capture.builtin_functions import REPLACEMENTS, type_as_a_value
from tracejit.frontend.capture.holders import UNREAD, NamespaceHolder
from tracejit.frontend.core.bytecode import is_being_called, next_attribute
from tracejit.frontend.core.trace import outside_trace, refuse

if TYPE_CHECKING:
    from tracejit.frontend.capture.environment import Environment

# Python itself reads these from a function's globals, without going through `__missing__`.
_DESCRIPTIVE = ("__name__", "__file__", "__package__", "__spec__")
_UFUNC_METHODS = ("accumulate", "outer", "reduce", "reduceat")
_ASSERTION_HELPERS = "_pytest.assertion.rewrite"  # which a failing `assert` in a test module calls for its message


class _GlobalsHolder(NamespaceHolder):
    def _reinserted(self, now: dict[str, Any]) -> list[str]:
        return []  # the copy has its entries in the order in which they were first read


class Globals(dict):
    """The globals of traced code, each captured on first use.

    Python looks a global up through `__missing__` when a function's globals are a subclass of dict.
    """

    holder: NamespaceHolder
    replaces_types: bool
    types: dict[str, type]  # such as np.float32, kept out of the dict so that every use of one comes here

    def __missing__(self, key: str) -> Any:
        if key not in self.types:
            self.holder.load(key)
            if (item := dict.get(self, key, UNREAD)) is UNREAD:
                raise KeyError(key)
            if not (self.replaces_types and libraries.called_form(item)):
                return item
            self.types[key] = dict.pop(self, key)
            del self.holder.before[key]
        return libraries.called_form(self.types[key]) if is_being_called(sys._getframe(1)) else self.types[key]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return dict

    def __iter__(self) -> Iterator[str]:
        real, before = self.holder.real, self.holder.before
        self.holder.require(f"[*{self.holder.name}] == {list(real)!r}")
        kept = [key for key in real if key not in before or dict.__contains__(self, key)]
        return iter(kept + [key for key in dict.keys(self) if key not in real and key != "__builtins__"])

    def __dir__(self) -> list[str]:
        return dir({})

    def __reversed__(self) -> Iterator[str]:
        return reversed(list(iter(self)))

    def __len__(self) -> int:
        return len([*iter(self)])

    def __delitem__(self, key: str) -> None:
        self.holder.load(key)
        dict.__delitem__(self, key)

    def copy(self) -> dict[str, Any]:
        return {key: self[key] for key in self}

    def _refuse(self, *_: Any) -> Any:
        refuse("this use of a module's dictionary cannot be compiled. Take a `copy` of it, or read its names.")

    get, keys, items, values, __contains__ = (
        getattr(Mapping, name) for name in ("get", "keys", "items", "values", "__contains__")
    )
    __class_getitem__ = __doc__ = property(_refuse)
    update, setdefault = MutableMapping.update, MutableMapping.setdefault
    pop = popitem = clear = __eq__ = __ne__ = __or__ = __ror__ = __ior__ = __repr__ = __reduce_ex__ = _refuse


class Builtins(dict):
    """The builtins of traced code. Some types have another form where they are called, so those are never stored."""

    def __init__(self, environment: Environment) -> None:
        super().__init__(__import__=partial(_import, environment))
        self._environment, self._types = environment, dict[str, type]()
        # An iterator's or a method's `__reduce__` looks these up without going through `__missing__`.
        for key in ("getattr", "iter", "reversed"):
            environment.trace.mentions.when(["__reduce__", "__reduce_ex__"], partial(self.__getitem__, key))

    def __missing__(self, key: str) -> Any:
        environment, frame = self._environment, sys._getframe(1)
        if (kind := self._types.get(key)) is None:
            table = environment.guard_function.constant(vars(builtins))
            if key not in vars(builtins):
                environment.guard_function.require(f"{key!r} not in {table}")
                raise KeyError(key)
            item = environment.capture(vars(builtins)[key], f"{table}[{key!r}]", key)
            if environment.is_dry_run or type(item) is not type or item.__name__ != key or key not in REPLACEMENTS:
                return self.setdefault(key, item)
            kind = self._types[key] = item
        if is_being_called(frame):
            return REPLACEMENTS[key]
        return type_as_a_value(frame) if kind is type else kind


def capture_globals(environment: Environment, real: dict[str, Any]) -> Globals:
    if (copy := environment.copy_of(real)) is not None:
        return copy if type(copy) is Globals else refuse("a dict that is also a module's globals cannot be compiled.")
    guard_function, label = environment.guard_function, real.get("__name__", "")
    copy = Globals({key: real[key] for key in _DESCRIPTIVE if key in real}, __builtins__=environment.builtins)
    copy.replaces_types, copy.types, name = not environment.is_dry_run, {}, guard_function.constant(real)

    def capture(item: Any, expression: str, key: str) -> Any:
        return environment.capture(item, expression, f"{label}.{key}")

    def describe(key: str) -> None:
        if key in real and dict.__getitem__(copy, key) is real[key]:
            copy.holder.before[key] = copy[key] = capture(real[key], f"{name}[{key!r}]", key)

    copy.holder = _GlobalsHolder(name, copy, real, capture, guard_function.require, before=dict(dict.items(copy)))
    environment.holders.append(copy.holder)
    environment.remember(real, name, copy, mutable=True, rarely_aliased=True)
    for key in _DESCRIPTIVE:
        environment.trace.mentions.when([key], partial(describe, key))
    return copy


class _Module(ModuleType):
    def __init__(self, environment: Environment, real: ModuleType, name: str) -> None:
        object.__setattr__(self, "state", (environment, real, name, {}))

    def __repr__(self) -> str:
        return repr(_state(self)[1])

    def __dir__(self) -> list[str]:
        variables = self.__dict__
        return list(variables["__dir__"]() if "__dir__" in variables else variables)


def _state(module: _Module) -> tuple[Environment, ModuleType, str, dict[str, Any]]:
    return object.__getattribute__(module, "state")


def _is_of_its_class(module: ModuleType, key: str) -> bool:
    return key != "__doc__" and any(key in vars(base) for base in type(module).__mro__)


def _missing(module: _Module, key: str) -> Any:
    """Look up a name that the module's dictionary lacks."""
    real = _state(module)[1]
    if key == "__class__":
        return type(real)
    if _is_of_its_class(real, key):
        refuse(f"`.{key}` of a module cannot be compiled. Read it outside the function.")
    raise AttributeError(f"module {real.__name__!r} has no attribute {key!r}")


class _UserModule(_Module):
    def __getattribute__(self, key: str) -> Any:
        environment, real, _, _ = _state(self)
        variables = capture_globals(environment, vars(real))
        if key == "__dict__":
            return variables
        if key != "__class__" and key in variables:
            item = variables[key]
            is_converted = variables.replaces_types and is_being_called(sys._getframe(1))
            return (is_converted and libraries.called_form(item)) or item
        if not _is_of_its_class(real, key) and "__getattr__" in variables:
            return variables["__getattr__"](key)
        return _missing(self, key)

    def __setattr__(self, key: str, value: Any) -> None:
        if _is_of_its_class(_state(self)[1], key):
            refuse(f"assigning to `.{key}` of a module cannot be compiled. Do that outside the function.")
        self.__dict__[key] = value

    def __delattr__(self, key: str) -> None:
        getattr(self, key)
        del self.__dict__[key]


class _LibraryModule(_Module):
    """The stand-in for a library's module.

    NumPy's dispatch never sees `np.zeros`, so this is how it comes to return a tracer without being patched.
    """

    def __getattribute__(self, key: str) -> Any:
        environment, real, name, members = _state(self)
        if (member := members.get(key, UNREAD)) is UNREAD:
            if _is_of_its_class(real, key):
                return _missing(self, key)
            if not hasattr(real, key):
                environment.guard_function.require(f"not hasattr({name}, {key!r})")
            member = members[key] = libraries.capture_member(environment, getattr(real, key), f"{name}.{key}", key)
        if environment.is_dry_run or not issubclass(kind := type(member), type | np.ufunc):
            return member
        if kind is np.ufunc and next_attribute(sys._getframe(1)) in _UFUNC_METHODS:
            return SimpleNamespace(**{key: libraries.called_form(getattr(member, key)) for key in _UFUNC_METHODS})
        return (is_being_called(sys._getframe(1)) and libraries.called_form(member)) or member

    def __setattr__(self, key: str, *_: Any) -> None:
        refuse(f"changing `{_state(self)[1].__name__}.{key}` cannot be compiled. Do that outside the function.")

    __delattr__ = __setattr__


def capture_module(environment: Environment, real: ModuleType, name: str) -> Any:
    environment.require_same(name, real)
    if environment.is_dry_run and real.__name__ == _ASSERTION_HELPERS:
        return real
    copy = (_LibraryModule if is_library(real.__name__) else _UserModule)(environment, real, name)
    _state(copy)[3].update(environment.output.members_of(real))
    return environment.remember(real, name, copy)


def _fails(load: Callable[[], Any]) -> bool:
    try:
        load()
    except ImportError:
        return True
    return False


def _import(
    environment: Environment, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
) -> Any:
    if level:
        name = importlib.util.resolve_name("." * level + name, globals["__package__"])
    load, guard_function = partial(outside_trace, __import__, name, None, None, fromlist), environment.guard_function
    if fromlist == [] and globals is not None and locals is globals:  # this is how C code asks for its own modules
        return load()
    try:
        module = load()
    except ImportError:
        guard_function.require(
            f"{guard_function.constant(_fails)}({guard_function.constant(load)})",
            f"whether {name} can be imported changes",
        )
        raise
    modules = guard_function.constant(sys.modules)
    guard_function.require(f"{name!r} in {modules}")
    return environment.capture(module, f"{modules}[{name if fromlist else name.partition('.')[0]!r}]", name)
