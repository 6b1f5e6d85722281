"""Clones of the user's classes.

A class is cloned with its bases, so that its methods, `super()` included, see the traced world. No hook of the
user's (a metaclass's `__new__`, `__init_subclass__`) runs for a clone. Its members are captured when they are first
looked up, so those that a call never uses cost it no guards.
"""

from __future__ import annotations

import abc
import argparse
import collections.abc
import functools
import numbers
import sys
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from tracejit import foreign
from tracejit.errors import is_foreign
from tracejit.frontend.capture.builtin_functions import Supplement
from tracejit.frontend.capture.holders import UNREAD, Change, Holder
from tracejit.frontend.core.mentions import EVERYTHING
from tracejit.frontend.core.poison import Descriptor, is_poison, untraceable
from tracejit.frontend.core.trace import refuse
from tracejit.frontend.core.wrapper import Wrapper
from tracejit.frontend.library.known import is_users_class

if TYPE_CHECKING:
    from tracejit.frontend.capture.environment import Environment

VALUE_BASES = (int, float, str)
_PLAIN_BASES = (type, tuple, list, dict, *VALUE_BASES, types.SimpleNamespace, *argparse.Namespace.__mro__)
_PLAIN_BASE_MODULES = ("abc", "collections", "collections.abc", "contextlib", "enum", "numbers", "typing")
_AT_CREATION = ("__module__", "__doc__", "__slots__", "__orig_bases__")
_KEPT_BY_PYTHON = ("__dict__", "__weakref__", "__abstractmethods__", "_abc_impl", "__slotnames__")
_REFUSED = ("__abstractmethods__", "__orig_bases__", "__subclasshook__", "__weakref__", "_abc_impl", "_dump_registry")
_DESCRIPTIVE = ("__name__", "__qualname__", "__module__", "__doc__", "__base__", "__bases__", "__mro__")
_CALLED_UNBOUND = ("__getattribute__", "__getattr__")
_ABSTRACT = [getattr(module, name) for module in (collections.abc, numbers) for name in module.__all__]
_ACCESSORS = {
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel", "__doc__"),
    functools.cached_property: ("func",),
}


def _is_plain_base(kind: type) -> bool:
    is_plain = kind in _PLAIN_BASES or kind.__module__ in _PLAIN_BASE_MODULES or issubclass(kind, BaseException)
    return is_plain and kind is not collections.deque


def is_clonable(kind: type) -> bool:
    """Return whether it is the user's, and all the state of its instances can be seen."""
    bases = [*kind.__mro__, *type(kind).__mro__]
    return is_users_class(kind) and all(is_users_class(base) or _is_plain_base(base) for base in bases)


def is_foreign_container(real: Any, home: str) -> bool:
    """Return whether it is, or is the class of, a table or an array of another installed package than `home`'s.

    Such a package's Python is mostly bookkeeping, which is slow to trace and depends on every label.
    """
    kind = real if issubclass(type(real), type) else type(real)
    owners = [base for base in kind.__mro__ if "__array__" in vars(base) and is_users_class(base)]
    files = [getattr(sys.modules.get(base.__module__), "__file__", None) or "" for base in owners]
    return any(is_foreign(file, home) for file in files) and not foreign.is_dlpack_type(kind)


def slot_names(kind: type) -> list[str]:
    members = [item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items()]
    return [key for key, member in members if isinstance(member, types.MemberDescriptorType)]


def reads_lazily(kind: type) -> bool:
    """Return whether attributes can be captured on first use, which they cannot if the class defines `__getattribute__`
    or calls `object`'s.
    """
    members = [item for base in filter(is_users_class, kind.__mro__) for item in vars(base).items()]
    return not issubclass(kind, type) and not any(
        "__getattribute__" in (key, *(member.__code__.co_names if type(member) is types.FunctionType else ()))
        for key, member in members
    )


class _DocstringOf:
    """A clone's `__doc__`, which is the original's whenever it is read."""

    def __init__(self, real: type) -> None:
        self._real = real

    def __get__(self, instance: Any, owner: type) -> str | None:
        return self._real.__doc__


class _Lazy:
    """A member that is captured when it is first looked up."""

    def __init__(self, capture: Callable[[], Any]) -> None:
        object.__setattr__(self, "capture", functools.cache(capture))

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        captured = _resolved(self)
        return type(captured).__get__(captured, instance, owner) if hasattr(type(captured), "__get__") else captured

    def __getattribute__(self, name: str) -> Any:
        """Answer for the member, to code that takes it straight out of the class's dictionary."""
        return getattr(_resolved(self), name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _resolved(self)(*args, **kwargs)

    def __contains__(self, item: Any) -> bool:
        return item in _resolved(self)

    def __getitem__(self, key: Any) -> Any:
        return _resolved(self)[key]


def _resolved(member: _Lazy) -> Any:
    return object.__getattribute__(member, "capture")()


class _CloneMethod(Supplement, partial):
    """A method that only the clone has."""

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)


