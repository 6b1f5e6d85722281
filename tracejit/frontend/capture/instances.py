"""Copies of objects whose whole state is in their attributes, slots and items."""

from __future__ import annotations

import argparse
import collections
import dataclasses
import enum
import functools
import types
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tracejit.frontend.capture import containers
from tracejit.frontend.capture.classes import VALUE_BASES, is_clonable, reads_lazily, slot_names
from tracejit.frontend.capture.holders import UNREAD, Change, Holder, read_slot
from tracejit.frontend.core.trace import refuse
from tracejit.frontend.core.wrapper import Record

if TYPE_CHECKING:
    from tracejit.frontend.capture.environment import Environment

# The libraries' classes of that kind. They need no clone, since their methods reach nothing but the object.
RECORDS = (
    *(types.SimpleNamespace, argparse.Namespace, dataclasses.Field, dataclasses._DataclassParams),  # type: ignore[attr-defined]
    *(collections.ChainMap, collections.Counter, collections.OrderedDict, collections.UserDict, collections.UserList),
    *(functools.partialmethod, functools.singledispatchmethod, types.DynamicClassAttribute, enum.property),
)


@dataclass(eq=False)
class _InstanceHolder(Holder):
    """Replays an assignment to `__class__` or to `__dict__`."""

    kind: type
    attributes: Any

    def changes(self) -> list[Change]:
        pairs = (
            ("__class__", type(self.copy), self.kind),
            ("__dict__", read_slot(self.copy, "__dict__"), self.attributes),
        )
        return [
            Change(f"object.__setattr__({self.name}, {key!r}, {{}})", [now])
            for key, now, before in pairs
            if now is not before
        ]


def capture_instance(environment: Environment, real: Any, name: str, label: str) -> Any:
    """Return the copy of an object, or None if it has state that we cannot see."""
    kind = type(real)
    is_record = kind in RECORDS or Record in kind.__bases__
    if isinstance(real, BaseException) or not (is_record or is_clonable(kind)):
        return None
    clone = kind if is_record else environment.capture_constant(kind)
    if (copy := environment.copy_of(real)) is not None:  # it is a member of its own class
        environment.guard_function.require(f"{name} is {environment.origins[id(copy)]}")
        return copy
    if (copy := _without_attributes(environment, real, clone, name, label)) is None:
        return None
    if (attributes := read_slot(real, "__dict__")) is not UNREAD:
        _capture_attributes(environment, attributes, copy, name, label, lazily=not is_record and reads_lazily(kind))
    environment.capture_slots(real, name, copy, slot_names(kind), label)
    environment.holders.append(_InstanceHolder(name, copy, clone, read_slot(copy, "__dict__")))
    return copy


def _without_attributes(environment: Environment, real: Any, clone: type, name: str, label: str) -> Any:
    for base, capture in (
        (tuple, containers.capture_tuple),
        (list, containers.capture_list),
        (dict, containers.capture_dict),
    ):
        if issubclass(type(real), base):
            return capture(environment, real, clone, name, label)
    create: Any = next(base for base in (*VALUE_BASES, types.SimpleNamespace, object) if issubclass(type(real), base))
    value = create.__getnewargs__(real) if create in VALUE_BASES else ()
    if value:
        environment.guard_function.require(f"repr({create.__name__}.__getnewargs__({name})) == {repr(value)!r}")
    try:
        return environment.remember(real, name, create.__new__(clone, *value), mutable=True)
    except TypeError:  # a base keeps state of its own, as deque does
        return None


def _capture_attributes(environment: Environment, real: Any, owner: Any, name: str, label: str, lazily: bool) -> None:
    """Capture an object's attributes.

    The dict of attributes is an object like any other, which may be the owner itself or have other owners.
    """
    spelled = f"{name}.__dict__" if lazily else f"object.__getattribute__({name}, '__dict__')"
    if type(real) is dict and environment.copy_of(real) is None:
        copy = object.__getattribute__(owner, "__dict__")
        copy.update(dict.fromkeys(real, UNREAD))
        holder = environment.namespace(real, environment.guard_function.assign(spelled), copy, label)
    elif type(owner) is types.SimpleNamespace:
        refuse("a namespace whose `__dict__` has another name cannot be compiled. Use one of the two.")
    else:
        object.__setattr__(owner, "__dict__", environment.capture_whole(real, spelled, f"{label}.__dict__"))
        return
    environment.attributes[id(owner)] = holder
    if lazily:  # `object.__getattribute__` would go round the clone's own
        environment.trace.mentions.when(["__getattribute__"], holder.load_all)
    else:
        holder.load_all()
