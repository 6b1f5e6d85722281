"""Makes each collective of a call happen once, however often the call is begun.

A call may be traced, given a dry run, run up to a guard that fails, and run again or left to NumPy, all on one rank
alone. The others must see none of that. So collectives are numbered in program order, and the outcome of each is kept
until the call has delivered it. Whichever run reaches a number first communicates, and later ones are given what it
got.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Protocol

import numpy as np

from tracejit.frontend.core.paths import Postponed

ALONE = -1  # in place of a number, in a run that the other ranks do not take part in

_DIVERGED = (
    "a compiled function had to start this call again, and did not make the same collectives the second time. "
    "A branch around one is too near a tie, or depends on something that changes during the call."
)


class Exchange(Protocol):
    """One array from each rank, combined into one of the same type. Equal exchanges may stand for each other."""

    @property
    def name(self) -> str: ...

    def perform(self, x: np.ndarray, origin: int, out: np.ndarray) -> None:
        """Do the exchange.

        `origin` is the number of the collective that this is a derivative of, or else -1.
        """

    def imagine(self, x: np.ndarray) -> np.ndarray:
        """Return the result if every rank had `x`."""

    def derived(self, transposed: bool) -> Exchange | None:
        """Return what its tangents go through, or its cotangents. None unless it is linear."""


class NoDryRun(BaseException):
    """Raised when a dry run has come to a collective that has not happened.

    It lacks files and such, so it must send nothing.
    """


class _Journal(threading.local):
    def __init__(self) -> None:
        self.cursor = 0  # the number at which a run begins
        self.reached = 0  # and the one that the latest run has got to
        self.keeps = True  # whether that run may be repeated
        self.outcomes: dict[int, tuple[tuple, Any]] = {}
        self.calls = self.dry_runs = self.solitary = 0  # how many of each are in progress


class _OpaqueCalls(threading.local):
    """The outcomes of opaque steps, which are kept in the same way. See `recording/opaque/running.py`."""

    def __init__(self) -> None:
        self.by_call: dict[int, Any] = {}
        self.running: Any = None  # those of the call whose program has begun
        self.is_rehearsal = False  # the objects are copies, so a call that is only looked at may make its steps

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        saved, self.by_call, self.is_rehearsal = dict(vars(self)), {}, True
        try:
            yield
        finally:
            vars(self).update(saved)

    def has_steps(self, kwargs: dict) -> bool:
        return id(kwargs) in self.by_call and bool(self.by_call[id(kwargs)].outcomes)


_journal, opaque_calls = _Journal(), _OpaqueCalls()


def begin(may_repeat: bool = True) -> np.ndarray:
    """Return the number of a run's first collective."""
    if _journal.solitary:
        return np.array(ALONE)
    if _journal.outcomes and not _journal.calls:  # left by a call that was interrupted
        deliver(max(_journal.outcomes) + 1)
    _journal.reached, _journal.keeps = _journal.cursor, may_repeat
    return np.array(_journal.cursor)


def perform(exchange: Exchange, number: int, x: np.ndarray, origin: int, out: np.ndarray) -> int:
    """Fills `out`, and returns the next number."""
    if number == ALONE:
        out[...] = exchange.imagine(x)
        return ALONE
    journal, request = _journal, (exchange, x.shape, x.dtype, origin)
    journal.reached = max(journal.reached, number + 1)
    if number in journal.outcomes or number < journal.cursor:
        requested, outcome = journal.outcomes.get(number, ((), None))
        if requested != request:
            raise RuntimeError(_DIVERGED)
        if isinstance(outcome, BaseException):
            raise outcome
        out[...] = outcome
        return number + 1
    if journal.dry_runs:
        raise NoDryRun
    try:
        exchange.perform(x, origin, out)
        journal.outcomes[number] = request, out.copy() if journal.keeps else out  # Ctrl-C repeats a step at once
    except BaseException as error:
        journal.outcomes[number] = request, error
        raise
    return number + 1


def deliver(number: Any = None) -> None:
    """Forget the outcomes of earlier collectives.

    The collectives before `number` will not be asked for again. By default, those that the latest run reached.
    """
    journal = _journal
    if not journal.solitary:
        journal.cursor = max(journal.cursor, journal.reached if number is None else int(number))
        if not journal.dry_runs:
            journal.outcomes = {key: entry for key, entry in journal.outcomes.items() if key >= journal.cursor}


def perform_now(exchange: Exchange, x: np.ndarray) -> np.ndarray:
    """Do an exchange outside any trace or program."""
    try:
        perform(exchange, int(begin(may_repeat=False)), x, -1, out := np.empty(x.shape, x.dtype))
    finally:
        deliver()
    return out


def failure() -> BaseException | None:
    """Return what a collective that the latest run reached has raised."""
    outcomes = [_journal.outcomes.get(number, ((), None))[1] for number in range(_journal.cursor, _journal.reached)]
    return next((outcome for outcome in outcomes if isinstance(outcome, BaseException)), None)


def delivering_on_error(program: Callable[..., Any]) -> Callable[..., Any]:
    def run(*inputs: Any) -> Any:
        try:
            return program(*inputs)
        except Postponed:  # the call begins again
            raise
        except BaseException:
            deliver()
            raise

    return run


class OneCall:
    """Encloses all the runs of a call but perhaps its first, so that the next call is given nothing of theirs."""

    def __enter__(self) -> None:
        _journal.calls += 1

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        journal = _journal
        journal.calls -= 1
        if not journal.calls:
            opaque_calls.by_call, opaque_calls.running = {}, None
        if journal.outcomes and not journal.calls:
            has_diverged = kind is None and not journal.solitary and not journal.dry_runs
            deliver(max(journal.outcomes) + 1)
            if has_diverged:
                raise RuntimeError(_DIVERGED)


one_call = OneCall()


def is_dry_running() -> bool:
    return _journal.dry_runs > 0


@contextmanager
def dry_running() -> Iterator[None]:
    """Enclose a dry run, in which collectives are only replayed, and are kept for the run that follows.

    A new one ends the block.
    """
    journal, before = _journal, (_journal.cursor, _journal.reached, _journal.keeps)
    journal.dry_runs += 1
    try:
        with suppress(NoDryRun):
            yield
    finally:
        journal.dry_runs -= 1
        journal.cursor, journal.reached, journal.keeps = before


@contextmanager
def alone() -> Iterator[None]:
    """Enclose a look at a function on one rank, in which collectives send nothing, and act as if all ranks were
    alike.
    """
    _journal.solitary += 1
    try:
        yield
    finally:
        _journal.solitary -= 1
