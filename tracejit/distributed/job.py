"""This process's part in an MPI job: joining it, meeting the other ranks before each transfer, and leaving it.

No rank sends data until all have said what they are about to do. One that exits says that instead. So a disagreement
or a missing rank is an error on every rank, where MPI would hang or mix up the data.
"""

from __future__ import annotations

import atexit
import importlib
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from tracejit import config, launcher
from tracejit.errors import Source

TAG_BYTES = 24
_FAREWELL = bytes(TAG_BYTES)
# A rank that waits gives way to others, and after so long it sleeps for a part of the time that it has waited.
_PATIENCE, _SLEEPING_SHARE, _LONGEST_SLEEP = 2e-3, 1 / 32, 2e-3


class Membership(NamedTuple):
    rank: int
    size: int


_SINGLE = Membership(0, 1)


def wait(request: Any, patience: float = _PATIENCE) -> None:
    """Wait for an MPI request.

    MPI's own wait would spin on a core that another rank may need, and could not be interrupted.
    """
    start = time.perf_counter()
    while not request.Test():
        if (waited := time.perf_counter() - start) < patience:
            os.sched_yield()
        else:
            time.sleep(min(waited * _SLEEPING_SHARE, _LONGEST_SLEEP))


class Job:
    def __init__(self, mpi: Any) -> None:
        self.mpi, self.process = mpi, os.getpid()
        self.place = Membership(mpi.COMM_WORLD.Get_rank(), mpi.COMM_WORLD.Get_size())
        self._communicator: Any = None
        self._departed: list[int] = []
        self._is_out_of_step = False
        self._unfinished: Any = None  # a request that was interrupted, whose buffers MPI may still write to
        self._lock = threading.Lock()

    def wait(self, request: Any, is_transfer: bool = False) -> None:
        """Wait for a request of this job.

        A transfer advances only while it is waited for, and all ranks are there, so none sleeps through it.
        """
        self._unfinished = request
        wait(request, float("inf") if is_transfer else _PATIENCE)
        self._unfinished = None

    def _tags(self, tag: bytes) -> list[bytes]:
        if self._communicator is None:  # one of our own, so that the program is free to use MPI itself
            self._communicator, request = self.mpi.COMM_WORLD.Idup()
            self.wait(request)
        received = bytearray(TAG_BYTES * self.place.size)
        self.wait(self._communicator.Iallgather(tag, received))
        return [bytes(received[start : start + TAG_BYTES]) for start in range(0, len(received), TAG_BYTES)]

    @contextmanager
    def meeting(self, tag: bytes, description: Sequence[str], source: Source) -> Iterator[Any]:
        """Return the communicator, once every rank has come with this `tag`, which stands for the `description`."""
        if self._is_out_of_step or self.mpi.Is_finalized() or not self._lock.acquire(blocking=False):
            cause = "MPI has been finalised" if self.mpi.Is_finalized() else "an earlier collective was interrupted"
            cause = "another thread is in a collective" if self._lock.locked() else cause
            raise RuntimeError(f"{self._where(source)} cannot make {description[0]}, since {cause}.")
        try:
            tags = [] if self._departed else self._tags(tag)
            self._departed += [rank for rank, other in enumerate(tags) if other == _FAREWELL]
            if not self._departed and tags.count(tag) == len(tags):
                yield self._communicator
                return
            descriptions = [] if self._departed else self._communicator.allgather((source, description))
        except BaseException:
            self._is_out_of_step = True
            raise
        finally:
            self._lock.release()
        if self._departed:
            raise RuntimeError(
                f"{self._where(source)} waits in {description[0]} for rank {self._departed[0]}, which has exited. "
                "Every rank must make the same collectives, in the same order."
            )
        raise ValueError(_disagreement(descriptions, next(n for n, other in enumerate(tags) if other != tags[0])))

    def _where(self, source: Source) -> str:
        return f"{source.describe()}: rank {self.place.rank}"

    def leave(self) -> None:
        if self._is_out_of_step or self._lock.locked():
            print(f"Rank {self.place.rank} exits in the middle of a collective.", file=sys.stderr)
            launcher.hand_over_output()
            self.mpi.COMM_WORLD.Abort(1)
        if not self._departed:
            self._tags(_FAREWELL)
            self._departed.append(self.place.rank)


