"""The process's worker threads. They run native code only, so they never need the GIL."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable

import numpy as np

from tracejit.runtime.loader import LoadedCode
from tracejit.runtime.memory import aligned_bytes

# The layout of %Pool and %Share in codegen/cpu/scheduler.py, in 64-bit words.
_LINE = 16
_HEADER = 4 * _LINE
_EPOCH, _RESTING, _MAIN_THREAD = 0, 1, 3
_LOCK, _POOL, _THREAD = 3, 4, 5

_POINTER = ctypes.c_void_p
_allocate_lock = ctypes.PYFUNCTYPE(_POINTER)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire_lock = ctypes.PYFUNCTYPE(ctypes.c_int, _POINTER, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_start_thread = ctypes.PYFUNCTYPE(ctypes.c_ulong, _POINTER, _POINTER)(("PyThread_start_new_thread", ctypes.pythonapi))
_keep_forever = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))
_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, _POINTER, ctypes.py_object, _POINTER)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)
_TAKES_A_TUPLE = 1  # METH_VARARGS


class _MethodDefinition(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", _POINTER), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


class ThreadPool:
    def __init__(self, scheduler: LoadedCode, threads: int) -> None:
        self.threads, self._scheduler = threads, scheduler
        self._state, self._definition = _POINTER(), _MethodDefinition(b"run", scheduler.address, _TAKES_A_TUPLE)
        _keep_forever(self)  # the workers outlive the interpreter
        self._start()
        os.register_at_fork(after_in_child=self._start)

    @property
    def address(self) -> int:
        """Where a table finds the pool."""
        return ctypes.addressof(self._state)

    def runner(self, table: np.ndarray) -> Callable[..., object]:
        """Return a function that walks `table` over the arrays that it is given."""
        return _new_function(ctypes.addressof(self._definition), table, None)

    def rest(self) -> None:
        """Send the workers to sleep until the next launch, since a library's own threads want the cores."""
        self._words[_RESTING] = self._words[_EPOCH] + 1

    def _start(self) -> None:
        """Start the workers.

        A forked child has no workers, and its copy of the state may be mid-launch, so it starts anew.
        """
        words = aligned_bytes(8 * (_HEADER + _LINE * self.threads), 8 * _LINE).view("i8")
        words[:] = 0
        words.view("u8")[_MAIN_THREAD] = threading.main_thread().ident
        _keep_forever(words)
        self._words, self._state.value = words, words.ctypes.data
        for thread in range(1, self.threads):
            share = words[_HEADER + _LINE * thread :]
            share[_LOCK], share[_POOL], share[_THREAD] = _allocate_lock(), words.ctypes.data, thread
            _acquire_lock(int(share[_LOCK]), 1)
            # If the system refuses a thread, the others take its share.
            _start_thread(self._scheduler.find("worker"), share.ctypes.data)


_pool: ThreadPool | None = None


def thread_pool(load_scheduler: Callable[[], LoadedCode], threads: int) -> ThreadPool:
    global _pool
    _pool = _pool or ThreadPool(load_scheduler(), threads)
    return _pool
