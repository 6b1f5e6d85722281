"""The attribute names that traced code may use.

Reading `f.__name__` or `cls.__subclasses__` cannot be intercepted, and guarding every such attribute would slow each
call. Code names an attribute before it reads it, though, so the guard or the refusal is added when it is first named.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from types import CodeType

from tracejit.frontend.core.bytecode import deletes_attributes, reads_exceptions

_WORD = re.compile(r"\w+")
_LONGEST_PATH = 200  # of a string that may spell out attributes, as those of `attrgetter` and `format` do

ANY = "*"  # in place of a name that cannot be told
DELETING = ("delattr", "__delattr__")  # a `del` of an attribute counts as the first
CATCHING = ("except as", "push")  # `except ... as` counts as the first, and `ExitStack.push` hands an exception on
# Code that names one of these may read any attribute.
EVERYTHING = ("__dict__", "__dir__", "__getstate__", "__reduce__", "__reduce_ex__", "dir", "vars")


@lru_cache(maxsize=4096)
def names_used_by(code: CodeType) -> frozenset[str]:
    names, pending = set(code.co_names), list(code.co_consts)
    if deletes_attributes(code):
        names.add("delattr")
    if reads_exceptions(code):
        names.add(CATCHING[0])
    while pending:
        constant = pending.pop()
        if type(constant) is CodeType:
            names |= names_used_by(constant)
        elif type(constant) in (tuple, frozenset):
            pending += constant
        elif type(constant) is str and len(constant) <= _LONGEST_PATH and " " not in constant.strip("{}"):
            names.update(_WORD.findall(constant))
        elif type(constant) is str:
            names.update(word for field in re.findall(r"\{\w*\.[^{}]*\}", constant) for word in _WORD.findall(field))
    return frozenset(names)


class Mentions:
    def __init__(self) -> None:
        self._names: set[str] = set()
        self._waiting: dict[str, list[list[Callable[[], object]]]] = defaultdict(list)

    def add(self, names: Iterable[str]) -> None:
        self._names.update(new := set(names) - self._names)
        for name in sorted(new & self._waiting.keys()):
            for pending in self._waiting.pop(name, ()):
                if pending:
                    pending.pop()()

    def when(self, names: Iterable[str], action: Callable[[], object]) -> None:
        """Do `action` once, as soon as one of the names has been mentioned."""
        if not self._names.isdisjoint(names := tuple(names)):
            action()
            return
        pending = [action]
        for name in names:
            self._waiting[name].append(pending)

    def release(self) -> None:
        self._waiting.clear()
