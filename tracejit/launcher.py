"""Ends the whole job when one rank of it fails, so that the others do not wait for that rank for ever.

A rank may fail before it has used MPI, so `import tracejit` calls `become_rank` in a process that a launcher such as
`mpiexec` has started. Nothing here starts MPI, and any other process does not even load this module.
"""

from __future__ import annotations

import atexit
import builtins
import contextlib
import dis
import fcntl
import functools
import itertools
import os
import signal
import stat
import sys
import termios
import threading
import time
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NoReturn

from tracejit import config

_LONGEST_HANDOVER = 5.0  # seconds

_failure = 0
_last_exit: SystemExit | None = None


def running_mpi() -> Any:
    """Return mpi4py's MPI module if someone has initialised it, and None otherwise."""
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi if mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized() else None


def _was_passed_on(request: SystemExit) -> bool:
    """Return whether a request to exit reached the interpreter, rather than being caught and dropped.

    Its traceback starts at the last frame that handled it, and that frame's last instruction tells what it did.
    """
    if (step := request.__traceback__) is None:
        return False
    last = step.tb_frame.f_lasti
    operation, argument = step.tb_frame.f_code.co_code[last : last + 2]
    raises_again = dis.opname[operation] == "RERAISE" or (dis.opname[operation], argument) == ("RAISE_VARARGS", 0)
    return raises_again or last == step.tb_lasti


def failure() -> int:
    """Return the status with which this process is exiting, or 0 if no failure is known. Call it at exit."""
    if _failure or _last_exit is None or not _was_passed_on(_last_exit):
        return _failure
    code = _last_exit.code
    if code is None:
        return 0
    return code % 256 if isinstance(code, int) else 1


def _is_unread(descriptor: int) -> bool:
    """Return whether the descriptor is a pipe that still holds some of what was written to it."""
    with contextlib.suppress(OSError):
        if stat.S_ISFIFO(os.fstat(descriptor).st_mode):
            return any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))
    return False


def hand_over_output() -> None:
    """Flush the output and wait for the launcher to read it. An abort drops what is unread, such as the error."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    deadline = time.monotonic() + _LONGEST_HANDOVER
    while (_is_unread(1) or _is_unread(2)) and time.monotonic() < deadline:
        time.sleep(0.005)


def _end_job() -> None:
    """Abort the job if this rank is failing. MPI would wait at exit for the others, while they wait for this one."""
    status = failure()
    if config.is_child_of_a_rank() or not status:
        return
    hand_over_output()
    mpi, channel = running_mpi(), os.environ.get("PMI_FD", "")
    if mpi is not None:
        mpi.COMM_WORLD.Abort(status)
    elif "mpi4py.MPI" not in sys.modules and channel.isdecimal():
        # MPICH's launcher overlooks the exit of a rank that never started MPI, and the others then wait to start it.
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.fstat(int(channel)).st_mode):
                os.write(int(channel), f"cmd=abort exitcode={status}\n".encode())


def _watched(leave: Callable[..., NoReturn]) -> Callable[..., NoReturn]:
    """Return a version of `sys.exit` or the like that remembers the main thread's latest request."""

    def exit(*status: Any, **options: Any) -> NoReturn:
        global _last_exit
        try:
            leave(*status, **options)
        except SystemExit as request:
            if threading.current_thread() is threading.main_thread():
                _last_exit = request
            raise

    return exit


@functools.cache
def become_rank() -> None:
    """Make a failure of this process end the whole job, from now on.

    Python tells no exit handler of the status, so the usual ways to set it are watched.
    """
    os.environ[config.RANK_PROCESS] = str(os.getpid())
    report = sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        global _failure
        _failure = 128 + signal.SIGINT if issubclass(kind, KeyboardInterrupt) else 1
        report(kind, error, traceback)

    sys.excepthook, sys.exit = excepthook, _watched(sys.exit)
    for name in vars(builtins).keys() & {"exit", "quit"}:
        setattr(builtins, name, _watched(getattr(builtins, name)))
    atexit.register(_end_job)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _names_distributed(code: CodeType) -> bool:
    """Return whether the code imports or mentions `tracejit.distributed`, under any alias of the package."""
    aliases, module = {"tracejit"}, None
    for before, instruction in itertools.pairwise(_instructions(code)):
        operation, name = instruction.opname, instruction.argval
        if operation == "IMPORT_NAME":
            module = name
            if module == "tracejit.distributed":
                return True
        if (before.opname, module) == ("IMPORT_NAME", "tracejit") and operation.startswith("STORE_"):
            aliases.add(name)
        owner = {"IMPORT_FROM": module, "LOAD_ATTR": before.argval}.get(operation)
        if type(owner) is str and owner in aliases and name == "distributed":
            return True
    return False


def expects_collectives() -> bool:
    """Return whether the code that is importing the package names `tracejit.distributed` anywhere.

    A rank may exit before it gets that far, while the others wait for it. All ranks run that code, so they agree.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals.get("__package__") not in ("tracejit", "importlib") and _names_distributed(frame.f_code):
            return True
        frame = frame.f_back
    return False
