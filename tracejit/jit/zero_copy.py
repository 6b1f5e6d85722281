"""Runs a function in plain NumPy, with views in place of other libraries' arrays, as it would be traced.

The function may change the containers and objects that it reaches, so it has to be given the real ones. Each such
array in them is therefore exchanged for its view while the call lasts, and put back wherever the view is found then.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import sys
import threading
import types
import zlib
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tracejit import foreign, tree
from tracejit.errors import user_source
from tracejit.frontend.capture.classes import slot_names
from tracejit.frontend.capture.holders import UNREAD, read_slot
from tracejit.frontend.core.bytecode import names_in
from tracejit.frontend.core.wrapper import Wrapper
from tracejit.frontend.library.known import is_library

_LEAVES = frozenset((type(None), bool, int, float, complex, str, bytes, np.ufunc, np.float32, np.float64, np.int64))
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    functools.cached_property: ("func",),
    Wrapper: ("function",),
    tree.FrozenDict: ("_items",),
}
_NOTE = (
    "A compiled function sees tensors and other libraries' arrays as NumPy arrays, so it needs no `.numpy()`. "
    "Use their own methods and functions outside it."
)


@dataclass
class _Loan:
    original: Any
    substitute: Any  # a view, or a tuple that holds one
    calls: int = 0  # that use it: threads share what they capture


_loans: dict[int, _Loan] = {}  # by the substitute's id
_exchanging = threading.RLock()


def _renew_lock() -> None:
    """The thread that held it does not exist in a forked child."""
    global _exchanging
    _exchanging = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


@functools.lru_cache(maxsize=1024)
def _is_installed(package: str) -> bool:
    return is_library(package) or "-packages" in (getattr(sys.modules.get(package), "__file__", None) or "")


def _package(module_name: Any) -> str:
    return module_name.partition(".")[0] if type(module_name) is str else ""


class _Walk:
    """Visits what a function's code can reach, without running any of it, and stores what `exchange` returns.

    It stays out of installed packages other than the function's own, which need their arrays as they are.
    """

    def __init__(self, function: Any, exchange: Callable[[Any], Any], rebuild: Callable[[Any, list], Any]) -> None:
        self._exchange, self._rebuild = exchange, rebuild
        self._home = _package(getattr(function, "__module__", None))
        self._seen: dict[int, tuple[Any, Any]] = {}
        self._waiting: list[Any] = []

    def through(self, *roots: Any) -> list[Any]:
        results = [*map(self._visit, roots)]
        while self._waiting:
            self._open(self._waiting.pop())
        return results

    def finish(self) -> list[Any]:
        """Let go of what was visited, and return it. An object with a `__del__` is left out, so that it can die."""
        visited = [item for item, _ in self._seen.values() if not hasattr(type(item), "__del__")]
        self._seen.clear()
        return visited

    def _visit(self, item: Any) -> Any:
        if type(item) in _LEAVES:
            return item
        if id(item) not in self._seen:
            if type(result := self._exchange(item)) is not np.ndarray:
                self._waiting.append(result)
            if issubclass(type(result), tuple):
                before = list(tuple.__iter__(result))
                if any(map(operator.is_not, after := [*map(self._visit, before)], before)):
                    result = self._rebuild(result, after)
            self._seen[id(item)] = item, result
        return self._seen[id(item)][1]

    def _update(self, places: Iterable[tuple[Any, Any]], store: Callable[[Any, Any], None]) -> None:
        for key, item in list(places):
            if item is not UNREAD and (result := self._visit(item)) is not item:
                store(key, result)

    def _update_slots(self, owner: Any, keys: Iterable[str]) -> None:
        self._update(((key, read_slot(owner, key)) for key in keys), functools.partial(object.__setattr__, owner))

    def _is_followed(self, module_name: Any) -> bool:
        package = _package(module_name)
        return not _is_installed(package) or (package == self._home and not is_library(package))

    def _open(self, item: Any) -> None:
        kind = type(item)
        for base in (list, deque):
            if issubclass(kind, base) and not _LEAVES.issuperset(map(type, base.__iter__(item))):
                self._update(enumerate(base.__iter__(item)), functools.partial(base.__setitem__, item))
        if issubclass(kind, dict):
            self._update(dict.items(item), functools.partial(dict.__setitem__, item))
        if kind is types.FunctionType:
            self._open_function(item)
        elif issubclass(kind, functools.partial):
            self._visit(item.func), self._visit(item.keywords)
            if (args := self._visit(item.args)) is not item.args:
                item.__setstate__((item.func, args, item.keywords, vars(item)))
        elif issubclass(kind, type):
            for base in item.__mro__:
                if self._is_followed(base.__module__):
                    self._update(vars(base).items(), functools.partial(type.__setattr__, base))
        elif parts := next((parts for base, parts in _PARTS.items() if issubclass(kind, base)), None):
            for part in parts:
                self._visit(getattr(item, part))
        elif self._is_record(kind):
            self._visit(kind), self._visit(read_slot(item, "__dict__"))
            self._update_slots(item, slot_names(kind))

    def _is_record(self, kind: type) -> bool:
        if kind is types.SimpleNamespace or (kind.__module__, kind.__name__) == ("argparse", "Namespace"):
            return True
        if not self._is_followed(kind.__module__) or foreign.is_dlpack_type(kind):
            return False
        return all(self._is_followed(base.__module__) or is_library(base.__module__) for base in kind.__mro__)

    def _open_function(self, function: types.FunctionType) -> None:
        if not self._is_followed(function.__globals__.get("__name__")):
            self._visit(vars(function).get("__wrapped__"))
            return
        names, spaces = names_in(function.__code__), [function.__globals__]
        cells = function.__closure__ or ()
        held = [read_slot(cell, "cell_contents") for cell in cells]
        for space in spaces:  # which grows by the user's modules that are named
            places = [(name, space[name]) for name in names if name in space]
            self._update(places, space.__setitem__)
            for item in [*held, *(item for _, item in places)]:
                is_followed = type(item) is types.ModuleType and self._is_followed(item.__name__)
                if is_followed and all(vars(item) is not other for other in spaces):
                    spaces.append(vars(item))
        for cell in cells:
            self._update_slots(cell, ["cell_contents"])
        self._update_slots(function, ["__defaults__", "__kwdefaults__", "__dict__"])


class _Census:
    """Whether the process has a class of other libraries' arrays at all. If not, a call in NumPy needs no walk.

    The classes are gone through again after each import, and whenever a function has been traced.
    """

    def __init__(self) -> None:
        self._modules, self._has_dlpack_arrays = 0, False

    def outdate(self) -> None:
        self._modules = 0

    def has_dlpack_arrays(self) -> bool:
        if self._modules != (count := len(sys.modules)):
            self._has_dlpack_arrays, self._modules = self._has_dlpack_arrays or self._finds_dlpack_array(), count
        return self._has_dlpack_arrays

    @staticmethod
    def _finds_dlpack_array() -> bool:
        seen, pending = set[int](), [object]
        while pending:
            members = _members_of(kind := pending.pop())
            is_abstract = members.get("_is_protocol", False)
            if "__dlpack__" in members and not is_abstract and not is_library(_package(kind.__module__)):
                return True
            found = [other for other in type.__subclasses__(kind) if id(other) not in seen]
            seen.update(map(id, found))
            pending += found
        return False


_members_of = vars(type)["__dict__"].__get__  # which no metaclass can intercept
census = _Census()


def reaches_dlpack_arrays(function: Callable[..., Any], args: tuple, kwargs: dict) -> bool:
    found = []

    def notice(item: Any) -> Any:
        if id(item) in _loans or foreign.is_dlpack_type(type(item)):
            found.append(item)
        return item

    with _exchanging, contextlib.suppress(RecursionError):
        _Walk(function, notice, lambda original, _: original).through(function, args, kwargs)
    return bool(found)


def note_views(error: Exception, function: Callable[..., Any], args: tuple, kwargs: dict) -> None:
    """Code that was written for a tensor fails on its view, with a complaint about an array that it never mentions."""
    is_puzzling = isinstance(error, AttributeError | TypeError) and "ndarray" in str(error)
    if is_puzzling and _NOTE not in getattr(error, "__notes__", ()) and reaches_dlpack_arrays(function, args, kwargs):
        error.add_note(_NOTE)


class _Lender:
    def __init__(self) -> None:
        self.loans: list[_Loan] = []
        self.has_met_autograd = False

    def _lend(self, loan: _Loan) -> Any:
        loan.calls += 1
        self.loans.append(_loans.setdefault(id(loan.substitute), loan))
        return loan.substitute

    def exchange(self, item: Any) -> Any:
        if id(item) in _loans:
            return self._lend(_loans[id(item)])
        try:
            view = foreign.as_numpy(item)
        except (BufferError, foreign.NeedsAutograd) as error:
            self.has_met_autograd |= type(error) is foreign.NeedsAutograd
            return item  # it may never be used
        return item if view is item else self._lend(_Loan(item, view))

    def rebuild(self, original: tuple, items: list[Any]) -> Any:
        return self._lend(_Loan(original, _tuple_like(original, items)))

    def take_back(self, function: Callable[..., Any], lent_from: list[Any]) -> None:
        for loan in self.loans:
            loan.calls -= 1
        if ended := {id(loan.substitute): loan.original for loan in self.loans if not loan.calls}:
            for key in ended:
                del _loans[key]
            # By now a container may be out of the function's reach, and still in the caller's.
            _Walk(function, lambda item: ended.get(id(item), item), _tuple_like).through(*lent_from)


def _tuple_like(original: tuple, items: list[Any]) -> tuple:
    rebuilt = tuple.__new__(type(original), items)
    if (attributes := read_slot(original, "__dict__")) is not UNREAD:
        rebuilt.__dict__ = attributes
    return rebuilt


def _is_versioned(loan: _Loan) -> bool:
    """Whether autograd has to be told if it is written. NumPy keeps no record of writes, so its contents must show."""
    return foreign.is_tensor(loan.original) and loan.substitute.flags.writeable


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def run_on_views(function: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    lender, kwargs, checksums = _Lender(), dict(kwargs), []
    walk, lent_from = _Walk(function, lender.exchange, lender.rebuild), []
    try:
        with _exchanging:
            try:
                *given, _, _ = walk.through(*args, kwargs, function)
            finally:
                lent_from = walk.finish() * bool(lender.loans)
        if lender.has_met_autograd:
            for tensor in filter(foreign.is_tensor, tree.leaves((args, kwargs))):
                foreign.require_detached(tensor)
        checksums = [(loan, _checksum(loan.substitute)) for loan in lender.loans if _is_versioned(loan)]
        result = function(*given, **kwargs)
    finally:
        with _exchanging:
            lender.take_back(function, lent_from)
        for loan, checksum in checksums:
            if _checksum(loan.substitute) != checksum:
                foreign.note_write(loan.original)
    for loan in lender.loans:
        if foreign.is_lazy(loan.original) and foreign.as_numpy(loan.original).tobytes() != loan.substitute.tobytes():
            raise ValueError(
                f"{user_source().describe()}: the function wrote to the memory of a tensor that has PyTorch's "
                "conjugate or negative bit, and read its old values. Call resolve_conj().resolve_neg() on it first."
            )
    return result
