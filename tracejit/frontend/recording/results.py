"""Spells what traced code returned or stored as real objects."""

from __future__ import annotations

import functools
import re
import types
from collections import OrderedDict, defaultdict, deque
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np

from tracejit.errors import is_library
from tracejit.frontend.capture.classes import VALUE_BASES, slot_names
from tracejit.frontend.capture.environment import Environment
from tracejit.frontend.capture.holders import UNREAD, read_slot
from tracejit.frontend.capture.immutables import PLAIN, is_fixed
from tracejit.frontend.capture.instances import RECORDS
from tracejit.frontend.core.numbers import Number
from tracejit.frontend.core.opaque import Opaque, referent_of
from tracejit.frontend.core.poison import contents_of, is_list_stand_in
from tracejit.frontend.core.trace import refuse
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.core.wrapper import Wrapper
from tracejit.frontend.effects.clocks import Reading, name_of_reading
from tracejit.frontend.effects.draws import CapturedGenerator, call_method, name_of
from tracejit.frontend.effects.output import MARKER, FormatString
from tracejit.frontend.library.known import home_of, is_pure_ufunc, is_users_class
from tracejit.frontend.library.replacement import Replacement, replaced_by
from tracejit.frontend.records import RecordArray, Records, copy_other_fields
from tracejit.frontend.scalars.choices import Choice, sides_of
from tracejit.ir.dtypes import bfloat16_type
from tracejit.tree import FrozenDict

_CONSTANTS = (float, complex, np.generic, np.dtype, np.ufunc, Decimal, Fraction, re.Pattern, np.finfo, np.iinfo)
_BASES = (tuple, list, OrderedDict, defaultdict, dict, types.SimpleNamespace, *VALUE_BASES, object)


def _is_constant(x: Any) -> bool:
    """Return whether it is a value or a piece of a library, which every call may return as it is."""
    if issubclass(kind := type(x), _CONSTANTS):
        is_mutable = kind is np.void or (kind is np.ufunc and not is_pure_ufunc(x))
        return not (is_mutable or is_users_class(kind))
    if issubclass(kind, Wrapper):
        return type(x.function) is types.FunctionType and is_library(x.function.__module__)
    if kind is types.FunctionType and x.__globals__.get("__name__", "").startswith("tracejit."):
        return is_library(x.__module__) and not x.__module__.startswith("tracejit.frontend")
    return not kind.__module__.startswith("tracejit.frontend") and (is_fixed(x) or (callable(x) and bool(home_of(x))))


