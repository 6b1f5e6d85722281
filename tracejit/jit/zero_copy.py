"""Runs a function in plain NumPy, with views in place of other libraries' arrays, as it would be traced.

The function may change the containers and objects that it reaches, so it has to be given the real ones. Each such
array in them is therefore exchanged for its view while the call lasts, and put back wherever the view is found then.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import types
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tracejit import foreign, tree
from tracejit.errors import is_library, package_of, user_source
from tracejit.jit.reachable import ReachableObjects, tuple_like
from tracejit.runtime.devices import may_have_gpu_arrays

_COMMON = frozenset((np.ndarray, dict, list, tuple, types.FunctionType, types.ModuleType))
_NOTE = (
    "A compiled function sees tensors and other libraries' arrays as NumPy arrays, so it needs no `.numpy()`. "
    "Use their own methods and functions outside it."
)


@dataclass
class _Swap:
    original: Any
    substitute: Any  # a view, or a tuple that holds one
    calls: int = 0  # that use it: threads share what they capture


_swaps: dict[int, _Swap] = {}  # by the substitute's id
_exchanging = threading.RLock()


def _renew_lock() -> None:
    """Replace the lock in a forked child.

    The thread that held it does not exist in a forked child.
    """
    global _exchanging
    _exchanging = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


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
            if "__dlpack__" in members and not is_abstract and not is_library(package_of(kind.__module__)):
                return True
            found = [other for other in type.__subclasses__(kind) if id(other) not in seen]
            seen.update(map(id, found))
            pending += found
        return False


_members_of = vars(type)["__dict__"].__get__  # which no metaclass can intercept
census = _Census()


def _reached(is_sought: Callable[[Any], bool], function: Callable[..., Any], args: tuple, kwargs: dict) -> list[Any]:
    found = []

    def notice(item: Any) -> Any:
        if is_sought(item):
            found.append(item)
        return item

    with _exchanging, contextlib.suppress(RecursionError):
        ReachableObjects(function, notice, lambda original, _: original).through(function, args, kwargs)
    return found


def _is_dlpack_array(item: Any) -> bool:
    return id(item) in _swaps or foreign.is_dlpack_type(type(item))


def reaches_dlpack_arrays(function: Callable[..., Any], args: tuple, kwargs: dict) -> bool:
    return bool(_reached(_is_dlpack_array, function, args, kwargs))


def other_arrays(function: Callable[..., Any], args: tuple, kwargs: dict) -> list[Any]:
    """Return the arrays that a call may use and that are not NumPy's, on any device, without tracing it."""

    def is_other_array(item: Any) -> bool:
        if type(item) in _COMMON:
            return id(item) in _swaps
        return _is_dlpack_array(item) or any("__cuda_array_interface__" in vars(base) for base in type(item).__mro__)

    can_be_any = may_have_gpu_arrays() or census.has_dlpack_arrays()
    return _reached(is_other_array, function, args, kwargs) if can_be_any else []


def note_views(error: Exception, function: Callable[..., Any], args: tuple, kwargs: dict) -> None:
    """Add a note to an error, saying which arguments were NumPy views.

    Code that was written for a tensor fails on its view, with a complaint about an array that it never mentions.
    """
    is_puzzling = isinstance(error, AttributeError | TypeError) and "ndarray" in str(error)
    if is_puzzling and _NOTE not in getattr(error, "__notes__", ()) and reaches_dlpack_arrays(function, args, kwargs):
        error.add_note(_NOTE)


class _Swapper:
    def __init__(self) -> None:
        self.swaps: list[_Swap] = []
        self.has_met_autograd = False

    def _begin(self, swap: _Swap) -> Any:
        swap.calls += 1
        self.swaps.append(_swaps.setdefault(id(swap.substitute), swap))
        return swap.substitute

    def exchange(self, item: Any) -> Any:
        if id(item) in _swaps:
            return self._begin(_swaps[id(item)])
        try:
            view = foreign.as_numpy(item)
        except (BufferError, foreign.NeedsAutograd) as error:
            self.has_met_autograd |= type(error) is foreign.NeedsAutograd
            return item  # it may never be used
        return item if view is item else self._begin(_Swap(item, view))

    def rebuild(self, original: tuple, items: list[Any]) -> Any:
        return self._begin(_Swap(original, tuple_like(original, items)))

    def take_back(self, function: Callable[..., Any], visited: list[Any]) -> None:
        for swap in self.swaps:
            swap.calls -= 1
        if ended := {id(swap.substitute): swap.original for swap in self.swaps if not swap.calls}:
            for key in ended:
                del _swaps[key]
            # By now a container may be out of the function's reach, and still in the caller's.
            ReachableObjects(function, lambda item: ended.get(id(item), item), tuple_like).through(*visited)


def _is_versioned(swap: _Swap) -> bool:
    """Return whether autograd has to be told if it is written.

    NumPy keeps no record of writes, so its contents must show.
    """
    return foreign.is_tensor(swap.original) and swap.substitute.flags.writeable


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def run_on_views(function: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
    swapper, kwargs, checksums = _Swapper(), dict(kwargs), []
    walk, visited = ReachableObjects(function, swapper.exchange, swapper.rebuild), []
    try:
        with _exchanging:
            try:
                *given, _, _ = walk.through(*args, kwargs, function)
            finally:
                visited = walk.finish() * bool(swapper.swaps)
        if swapper.has_met_autograd:
            for tensor in filter(foreign.is_tensor, tree.leaves((args, kwargs))):
                foreign.require_detached(tensor)
        checksums = [(swap, _checksum(swap.substitute)) for swap in swapper.swaps if _is_versioned(swap)]
        result = function(*given, **kwargs)
    finally:
        with _exchanging:
            swapper.take_back(function, visited)
        for swap, checksum in checksums:
            if _checksum(swap.substitute) != checksum:
                foreign.note_write(swap.original)
    for swap in swapper.swaps:
        if foreign.is_lazy(swap.original) and foreign.as_numpy(swap.original).tobytes() != swap.substitute.tobytes():
            raise ValueError(
                f"{user_source().describe()}: the function wrote to the memory of a tensor that has PyTorch's "
                "conjugate or negative bit, and read its old values. Call resolve_conj().resolve_neg() on it first."
            )
    return result
