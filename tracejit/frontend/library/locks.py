"""Keeps other threads off a generator while a call may yet take its draws back.

A call holds its generators from its first draw until one of its traces has served it, so every path that it tries sees
the same numbers. Only the one thread that is compiling may wait for a lock while it holds another. Any other lets go of
all first, which rules out a deadlock.
"""

from __future__ import annotations

import contextlib
import os
import random
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from tracejit.frontend.core.paths import Postponed

# For generators that have no lock which a thread can take twice: Python's, and NumPy's before 2.4.
_SPARE_LOCKS = [threading.RLock() for _ in range(61)]
_REENTRANT = type(_SPARE_LOCKS[0])


_by_thread: dict[int, list[Any]] = {}  # the locks of each. A forked child has lost the threads' own variables


class _Thread(threading.local):
    def __init__(self) -> None:
        self.held = _by_thread[threading.get_ident()] = list[Any]()
        self.is_compiling = False


_thread = _Thread()


def _free_in_child() -> None:
    """Free the locks in a forked child.

    The other threads do not exist there, so they would never let go.
    """
    for held in _by_thread.values():
        for lock in held if held is not _thread.held else ():
            lock._at_fork_reinit()


os.register_at_fork(after_in_child=_free_in_child)


def lock_of(generator: Any) -> Any:
    """Return a generator's lock: NumPy's own where that will do, since every draw takes it, compiled or not."""
    if type(generator) is not random.Random:
        generator = generator.bit_generator if type(generator) is np.random.Generator else generator._bit_generator
        if type(generator.lock) is _REENTRANT:
            return generator.lock
    return _SPARE_LOCKS[id(generator) % len(_SPARE_LOCKS)]


def locks_itself(generator: Any) -> bool:
    """Return whether its own draws wait for a thread that holds it."""
    return lock_of(generator) not in _SPARE_LOCKS


def hold(*generators: Any) -> None:
    """Keep them for this thread until `release`."""
    held, wanted = _thread.held, generators
    while wanted:
        may_wait = not held or _thread.is_compiling
        held.append(lock := lock_of(wanted[0]))  # first, so that Ctrl-C cannot leave it taken and unlisted
        if lock.acquire(may_wait):
            wanted = wanted[1:]
        else:
            release()
            wanted = (wanted[0], *generators)


def release() -> None:
    """Let go of all that this thread holds, unless it is in the middle of a trace."""
    if (held := _thread.held) and not _thread.is_compiling:
        while held:
            try:  # noqa: SIM105 (a cached call runs this)
                held[-1].release()
            except RuntimeError:  # it was listed and never taken
                pass
            held.pop()


@contextlib.contextmanager
def compiling(lock: Any, may_rewind: bool = False) -> Iterator[None]:
    """Take the `lock` that lets one thread compile. If that means waiting, generators are let go of meanwhile.

    A running call that `may_rewind` cannot let go, or it would undo other threads' draws. It is postponed instead.
    """
    was_compiling, is_taken, released = _thread.is_compiling, False, []
    try:
        if not (is_taken := lock.acquire(blocking=False)):
            if may_rewind and _thread.held:
                raise Postponed("another thread is compiling")
            released = [*_thread.held]
            release()
        with lock:
            _thread.is_compiling = True
            for each in released:
                _thread.held.append(each)
                each.acquire()
            yield
    finally:
        _thread.is_compiling = was_compiling
        if is_taken:
            lock.release()