class _ClassMethod(Supplement, classmethod):
    pass


class _StaticMethod(Supplement, staticmethod):
    pass


@dataclass(eq=False)
class _ClassHolder(Holder):
    before: dict[str, Any]

    def _members(self) -> dict[str, Any]:
        members = {key: member for key, member in vars(self.copy).items() if key not in _KEPT_BY_PYTHON}
        return members | {"__name__": self.copy.__name__, "__qualname__": self.copy.__qualname__}

    def set(self, key: str, member: Any) -> None:
        """Give the clone a member, which does not count as a change."""
        type.__setattr__(self.copy, key, member)
        if key == "__annotations__":  # which Python 3.14 files under another name
            self.before |= {name: item for name, item in vars(self.copy).items() if item is member}
        else:
            self.before[key] = member

    def begin(self) -> None:
        self.before, self._bases = self._members(), self.copy.__bases__

    def changes(self) -> list[Change]:
        if self.copy.__bases__ is not self._bases:
            refuse("changing the bases of a class cannot be compiled. Do that outside the function.")
        now = self._members()
        return [Change(f"type.__delattr__({self.name}, {{}})", [key]) for key in self.before if key not in now] + [
            Change(f"type.__setattr__({self.name}, {{}}, {{}})", [key, member])
            for key, member in now.items()
            if member is not self.before.get(key, UNREAD)
        ]


def capture_class(environment: Environment, real: type, name: str) -> Any:
    environment.require_same(name, real)
    if not is_clonable(real):
        return environment.remember(real, name, untraceable(real, f"the class {real.__qualname__}"))

    def cloned(kind: type) -> Any:
        return environment.capture_constant(kind) if is_clonable(kind) else kind

    metaclass, bases = cloned(type(real)), tuple(map(cloned, real.__bases__))
    if (clone := environment.copy_of(real)) is not None:  # a base's member led here first
        return clone
    members = {key: value for key, value in vars(real).items() if key in _AT_CREATION}
    if type(members.get("__doc__")).__module__ == "dataclasses":  # Python 3.15 writes it when it is first read
        members["__doc__"] = _DocstringOf(real)
    create: Any = abc.ABCMeta.__new__ if issubclass(metaclass, abc.ABCMeta) else type.__new__
    with environment.cloning():
        clone = create(metaclass, real.__name__, bases, members | {"__qualname__": real.__qualname__})
    holder = _ClassHolder(name, environment.remember(real, name, clone), {})
    environment.holders.append(holder)
    holder.begin()
    table = environment.guard_function.constant(vars(real))
    environment.guard_function.require(
        f"[*{table}] == {list(vars(real))!r}", f"the members of {real.__qualname__} change"
    )
    _add_members(environment, real, holder, table)
    for key, member in _supplements(environment, real, clone):
        holder.set(key, member)
    _guard_descriptions(environment, real, holder)
    return clone


def _add_members(environment: Environment, real: type, holder: _ClassHolder, table: str) -> None:
    eager, data = [], []
    for key, member in list(vars(real).items()):
        if key in (*_AT_CREATION, *_KEPT_BY_PYTHON, "__del__") or isinstance(member, types.MemberDescriptorType):
            continue
        capture = partial(_capture_member, environment, member, f"{table}[{key!r}]", f"{real.__qualname__}.{key}")
        holder.set(key, lazy := _Lazy(capture))
        # Python goes by the type of these, without looking them up.
        if member is None or key in _CALLED_UNBOUND or {"__set__", "__delete__"} & {*dir(type(member))}:
            eager.append((key, lazy))
        elif not isinstance(member, types.FunctionType | Wrapper):
            data.append((key, lazy))

    def resolve(members: Iterable[tuple[str, _Lazy]]) -> None:
        for key, lazy in members:
            if vars(holder.copy).get(key) is lazy:
                holder.set(key, _resolved(lazy))

    if "__init_subclass__" in vars(real):
        hook = vars(holder.copy)["__init_subclass__"]
        data = [pair for pair in data if pair[1] is not hook]
        holder.set("__init_subclass__", classmethod(partial(_init_subclass, environment, hook)))
    if isinstance(real, abc.ABCMeta):
        type.__setattr__(holder.copy, "__abstractmethods__", real.__abstractmethods__)
    resolve(eager)
    # Code that goes through the class's dictionary has to find the data itself there. Special names count if named.
    for key, lazy in data:
        is_special = key.startswith("_") and key.endswith("_")
        reveal = partial(environment.trace.mentions.when, [key], partial(resolve, [(key, lazy)]))
        environment.trace.mentions.when(EVERYTHING, reveal if is_special else partial(resolve, [(key, lazy)]))


def _init_subclass(environment: Environment, hook: _Lazy, kind: type, /, **options: Any) -> None:
    if not environment.is_cloning:
        _Lazy.__get__(hook, None, kind)(**options)