def _disagreement(descriptions: Sequence[tuple[Source, Sequence[str]]], rank: int) -> str:
    (our_source, ours), (their_source, theirs) = descriptions[0], descriptions[rank]
    advice = "Every rank must make the same collectives in the same order, on the same structure, shapes and dtypes."
    if ours[0] != theirs[0]:
        difference = f"rank 0 makes {ours[0]}, and rank {rank} makes {theirs[0]}"
    elif ours != theirs:
        if ours[:-1] != theirs[:-1]:  # the last line is about the bucket, which follows from the leaves
            ours, theirs = ours[:-1], theirs[:-1]
        own = [next((line for line in a if line not in b), None) for a, b in ((ours, theirs), (theirs, ours))]
        first, second = (line or "no such entry" for line in own)
        difference = f"in {ours[0]}, rank 0 has {first}, and rank {rank} has {second}"
    else:
        difference = f"ranks 0 and {rank} make {ours[0]} for different collectives of the function"
        advice = "A collective's result must reach the differentiated value on every rank, or on none."
    places = f"{our_source}" if our_source[:2] == their_source[:2] else f"{our_source} and {their_source}"
    return f"{places}: the ranks disagree: {difference}. {advice}"


_job: Job | None = None


def _start_mpi() -> Any:
    announced = config.announced_size()
    started = f"this process is one of {announced or 'several'} that a launcher started"
    try:
        if is_ours := "mpi4py.MPI" not in sys.modules:
            importlib.import_module("mpi4py").rc.finalize = False  # a forked child would do so too, on our behalf
        mpi = importlib.import_module("mpi4py.MPI")
    except Exception as error:
        raise RuntimeError(
            f"{started}, but mpi4py cannot be used ({error}). Install tracejit with its `mpi` extra "
            '(in a checkout: pip install ".[mpi]") and an MPI library, such as the `mpich` package.'
        ) from error
    if mpi.Is_finalized():
        raise RuntimeError(f"{started}, but MPI has been finalised. Leave that to the exit of the program.")
    if is_ours or not mpi.Is_initialized():
        _to_finalise.append(mpi)
    if not mpi.Is_initialized():
        mpi.Init_thread()
    if mpi.COMM_WORLD.Get_size() == 1 and announced:
        raise RuntimeError(
            f"{started}, but mpi4py finds it alone, so the launcher belongs to another MPI library than "
            f"{mpi.get_vendor()[0]}. Use the `mpiexec` of the library that mpi4py loads."
        )
    return mpi


def current() -> Job | None:
    """Return this process's job, or None in a single process.

    MPI is started only under a launcher, but is used if the program has started it.
    """
    global _job
    if _job is None and not config.is_child_of_a_rank():
        mpi = _start_mpi() if config.may_have_peers() else launcher.running_mpi()
        if mpi is not None and mpi.COMM_WORLD.Get_size() > 1:
            launcher.become_rank()
            _job = Job(mpi)
            # MPI deletes this as it is finalised, which the program may ask for before it exits.
            mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=lambda *_: _say_farewell()), True)
    return _job if _job is not None and _job.process == os.getpid() else None


def place() -> Membership:
    return _SINGLE if (job := current()) is None else job.place


def _say_farewell() -> None:
    if _job is not None and _job.process == os.getpid():
        _job.leave()


_to_finalise: list[Any] = []  # MPI, if it was started here


@atexit.register
def _leave() -> None:
    """Leave the job as the process exits.

    A rank that has not joined yet does so now, since the others may be waiting for it.
    """
    if launcher.failure() or config.is_child_of_a_rank():
        return
    with suppress(RuntimeError):  # without MPI, no rank can be waiting
        current()
    if (mpi := launcher.running_mpi()) is not None:
        _say_farewell()
        if mpi in _to_finalise:
            mpi.Finalize()
