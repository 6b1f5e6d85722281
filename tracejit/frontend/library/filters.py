"""Filters of warnings that traced code sets. Library steps and replayed warnings come later, and set them again."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from tracejit.frontend.core.trace import current_trace, refuse

_MESSAGE = "compiled code can ignore warnings, but not raise or record them. Test the values instead."


def _add_filter(add: Callable[..., None], action: str, *args: Any, **kwargs: Any) -> None:
    if action != "ignore":
        refuse(_MESSAGE)
    real = (trace := current_trace()).environment.original_of  # a category may be the clone of the user's
    args, kwargs = tuple(map(real, args)), {key: real(item) for key, item in kwargs.items()}
    add(action, *args, **kwargs)
    trace.filters += ((add, args, tuple(kwargs.items())),)


@contextmanager
def _catch_warnings(*, record: bool = False, module: Any = None, action: Any = None, **kinds: Any) -> Iterator[None]:
    if record or module:
        refuse(_MESSAGE)
    earlier = (trace := current_trace()).filters
    try:
        with warnings.catch_warnings():
            if action is not None:
                _add_filter(warnings.simplefilter, action, **kinds)
            yield
    finally:
        trace.filters = earlier


FILTERING: dict[str, Callable[..., Any]] = {
    "catch_warnings": _catch_warnings,
    "simplefilter": partial(_add_filter, warnings.simplefilter),
    "filterwarnings": partial(_add_filter, warnings.filterwarnings),
}


def may_raise(category: type[Warning]) -> bool:
    """Return whether the filters in force could turn a warning of this category into an exception."""
    for action, message, kind, module, line in warnings.filters:
        if issubclass(category, kind) and (action == "error" or not (message or module or line)):
            return action == "error"
    return False


def _call_filtered(filters: tuple, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with warnings.catch_warnings():
        for add, positional, keywords in filters:
            add("ignore", *positional, **dict(keywords))
        return function(*args, **kwargs)


def filtered(function: Callable[..., Any], filters: tuple) -> Callable[..., Any]:
    return partial(_call_filtered, filters, function) if filters else function