class Results:
    def __init__(self, environment: Environment) -> None:
        self._environment, self._guard_function = environment, environment.guard_function
        self._names = dict(environment.origins)
        self._spelled: list[Any] = []  # keeps the ids in `_names` in use
        self.tracers: dict[str, Tracer | Records] = {}
        self.opaque: list[Opaque] = []
        self.lines: list[str] = []  # to follow those that define the tracers' names

    def has_spelled(self, x: Any) -> bool:
        return id(x) in self._names

    def spell_result(self, x: Any) -> str:
        """Return the guard function's expression for the function's result.

        Another library's array is returned as a NumPy array, although it stays itself where it is stored.
        """
        if not (views := self._environment.views):
            return self.spell(x)
        originals = {key: self._names.pop(key) for key in (*views, *self._environment.tuples_with_views)}
        self._names |= views
        spelled = self.spell(x)
        self._names |= originals
        return spelled

    def spell(self, x: Any) -> str:
        """Return the guard function's expression for the real counterpart of `x`. One object stays one object."""
        kind, guard_function = type(x), self._guard_function
        if kind is Number:
            return x.name
        if kind is Opaque:
            self.opaque.append(x)
            return referent_of(x).name
        if id(x) in self._names:
            return self._names[id(x)]
        if kind is Reading:
            return name_of_reading(x)
        if kind is Choice:
            is_first, first, second, _ = sides_of(x)
            return (
                f"({self.spell(first)} if {self.spell(Tracer.holding(is_first, (), bool))} else {self.spell(second)})"
            )
        if kind is FormatString or (kind is str and self._environment.output.texts):
            return self._text(x)
        if kind in PLAIN or kind is bfloat16_type() or _is_constant(x):
            return guard_function.constant(x)
        if kind is CapturedGenerator:
            return name_of(x)
        if kind is Replacement:
            return guard_function.constant(replaced_by(x))
        self._spelled.append(x)
        name = self._names[id(x)] = guard_function.fresh()
        if kind is Tracer:
            self.tracers[name] = x
        elif kind is RecordArray:
            self._build_records(name, contents_of(x))
        elif is_list_stand_in(x):
            make, arguments = contents_of(x).recipe()
            self.lines.append(f"{name} = {guard_function.constant(make)}(*{self.spell(arguments)})")
        elif kind is np.ndarray and not x.dtype.hasobject:
            self.lines.append(f"{name} = {guard_function.constant(x.copy(order='K'))}.copy(order='K')")
        elif kind is functools.partial and x.func is call_method and len(x.args) == 2:
            method, generator = x.args
            owner = (
                self.spell(generator) if type(generator) is CapturedGenerator else guard_function.constant(generator)
            )
            self.lines.append(f"{name} = {owner}.{method}")
        elif kind is functools.partial:
            parts = f"{self.spell(x.func)}, *{self.spell(x.args)}, **{self.spell(x.keywords)}"
            self.lines.append(f"{name} = {guard_function.constant(kind)}({parts})")
            self.lines += [f"{name}.__dict__.update({self.spell(dict(vars(x)))})"] * bool(vars(x))
        elif kind is types.MethodType:
            self.lines.append(f"{name} = {guard_function.constant(kind)}(*{self.spell((x.__func__, x.__self__))})")
        elif kind in (set, frozenset):
            self.lines.append(f"{name} = {kind.__name__}({self.spell(list(x))})")
        elif kind is deque:
            self.lines.append(f"{name} = {guard_function.constant(deque)}({self.spell(list(x))}, {x.maxlen})")
        elif kind is FrozenDict:
            self.lines.append(f"{name} = {guard_function.constant(kind)}({self.spell(dict(x))})")
        elif kind is slice:
            self.lines.append(f"{name} = slice(*{self.spell((x.start, x.stop, x.step))})")
        elif issubclass(kind, BaseException):
            self._build_exception(name, x)
        else:
            self._build(name, x)
        return name

    def _build_records(self, name: str, records: Records) -> None:
        """Add the lines that make a record array, or those fields of a new one that the program does not compute."""
        constant = self._guard_function.constant
        if records.owns:
            self.tracers[name] = records
        if records.origin is not None:
            origin = f"{constant(records.origin[0])}(*{self.spell(records.origin[1])})"
            self.lines.append(
                f"{constant(copy_other_fields)}({name}, {origin})" if records.owns else f"{name} = {origin}"
            )

    def _text(self, text: str) -> str:
        parts = MARKER.split(text)
        spelled = [repr(str(part)) for part in parts]
        for place in range(1, len(parts), 3):
            function, args = self._environment.output.texts[int(parts[place + 1])]
            made = f"{self._guard_function.constant(function)}({', '.join(map(self.spell, args))})"
            spelled[place : place + 2] = made if parts[place] == "\t" else f"repr({made})[1:-1]", "''"
        return f"''.join(({', '.join(spelled)},))"

    def _require_real_class(self, kind: type, is_offered: bool) -> None:
        if not (is_offered or id(kind) in self._environment.origins):
            refuse(
                f"a {kind.__qualname__} made in the function cannot be returned or stored. "
                "Use arrays and numbers, in containers or in instances of a class defined outside the function.",
                is_opaque=kind.__module__ != "builtins" and is_library(kind.__module__),
            )

    def _build_exception(self, name: str, error: BaseException) -> None:
        kind = type(error)
        self._require_real_class(kind, not is_users_class(kind))
        base, args = (
            self._guard_function.constant(next(b for b in kind.__mro__ if not is_users_class(b))),
            self.spell(error.args),
        )
        self.lines += [f"{name} = {base}.__new__({self.spell(kind)}, *{args})", f"{base}.__init__({name}, *{args})"]
        self.lines.append(f"{name}.__dict__.update({self.spell({**vars(error)})})")
        if error.__cause__ is not None:
            self.lines.append(f"{name}.__cause__ = {self.spell(error.__cause__)}")

    def _build(self, name: str, x: Any) -> None:
        """Add the lines that build a container or an object that traced code made.

        It is created empty first, since it may hold itself.
        """
        kind = type(x)
        base: Any = next(base for base in _BASES if issubclass(kind, base))
        is_result_type = base is tuple and is_library(kind.__module__)  # such as what np.linalg.svd returns
        self._require_real_class(kind, (kind is base and base is not object) or kind in RECORDS or is_result_type)
        real_kind, real_base = self.spell(kind), self._guard_function.constant(base)
        if base is tuple:
            items = "(" + "".join(f"{self.spell(item)}, " for item in tuple.__iter__(x)) + ")"
            self.lines.append(f"{name} = {items if kind is tuple else f'tuple.__new__({real_kind}, {items})'}")
        else:
            value = map(self.spell, base.__getnewargs__(x) if base in VALUE_BASES else ())
            self.lines.append(f"{name} = {real_base}.__new__({', '.join([real_kind, *value])})")
        if base is list:
            self.lines.append(f"list.extend({name}, [{', '.join(map(self.spell, list.copy(x)))}])")
        elif issubclass(base, dict):
            store = f"{name}[{{}}] = {{}}" if kind is base else f"{real_base}.__setitem__({name}, {{}}, {{}})"
            for key, item in base.items(x):
                self.lines.append(store.format(self.spell(key), self.spell(item)))
        if base is types.SimpleNamespace:
            self.lines.append(f"{name}.__dict__.update({self.spell(dict(vars(x)))})")
        elif (attributes := read_slot(x, "__dict__")) is not UNREAD:
            self.lines.append(f"object.__setattr__({name}, '__dict__', {self.spell(attributes)})")
        for key in slot_names(kind) + ["default_factory"] * (base is defaultdict):
            if (item := read_slot(x, key)) is not UNREAD:
                self.lines.append(f"object.__setattr__({name}, {key!r}, {self.spell(item)})")
