"""The kinds of our own objects that capture has to recognise."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

from tracejit.frontend.core.trace import active_trace


class WrappedAnnotations:
    """The `__annotations__` of an object that `functools.update_wrapper` was applied to: those of its function.

    From Python 3.14 on, annotations are lazy, and `update_wrapper` no longer copies them.
    """

    def __get__(self, wrapper: Any, owner: type) -> dict[str, Any]:
        while "__annotations__" not in getattr(wrapper, "__dict__", ()) and hasattr(wrapper, "__wrapped__"):
            wrapper = wrapper.__wrapped__
        return getattr(wrapper, "__annotations__", {})


class Wrapper:
    """A callable that, inside a trace, is just the function that it wraps."""

    def __init__(self, function: Callable[..., Any], precision: str = "default") -> None:
        self.function, self.precision = function, precision

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.precision == "highest" and (trace := active_trace.get()) is not None:
            trace.needs_highest = True
        return self.function(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)


class Record:
    """The base of objects whose whole state is in their attributes, and whose methods reach nothing else.

    A trace gets a copy of the object, with each attribute captured.
    """


class Immutable:
    """The base of objects that need no copy in a trace.

    It never changes and holds no tracer, so it passes in and out of traces as it is.
    """
