"""How an object that stands for a function is pickled and copied: by name where a function would be."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

_IDENTITY = ("__module__", "__name__", "__qualname__", "__doc__")
_SENDING_CODE = ("cloudpickle", "dill")


def reduced(wrapper: Any, *arguments: Any) -> str | tuple:
    """Return the `__reduce__` of what `type(wrapper)(*arguments)` makes. Its traces stay behind."""
    # The function may still be unfinished when the wrapper is rebuilt, if it refers to the wrapper.
    identity = {key: vars(wrapper)[key] for key in _IDENTITY if key in vars(wrapper)}
    return _importable_name(wrapper) or (type(wrapper), arguments, identity)


def _importable_name(wrapper: Any) -> str | None:
    module, name = sys.modules.get(wrapper.__module__), getattr(wrapper, "__qualname__", "<nameless>")
    if module is None or (module.__name__ == "__main__" and _pickler_sends_code()):
        return None
    found: Any = module
    for part in name.split("."):
        found = getattr(found, part, None)
    if found is wrapper:
        return name
    # `pickle` cannot send a lambda or a closure at all, so any name that the wrapper has in its module is better.
    return next((key for key, item in vars(module).items() if item is wrapper), None) if "<" in name else None


def _pickler_sends_code() -> bool:
    """Return whether the pickler at work sends functions as code.

    Such picklers serve processes that have another `__main__`. Nothing but the stack tells which is at work.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        parts = frame.f_globals.get("__name__", "").split(".")
        if any(package in parts for package in _SENDING_CODE):
            return True
        if parts[0] not in ("tracejit", "pickle"):
            return False
        frame = frame.f_back
    return False
