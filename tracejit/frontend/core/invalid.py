"""For `debug_nans`: the NaNs of arithmetic on numbers, which happens in the guard function and never reaches the graph.

Whether each number is NaN becomes a guard, so a trace knows all of its NaNs and the lines that make them.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tracejit.errors import Source, user_source
from tracejit.frontend.core.guard_function import GuardFunction
from tracejit.ir.graph import current_builder

_is_watching: ContextVar[bool] = ContextVar("watching", default=False)
_origins: weakref.WeakKeyDictionary[GuardFunction, dict[str, Source | str]] = weakref.WeakKeyDictionary()


@contextmanager
def watching_numbers() -> Iterator[None]:
    token = _is_watching.set(True)
    try:
        yield
    finally:
        _is_watching.reset(token)


def nans_of(guard_function: GuardFunction) -> dict[str, Source | str]:
    """Return, for each computed number that is NaN, by name: the line that made it, or the label of an input
    that was.
    """
    return _origins.setdefault(guard_function, {})


def watch(result: Any, operands: Sequence[Any], function: Any) -> None:
    """Note where a NaN comes from.

    `result` is the `Number` that `function` has just computed from these.
    """
    if not _is_watching.get():
        return
    guard_function, origins = result.trace.guard_function, nans_of(result.trace.guard_function)
    for number in (*operands, result):
        is_nan = number.current != number.current
        guard_function.require(f"({number.name} != {number.name}) == {is_nan}", "whether {} is NaN changes")
    if result.current != result.current:
        given = [
            origins.get(x.name) or guard_function.labels.get(x.name, "") for x in operands if x.current != x.current
        ]
        operation = current_builder().source.operation if result.trace.depth else getattr(function, "__name__", "")
        origins[result.name] = given[0] if given else user_source(operation)
