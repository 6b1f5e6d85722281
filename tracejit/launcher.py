"""What a launcher such as `mpiexec` says about this process, and how a failure of it ends the whole job.

A rank may fail before it has used MPI, so importing this is enough. It never starts MPI, and a process that no launcher
started is left as it is.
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
import re
import signal
import stat
import sys
import termios
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NoReturn, TypeVar

Item = TypeVar("Item")

# How many ranks there are, in all and on this host. Slurm's come last, since another launcher may run inside its job.
_SIZES = ("OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_LOCAL_SIZES = (
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "PALS_LOCAL_SIZE",
    "SLURM_STEP_TASKS_PER_NODE",  # such as "4(x2),3"
)
_LOCAL_RANKS = (
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "PALS_LOCAL_RANKID",
    "SLURM_LOCALID",
)
# Children inherit the launcher's variables, and by this one they know that those were meant for another process.
_RANK_PROCESS = "_TRACEJIT_RANK_PROCESS"
_LONGEST_HANDOVER = 5.0  # seconds

_failure = 0
_last_exit: SystemExit | None = None


def _first_number(names: tuple[str, ...]) -> int | None:
    return next((int(found[0]) for name in names if (found := re.match(r"\d+", os.environ.get(name, "")))), None)


def is_child_of_a_rank() -> bool:
    return os.environ.get(_RANK_PROCESS) not in (None, str(os.getpid()))


def announced_size() -> int | None:
    """The number of ranks, if a launcher has said."""
    return _first_number(_SIZES)


def may_have_peers() -> bool:
    size = announced_size()
    return not is_child_of_a_rank() and ("PMIX_RANK" in os.environ if size is None else size > 1)


def _launcher_process() -> int:
    """It makes each rank the leader of a process group, though that may be a script which has started this process."""
    return int(Path(f"/proc/{os.getpgrp()}/stat").read_text().rpartition(")")[2].split()[1])


def share_of_cores() -> int:
    """The cores that this process may use, but no more than its part of those that the ranks on this host have."""
    ranks = max(_first_number(_LOCAL_SIZES) or 1, 1)
    if not hasattr(os, "sched_getaffinity"):
        return max((os.cpu_count() or 1) // ranks, 1)
    own = everyones = os.sched_getaffinity(0)
    if ranks > 1:
        with contextlib.suppress(OSError, ValueError):
            everyones = own | os.sched_getaffinity(_launcher_process())  # it binds its ranks, but not itself
    return max(min(len(own), len(everyones) // ranks), 1)


def staggered(work: Sequence[Item]) -> list[Item]:
    """Each rank on a host starts at another place, so that it finds the rest done when it gets there."""
    start = len(work) * (_first_number(_LOCAL_RANKS) or 0) // (_first_number(_LOCAL_SIZES) or 1)
    return [*work[start:], *work[:start]]


def running_mpi() -> Any:
    """mpi4py's MPI module, if someone has initialised it."""
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi if mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized() else None


def _was_passed_on(request: SystemExit) -> bool:
    """Its traceback starts at the last frame that handled it, and that frame's last instruction tells what it did."""
    if (step := request.__traceback__) is None:
        return False
    last = step.tb_frame.f_lasti
    operation, argument = step.tb_frame.f_code.co_code[last : last + 2]
    raises_again = dis.opname[operation] == "RERAISE" or (dis.opname[operation], argument) == ("RAISE_VARARGS", 0)
    return raises_again or last == step.tb_lasti


def failure() -> int:
    """At exit: the status with which this process is failing, or 0 if it is not known to be."""
    if _failure or _last_exit is None or not _was_passed_on(_last_exit):
        return _failure
    code = _last_exit.code
    return 0 if code is None else code % 256 if isinstance(code, int) else 1


def _is_unread(descriptor: int) -> bool:
    """Whether it is a pipe that still holds some of what was written to it."""
    with contextlib.suppress(OSError):
        if stat.S_ISFIFO(os.fstat(descriptor).st_mode):
            return any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))
    return False


def hand_over_output() -> None:
    """Before an abort, at which the launcher drops what it has not read yet. That would be the error itself."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    deadline = time.monotonic() + _LONGEST_HANDOVER
    while (_is_unread(1) or _is_unread(2)) and time.monotonic() < deadline:
        time.sleep(0.005)


def _end_job() -> None:
    """MPI would wait at exit for the other ranks, while they wait for this one."""
    if is_child_of_a_rank() or not (status := failure()):
        return
    hand_over_output()
    if (mpi := running_mpi()) is not None:
        mpi.COMM_WORLD.Abort(status)
    elif "mpi4py.MPI" not in sys.modules and (channel := os.environ.get("PMI_FD", "")).isdecimal():
        # MPICH's launcher overlooks the exit of a rank that never started MPI, and the others then wait to start it.
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.fstat(int(channel)).st_mode):
                os.write(int(channel), f"cmd=abort exitcode={status}\n".encode())


def _watched(leave: Callable[..., NoReturn]) -> Callable[..., NoReturn]:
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
    """From now on a failure ends the job.

    Python tells no exit handler of the status, so the usual ways to set it are watched.
    """
    os.environ[_RANK_PROCESS] = str(os.getpid())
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
    aliases, module = {"tracejit"}, None
    for before, instruction in itertools.pairwise(_instructions(code)):
        operation, name = instruction.opname, instruction.argval
        if operation == "IMPORT_NAME" and (module := name) == "tracejit.distributed":
            return True
        if (before.opname, module) == ("IMPORT_NAME", "tracejit") and operation.startswith("STORE_"):
            aliases.add(name)
        owner = {"IMPORT_FROM": module, "LOAD_ATTR": before.argval}.get(operation)
        if type(owner) is str and owner in aliases and name == "distributed":
            return True
    return False


def expects_collectives() -> bool:
    """Whether this is a rank, and the code that is importing the package names `tracejit.distributed` anywhere.

    It may exit before it gets that far, while the others wait for it. All ranks run that code, so they answer alike.
    """
    frame: FrameType | None = sys._getframe() if may_have_peers() else None
    while frame is not None:
        if frame.f_globals.get("__package__") not in ("tracejit", "importlib") and _names_distributed(frame.f_code):
            return True
        frame = frame.f_back
    return False


if may_have_peers():
    become_rank()
