"""Runs a call that has graph breaks for `explain` and `profile`, and puts back what it has changed.

Only running a step tells what it returns and how long it takes. So the call is made twice, on copies of the libraries'
objects: once to find and describe its pieces, and once to time them.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import io
import logging
import time
import types
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from tracejit import foreign
from tracejit.errors import Source, TraceError, user_source
from tracejit.frontend.capture.reach import holdings
from tracejit.frontend.effects import journal
from tracejit.frontend.recording.opaque.steps import NeedsRehearsal
from tracejit.frontend.recording.record import UserCall
from tracejit.frontend.splitting.division import PythonStep
from tracejit.jit import fallback
from tracejit.jit.breaks import Splitter, cause_of
from tracejit.jit.reachable import ReachableObjects, tuple_like
from tracejit.jit.saved_state import SavedState

if TYPE_CHECKING:
    from tracejit.jit.compiled import Compiled

Description = TypeVar("Description")


@dataclass
class Part(Generic[Description]):
    """A step, or a piece with its description. Its figures are totals over one call."""

    source: Source
    what: PythonStep | Description
    seconds: float = 0.0
    count: int = 0


class _Observer(Generic[Description]):
    def __init__(self, describe: Callable[[Compiled, UserCall], Description]) -> None:
        self.parts: dict[object, Part[Description]] = {}
        self._describe, self._inner = describe, 0.0  # the time of the parts within the one that is running

    @contextlib.contextmanager
    def _timing(self, part: Part) -> Iterator[None]:
        outer, self._inner, start = self._inner, 0.0, time.perf_counter()
        try:
            yield
        finally:
            seconds = time.perf_counter() - start
            part.seconds, part.count, self._inner = (
                part.seconds + seconds - self._inner,
                part.count + 1,
                outer + seconds,
            )

    def step(self, step: PythonStep) -> contextlib.AbstractContextManager[None]:
        return self._timing(self.parts.setdefault(step, Part(step.source, step)))

    def piece(self, compiled: Compiled, function: types.FunctionType) -> Any:
        if compiled not in self.parts:
            with contextlib.suppress(Exception):  # the call is about to meet it too
                description = self._describe(compiled, UserCall(compiled.function, (function,), {}))
                self.parts[compiled] = Part(user_source(), description)
        if compiled not in self.parts:
            return compiled(function)
        try:
            with self._timing(self.parts[compiled]):
                return compiled(function)
        except fallback.GraphBreak:
            del self.parts[compiled]
            raise


class _Copies:
    """Exchanges the objects whose state `SavedState` cannot see for copies. One that cannot be copied stays."""

    def __init__(self, function: Any) -> None:
        self.walk, self._memo = ReachableObjects(function, self._exchange, tuple_like), dict[int, Any]()

    def _exchange(self, item: Any) -> Any:
        owner = item.__self__ if type(item) is types.MethodType else item
        is_numbers = type(owner) is np.ndarray and not owner.dtype.hasobject
        is_saved = is_numbers or type(owner) is object or foreign.is_dlpack_type(type(owner))
        if not (is_saved or any(holdings(owner, self.walk.is_followed))):
            with contextlib.suppress(Exception):
                return copy.deepcopy(item, self._memo)
        return item


@contextlib.contextmanager
def on_copies(call: UserCall) -> Iterator[UserCall]:
    """Give a call that reaches only copies of the libraries' objects, and afterwards put back all that it reaches."""
    walk = _Copies(call.function).walk
    saved = SavedState(*call, follows=walk.is_followed)
    try:
        *args, kwargs, function = walk.through(*call.args, call.kwargs, call.function)
        yield UserCall(function, tuple(args), kwargs)
    finally:
        saved.restore()


@contextlib.contextmanager
def _unnoticed() -> Iterator[None]:
    """Keep a call from the terminal, the log, the other ranks and autograd."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with (
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
            warnings.catch_warnings(action="ignore"),
            journal.alone(),
            foreign.undoing_writes(),
        ):
            yield
    finally:
        logging.disable(level)


def rehearsing_steps(
    describe: Callable[[Compiled, UserCall], Description],
) -> Callable[[Compiled, UserCall], Description]:
    """Make a function that describes a call start again on copies, if the call has opaque steps in its one graph."""

    def described(compiled: Compiled, call: UserCall) -> Description:
        with contextlib.suppress(NeedsRehearsal):
            return describe(compiled, call)
        with on_copies(call) as copies, _unnoticed(), journal.opaque_calls.rehearsing():
            return describe(compiled, copies)

    return described


def rehearse(
    compiled: Compiled, call: UserCall, refusal: TraceError, describe: Callable[[Compiled, UserCall], Description]
) -> list[Part[Description]]:
    """Return the parts of a call that has met an opaque refusal, in the order in which they first run."""
    stand_in, observer = type(compiled)(compiled.function, compiled.options), _Observer(describe)
    splitter = Splitter(stand_in.new_piece, observer)
    splitter.start(call.function, refusal)
    whole = PythonStep(user_source(getattr(call.function, "__name__", type(call.function).__name__)), cause_of(refusal))
    for _ in range(2):
        for part in observer.parts.values():
            part.seconds = part.count = 0
        with on_copies(call) as (function, args, kwargs):
            run = fallback.around_split(stand_in, call, functools.partial(splitter.run, function))
            with _unnoticed(), contextlib.nullcontext() if splitter.home else observer.step(whole):
                run(*args, **kwargs)
    return [part for part in observer.parts.values() if part.count]