def _capture_member(environment: Environment, member: Any, expression: str, label: str) -> Any:
    kind = type(member)
    if kind in _ACCESSORS:
        environment.require_same(expression, member)
        parts = [getattr(member, part) for part in _ACCESSORS[kind]]
        copy = kind(*[environment.capture_constant(part, label) if callable(part) else part for part in parts])
        if isinstance(copy, functools.cached_property):
            copy.attrname = member.attrname
        return copy
    if kind.__module__ in ("collections", "_collections") and hasattr(kind, "__get__"):  # a field of a named tuple
        environment.require_same(expression, member)
        return member
    copy = environment.capture(member, expression, label)
    return Descriptor(copy) if is_poison(copy) and hasattr(kind, "__set__") else copy


def _supplements(environment: Environment, real: type, clone: type) -> Iterable[tuple[str, Any]]:
    """Return the members that make the clone and its instances answer as the originals would."""
    if reads_lazily(real) and not issubclass(real, BaseException):
        yield "__getattribute__", _CloneMethod(_read_attribute, environment, clone)
    if real.__repr__ is object.__repr__:
        yield "__repr__", _CloneMethod(_default_repr, environment, clone)
    if any("__del__" in vars(base) for base in real.__mro__):
        message = f"making a {real.__qualname__} cannot be compiled, since it has a `__del__`. Make it outside."
        yield "__new__", _StaticMethod(lambda *args, **kwargs: refuse(message))
    if isinstance(real, abc.ABCMeta):
        yield "__subclasshook__", _ClassMethod(partial(_subclass_hook, environment))


def _read_attribute(environment: Environment, clone: Any, self: Any, key: str) -> Any:
    """Capture one attribute of an instance.

    Attributes are captured as they are read, so those that a method ignores cost no guard and no retrace.
    """
    if (holder := environment.attributes.get(id(self))) is not None:
        if key in EVERYTHING and key.startswith("__"):
            holder.load_all()
        elif key != "__class__":
            holder.load(key)
    if clone in type(self).__mro__:  # it may be a mixin, before a base that has its own
        return super(clone, self).__getattribute__(key)
    return object.__getattribute__(self, key)


def _default_repr(environment: Environment, clone: Any, self: Any) -> str:
    inherited: Any = super(clone, self).__repr__ if clone in type(self).__mro__ else object.__repr__
    if getattr(inherited, "__objclass__", None) is not object:
        return inherited()
    if environment.original_of(self) is not self:
        environment.real_id(self)
    return object.__repr__(environment.original_of(self))


def _subclass_hook(environment: Environment, kind: type, other: type) -> Any:
    """Answer `issubclass` for a clone.

    Only the original knows what has been registered with it.
    """
    real, real_other, constant = (
        environment.original_of(kind),
        environment.original_of(other),
        environment.guard_function.constant,
    )
    if real is kind or (real_other is other and is_users_class(other)):
        return NotImplemented
    answer = issubclass(real_other, real)
    if real not in real_other.__mro__:
        environment.guard_function.require(f"issubclass({constant(real_other)}, {constant(real)}) is {answer}")
    return answer


_subclasses: Callable[[type], list[type]] = type.__subclasses__


def _guard_descriptions(environment: Environment, real: type, holder: _ClassHolder) -> None:
    """Guard a class's name, members and other descriptions.

    What can be asked about a class is guarded once traced code may ask it.
    """
    guard_function, when, name, clone = (
        environment.guard_function,
        environment.trace.mentions.when,
        environment.guard_function.constant(real),
        holder.copy,
    )

    def subclasses(kind: type) -> list[type]:
        made = [other for other in _subclasses(kind) if environment.original_of(other) is other]
        if (original := environment.original_of(kind)) is kind:
            return made
        spelled = f"(*type.__subclasses__({guard_function.constant(original)}),)"
        return [*environment.capture((*_subclasses(original),), spelled, "subclasses"), *made]

    def register(base: abc.ABCMeta) -> None:
        guard_function.require(f"issubclass({name}, {guard_function.constant(base)}) is {issubclass(real, base)}")
        if issubclass(real, base):
            base.register(clone)

    environment.guard_when_named(real, name, _DESCRIPTIVE)
    for base in _ABSTRACT:
        when([base.__name__], partial(register, base))
    if not hasattr(real, "__subclasses__") or isinstance(real.__subclasses__, types.BuiltinMethodType):
        when(["__subclasses__"], lambda: holder.set("__subclasses__", _ClassMethod(subclasses)))
    for key in _REFUSED:
        when([key], partial(refuse, f"`{key}` of a class cannot be compiled. Use it outside the function."))
    if isinstance(real, abc.ABCMeta) and not any("register" in vars(base) for base in real.__mro__):
        message = "registering with an abstract class cannot be compiled. Do that outside the function."
        when(["register"], lambda: holder.set("register", _ClassMethod(lambda *args: refuse(message))))
