"""Spells what traced code returned or stored as real objects."""

from __future__ import annotations

import enum
import functools
import types
from collections import OrderedDict, defaultdict, deque
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np

from tracejit.frontend.capture.classes import slot_names
from tracejit.frontend.capture.holders import UNREAD, read_slot
from tracejit.frontend.capture.libraries import is_library, stood_in_for
from tracejit.frontend.capture.world import PLAIN, World
from tracejit.frontend.random.draws import CapturedGenerator, name_of
from tracejit.frontend.replay.clocks import Reading, name_of_reading
from tracejit.frontend.replay.output import MARKER, Template
from tracejit.frontend.scalars.choices import Choice, sides_of
from tracejit.frontend.scalars.numbers import Number
from tracejit.frontend.trace import refuse
from tracejit.frontend.tracer import Tracer
from tracejit.frontend.wrapper import Immutable, Wrapper
from tracejit.ir.dtypes import bfloat16_type
from tracejit.tree import FrozenDict

_CONSTANTS = (
    float,
    complex,
    np.number,
    np.dtype,
    np.ufunc,
    enum.Enum,
    Immutable,
    Decimal,
    Fraction,
    np.finfo,
    np.iinfo,
)


class Results:
    def __init__(self, world: World) -> None:
        self._world, self._script = world, world.script
        self._names = dict(world.origins)
        self._spelled: list[Any] = []  # keeps the ids in `_names` in use
        self.tracers: dict[str, Tracer] = {}
        self.lines: list[str] = []  # to follow those that define the tracers' names

    def spell_result(self, x: Any) -> str:
        """Another library's array is returned as a NumPy array, although it stays itself where it is stored."""
        if not (views := self._world.views):
            return self.spell(x)
        originals = {key: self._names.pop(key) for key in (*views, *self._world.tuples_with_views)}
        self._names |= views
        spelled = self.spell(x)
        self._names |= originals
        return spelled

    def spell(self, x: Any) -> str:
        """The script's expression for the real counterpart of `x`. One object stays one object."""
        kind, script = type(x), self._script
        if kind is Number:
            return x.name
        if id(x) in self._names:
            return self._names[id(x)]
        if kind is Reading:
            return name_of_reading(x)
        if kind is Choice:
            is_first, first, second, _ = sides_of(x)
            return (
                f"({self.spell(first)} if {self.spell(Tracer.holding(is_first, (), bool))} else {self.spell(second)})"
            )
        if kind is Template or (kind is str and self._world.trace.texts):
            return self._text(x)
        if kind in PLAIN or kind is bfloat16_type() or issubclass(kind, _CONSTANTS) or self._is_library_code(x):
            return script.constant(x)
        if kind is CapturedGenerator:
            return name_of(x)
        if (function := stood_in_for(x)) is not None:
            return script.constant(function)
        self._spelled.append(x)
        name = self._names[id(x)] = script.fresh()
        if kind is Tracer:
            self.tracers[name] = x
        elif kind is np.ndarray and not x.dtype.hasobject:
            self.lines.append(f"{name} = {script.constant(x.copy(order='K'))}.copy(order='K')")
        elif kind is functools.partial:
            parts = f"{self.spell(x.func)}, *{self.spell(x.args)}, **{self.spell(x.keywords)}"
            self.lines.append(f"{name} = {script.constant(kind)}({parts})")
        elif kind is types.MethodType:
            self.lines.append(f"{name} = {script.constant(kind)}(*{self.spell((x.__func__, x.__self__))})")
        elif kind in (set, frozenset):
            self.lines.append(f"{name} = {kind.__name__}({self.spell(list(x))})")
        elif kind is deque:
            self.lines.append(f"{name} = {script.constant(deque)}({self.spell(list(x))}, {x.maxlen})")
        elif kind is FrozenDict:
            self.lines.append(f"{name} = {script.constant(kind)}({self.spell(dict(x))})")
        elif kind is slice:
            self.lines.append(f"{name} = slice(*{self.spell((x.start, x.stop, x.step))})")
        else:
            self._build(name, x)
        return name

    def _text(self, text: str) -> str:
        parts = MARKER.split(text)
        spelled = [repr(str(part)) for part in parts]
        for place in range(1, len(parts), 3):
            function, args = self._world.trace.texts[int(parts[place + 1])]
            made = f"{self._script.constant(function)}({', '.join(map(self.spell, args))})"
            spelled[place : place + 2] = made if parts[place] == "\t" else f"repr({made})[1:-1]", "''"
        return f"''.join(({', '.join(spelled)},))"

    @staticmethod
    def _is_library_code(x: Any) -> bool:
        x = x.function if issubclass(type(x), Wrapper) else x
        if type(x) is types.BuiltinFunctionType:
            return isinstance(x.__self__, types.ModuleType)
        return issubclass(type(x), type | types.FunctionType) and is_library(x.__module__)

    def _build(self, name: str, x: Any) -> None:
        """A container or an object that traced code made. It is created empty first, since it may hold itself."""
        kind = type(x)
        base: Any = next(
            b
            for b in (tuple, list, OrderedDict, defaultdict, dict, types.SimpleNamespace, object)
            if issubclass(kind, b)
        )
        is_result_type = base is tuple and is_library(kind.__module__)  # such as what np.linalg.svd returns
        if (kind is not base or base is object) and id(kind) not in self._world.origins and not is_result_type:
            refuse(
                f"a {kind.__qualname__} made in the function cannot be returned or stored. "
                "Use arrays and numbers, in containers or in instances of a class defined outside the function."
            )
        real_kind, real_base = self.spell(kind), self._script.constant(base)
        if base is tuple:
            items = "(" + "".join(f"{self.spell(item)}, " for item in tuple.__iter__(x)) + ")"
            self.lines.append(f"{name} = {items if kind is tuple else f'tuple.__new__({real_kind}, {items})'}")
        else:
            self.lines.append(f"{name} = {real_base}.__new__({real_kind})")
        if base is list:
            self.lines.append(f"list.extend({name}, [{', '.join(map(self.spell, list.copy(x)))}])")
        elif issubclass(base, dict):
            store = f"{name}[{{}}] = {{}}" if kind is base else f"{real_base}.__setitem__({name}, {{}}, {{}})"
            for key, item in base.items(x):
                self.lines.append(store.format(self.spell(key), self.spell(item)))
        if (attributes := read_slot(x, "__dict__")) is not UNREAD:
            self.lines.append(f"{name}.__dict__.update({self.spell(dict(attributes))})")
        for key in slot_names(kind) + ["default_factory"] * (base is defaultdict):
            if (item := read_slot(x, key)) is not UNREAD:
                self.lines.append(f"object.__setattr__({name}, {key!r}, {self.spell(item)})")
