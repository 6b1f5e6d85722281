"""Sets. One that is only asked what it holds is asked again by the guard function, and is never copied or compared.

Any other use has the call traced again with a copy, whose every item is guarded.
"""

from __future__ import annotations

import enum
import types
from collections.abc import Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from tracejit.errors import user_source
from tracejit.frontend.capture.containers import capture_key
from tracejit.frontend.capture.holders import FixedHolder
from tracejit.frontend.capture.immutables import is_constant, is_fixed
from tracejit.frontend.capture.logs import Log, LogHolder, holder_of
from tracejit.frontend.core.bytecode import sets_tested_in
from tracejit.frontend.core.numbers import Number
from tracejit.frontend.core.poison import is_poison
from tracejit.frontend.core.trace import active_trace
from tracejit.frontend.core.tracer import Tracer
from tracejit.frontend.library import known
from tracejit.frontend.scalars.membership import traced_membership

if TYPE_CHECKING:
    from tracejit.frontend.capture.environment import Environment


def _is_value(x: Any) -> bool:
    """Return whether it is a constant or a piece of a library, which stands for itself."""
    kind = type(x)
    return is_constant(x) or issubclass(kind, np.dtype | np.ufunc) or (kind is type and known.home_of(x) is not None)


def _counterpart(environment: Environment, key: Any) -> tuple[Any, str] | None:
    """Return the real object that is looked for, and the guard function's expression for it.

    None if it has none, or if its hash may depend on what traced code has done to it.
    """
    kind = type(key)
    if kind is Number:
        return environment.counterpart(key) if key.comes_from_data else (key.current, key.name)
    if kind is tuple:
        parts: list[Any] = [_counterpart(environment, item) for item in key]
        if any(part is None for part in parts):
            return None
        return tuple(real for real, _ in parts), f"({''.join(f'{text}, ' for _, text in parts)})"
    if id(key) in environment.origins and (kind.__hash__ is object.__hash__ or issubclass(kind, enum.Enum)):
        return environment.counterpart(key)
    return (key, environment.guard_function.constant(key)) if _is_value(key) or is_fixed(key) else None


def _holds(environment: Environment, members: set | frozenset, name: str, key: Any) -> bool | None:
    """Return whether a real set holds what `key` stands for, and guard the answer. None if that cannot be done."""
    guard_function, source = environment.guard_function, user_source()
    if (is_found := traced_membership(key, members)) is not None:
        frozen = guard_function.constant(frozenset(members))
        guard_function.require(f"{name} is {frozen} or {name} == {frozen}")
        return bool(is_found)
    if (found := _counterpart(environment, key)) is None:
        return None
    if type(key) is Number:
        environment.trace.loops.note_test(source, on_data=False)
    is_held = found[0] in members
    reason = f"the outcome of a test on {{}} at {source} changes"
    guard_function.require(f"{found[1]} {'in' if is_held else 'not in'} {name}", reason)
    return is_held


class _SetLog(Log):
    @staticmethod
    def methods(holder: LogHolder) -> dict[str, Any]:
        return {}

    def __contains__(self, key: Any) -> bool:
        holder = holder_of(self)
        is_held = _holds(holder.environment, holder.real, holder.name, key)
        return holder.read_whole() if is_held is None else is_held


class _LiteralSet(frozenset):
    """A set that is written out after `in`. Python's own would need the value of a number in order to hash it."""

    def __contains__(self, key: Any) -> bool:
        trace: Any = active_trace.get()
        if trace is not None and type(key) in (Number, Tracer, tuple) and not is_constant(key):
            members = frozenset(self)
            if (is_held := _holds(trace.environment, members, trace.guard_function.constant(members), key)) is not None:
                return is_held
        return frozenset.__contains__(self, key)


_literal = lru_cache(maxsize=1024)(_LiteralSet)  # so that the code objects of two traces are equal


def with_literal_sets(code: types.CodeType) -> types.CodeType:
    """Return code in which the sets that are written out after `in` can be asked about stand-ins."""

    def converted(constant: Any) -> Any:
        if type(constant) is types.CodeType:
            return with_literal_sets(constant)
        return _literal(constant) if type(constant) is frozenset and constant in sets_tested_in(code) else constant

    constants = tuple(map(converted, code.co_consts))
    return code if all(new is old for new, old in zip(constants, code.co_consts)) else code.replace(co_consts=constants)


class _OrderedSet(set):
    """The copy of a set that would otherwise list its items in another order than the original."""

    order: list[Any]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return set

    def __iter__(self) -> Iterator[Any]:
        return iter(self.order)

    def __repr__(self) -> str:
        return f"{{{repr(self.order)[1:-1]}}}"


def capture_set(environment: Environment, real: set | frozenset, name: str, label: str) -> Any:
    """Return the stand-in for a set, or None if it is read whole and has items that cannot be copied.

    Equal sets may list their items in different orders, so the order is guarded.
    """
    guard_function = environment.guard_function
    if label not in environment.history.read_lists and not environment.is_dry_run:
        environment.holders.append(holder := LogHolder(environment, real, name, label, _SetLog))
        return environment.remember(real, name, holder.copy, mutable=True, rarely_aliased=True)
    items = list(real)
    if all(type(item) is str for item in items):
        guard_function.require(f"[*{name}] == {guard_function.constant(items)}")
    elif all(map(is_constant, items)):
        guard_function.require(f"repr([*{name}]) == {repr(items)!r}")
    else:
        parts = zip(items, guard_function.unpack(name, len(items)))
        items = [capture_key(environment, item, part, label) for item, part in parts]
        if any(map(is_poison, items)):
            return None
    if type(real) is frozenset:
        return real if all(copy is item for copy, item in zip(items, real)) else None
    if list(copy := set(items)) != items:
        copy = _OrderedSet(items)
        copy.order = items
    environment.holders.append(FixedHolder(name, copy, set(items)))
    return environment.remember(real, name, copy, mutable=True)
