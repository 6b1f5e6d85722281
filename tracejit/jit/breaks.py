"""Graph breaks: runs a function that uses something opaque as compiled pieces, with Python's own steps between them.

Each piece is an ordinary compiled function, whose guards are tested and whose effects are replayed where it stands. So
a step sees real arrays and objects, and whatever it does to them is seen by the pieces that follow.
`frontend/splitting` divides the statements. The variables of a call live in cells, which all of its parts share.
"""

from __future__ import annotations

import functools
import itertools
import operator
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from types import CellType, CodeType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from tracejit.errors import TraceError, frames_of, installed_package, is_foreign, is_user_file
from tracejit.frontend.core.guard_function import GuardFunction
from tracejit.frontend.core.poison import Poison
from tracejit.frontend.core.wrapper import Wrapper
from tracejit.frontend.recording.record import UserCall
from tracejit.frontend.splitting.division import Division, OutlinedPiece, Piece, PythonStep
from tracejit.frontend.splitting.outlining import FunctionSyntax, Unsplittable
from tracejit.jit.fallback import GraphBreak
from tracejit.jit.traces import Entry

if TYPE_CHECKING:
    from tracejit.jit.compiled import Compiled

Cells = dict[str, Any]  # by variable. The function's globals are there too
_GLOBALS = "<globals>"
_NEVER_COMPUTED = Poison(
    None,
    "a library has looked up a variable in its caller's frame, and compiled code had no need to keep that variable. "
    "Pass its value to the call.",
    is_opaque=False,
)
_NOTHING_TO_FUSE = "it has no array operations to fuse."
_KEEPS_CHANGING = "it would have to be traced again and again."
_MOST_NESTED_CALLS = 24  # each takes several frames, so the rest of a deep recursion runs in plain Python
_nested_calls = ContextVar("nested_calls", default=0)


class _PastHandlers(BaseException):
    """Carries a piece's `TraceError` past the function's own handlers, for which it is no error of theirs."""


class PartObserver(Protocol):
    """What `explain` and `profile` see of a call."""

    def step(self, step: PythonStep) -> AbstractContextManager[None]:
        """Return the context in which a step runs."""

    def piece(self, compiled: Compiled, function: FunctionType) -> Any:
        """Return `compiled(function)`."""


def kinds_of(args: tuple, kwargs: dict) -> tuple:
    """Return the key of the calls that share their graph breaks."""
    return *kwargs, *[x.dtype.kind if type(x) is np.ndarray else type(x) for x in (*args, *kwargs.values())]


def entry_for(function: Callable[..., Any], args: tuple, kwargs: dict) -> Entry:
    """Return an entry that has Python run the calls whose arguments are of the same kinds as these."""
    guards = GuardFunction()
    names = guards.unpack("args", len(args))
    guards.require(f"[*kwargs] == {[*kwargs]!r}" if kwargs else "not kwargs")
    for name, x in zip([*names, *[f"kwargs[{key!r}]" for key in kwargs]], [*args, *kwargs.values()]):
        guards.require(f"type({name}) is {guards.constant(type(x))}")
        if type(x) is np.ndarray:
            guards.require(f"{name}.dtype is {guards.constant(x.dtype)} or {name}.dtype.kind == {x.dtype.kind!r}")
    call = f"{guards.constant(function)}({', '.join([*names, *['**kwargs'] * bool(kwargs)])})"
    return Entry(guards.finish(call), guards)


def is_breakable(compiled: Compiled, refusal: TraceError) -> bool:
    """Return whether a function that has met a refusal should be split. A piece is divided by whatever runs it."""
    traces = compiled.traces
    return refusal.is_opaque and not (traces.calls_opaque or traces.is_disabled or compiled.options.is_piece)


def cause_of(refusal: TraceError) -> str:
    """Return a refusal's first sentence, which leaves out the advice."""
    return refusal.args[0].partition(". ")[0].removesuffix(".") + "."


def explained(refusal: TraceError, obstacle: Unsplittable) -> TraceError:
    """Return an opaque refusal, with the reason that the graph cannot be broken there."""
    return TraceError(f"{refusal.args[0]} The rest of the function would be compiled, but {obstacle}.", refusal.source)


def _unwrapped(callee: Any) -> tuple[FunctionType, tuple, dict] | None:
    """Return the Python function that a call of `callee` runs, with the arguments that are bound already."""
    args, kwargs = (), {}  # type: tuple, dict
    while (kind := type(callee)) is not FunctionType:
        if kind is MethodType:
            callee, args = callee.__func__, (callee.__self__, *args)
        elif kind is functools.partial:
            callee, args, kwargs = callee.func, (*callee.args, *args), callee.keywords | kwargs
        elif issubclass(kind, type | Wrapper) or type(method := _call_method(kind)) is not FunctionType:
            return None
        else:
            callee, args = method, (callee, *args)
    return (callee, args, kwargs) if is_user_file(callee.__code__.co_filename) else None


def home_of(compiled: Compiled, call: UserCall) -> str:
    """Return the file of the function that a call runs, or of the piece."""
    found = _unwrapped(call.args[0] if compiled.options.is_piece else call.function)
    return found[0].__code__.co_filename if found else ""


def _call_method(kind: type) -> Any:
    return next((vars(base)["__call__"] for base in kind.__mro__ if "__call__" in vars(base)), None)


def _raise_if_local(error: NameError, code: CodeType) -> None:
    """Raise what Python would have for an unbound local variable, which the function's parts see as a free one."""
    raising = [*frames_of(error)][-1][0].f_code
    is_own = raising.co_qualname == code.co_qualname and error.name in raising.co_freevars
    if is_own and error.name not in code.co_freevars:
        message = f"cannot access local variable {error.name!r} where it is not associated with a value"
        raise UnboundLocalError(message).with_traceback(error.__traceback__) from None


def _cells_of(code: CodeType) -> Callable[[Cells], tuple]:
    """Return the function that picks the closure of some code out of a call's cells."""
    names = code.co_freevars
    return operator.itemgetter(*names) if len(names) > 1 else lambda cells: tuple([cells[name] for name in names])


class Splitter:
    """Splits one compiled function, and the user's functions that it calls, for one kind of arguments.

    `compile_piece` returns a new compiled function that calls its argument. It takes `Options.fewest_operations`.
    """

    def __init__(self, compile_piece: Callable[[int], Compiled], observer: PartObserver | None = None) -> None:
        self.compile_piece, self.observer = compile_piece, observer
        self.home = ""  # the file of the function, unless the whole of it is one step
        self.refusals: dict[int, TraceError] = {}  # by thread. Even a bare `except` must not hide one
        self._splits: dict[tuple[CodeType, str], SplitFunction | None] = {}

    def start(self, function: Any, refusal: TraceError) -> Callable[..., Any]:
        """Return what runs the calls of a function that has been refused. Raise `Unsplittable` if nothing can."""
        if (found := _unwrapped(function)) is None:  # the whole of it is the step
            return function
        code = found[0].__code__
        self.home, split = code.co_filename, SplitFunction(found[0], self)
        self._splits[code, self.home] = split
        split.runners[split.division.whole].divide(refusal)
        return function if split.is_plain else functools.partial(self.run, function)

    def run(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Make a whole call of the compiled function."""
        try:
            return self._call(function, *args, **kwargs)
        finally:
            if self.refusals and (refusal := self.refusals.pop(threading.get_ident(), None)):
                raise refusal from None

    def entering(self, callee: Any) -> Any:
        """Return what a step calls in the place of a function that may be the user's."""
        return functools.partial(self._call, callee)

    def _call(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (found := _unwrapped(callee)) is not None and (depth := _nested_calls.get()) < _MOST_NESTED_CALLS:
            function, bound, keywords = found
            if (split := self._split_of(function)) is not None and not split.is_plain:
                token = _nested_calls.set(depth + 1)
                try:
                    return split.call(function, bound + args, keywords | kwargs)
                finally:
                    _nested_calls.reset(token)
        return callee(*args, **kwargs)

    def _split_of(self, function: FunctionType) -> SplitFunction | None:
        code = function.__code__
        if (key := (code, code.co_filename)) not in self._splits:
            try:
                split = None if is_foreign(code.co_filename, self.home) else SplitFunction(function, self)
            except Unsplittable:
                split = None
            self._splits[key] = split
        return self._splits[key]


class SplitFunction:
    """One function's code, as far as it has been split. Its drivers know it as `<split>`."""

    def __init__(self, function: FunctionType, splitter: Splitter) -> None:
        syntax = FunctionSyntax(function.__code__)
        self.division, self.splitter = Division(syntax, function.__globals__), splitter
        self.runners = _Runners(self)
        self.is_plain = False  # there are only steps left, so the function itself will do
        self._binder, self._whole = syntax.binder(), self.runners[self.division.whole]

    def call(self, function: FunctionType, args: tuple, kwargs: dict) -> Any:
        bind = FunctionType(self._binder, function.__globals__, None, function.__defaults__)
        bind.__kwdefaults__ = function.__kwdefaults__
        cells: Cells = defaultdict(CellType, {key: CellType(item) for key, item in bind(*args, **kwargs).items()})
        del args, kwargs
        cells[_GLOBALS] = function.__globals__
        if function.__closure__:
            cells.update(zip(function.__code__.co_freevars, function.__closure__))
        try:
            jump = self._whole.run(cells)
        except NameError as error:
            _raise_if_local(error, function.__code__)
            raise
        return jump and jump[1]

    def timing(self, number: int) -> AbstractContextManager[None]:
        assert self.splitter.observer is not None
        return self.splitter.observer.step(self.division.steps[number])

    def outdate(self) -> None:
        """Have the drivers made anew, since a piece has been replaced."""
        for runner in [*self.runners.values()]:
            runner.driver = None
        self.is_plain = self.splitter.observer is None and self.division.has_only_steps()


class _Runners(dict[int, "_Runner"]):
    def __init__(self, split: SplitFunction) -> None:
        self._split = split

    def __missing__(self, number: int) -> _Runner:
        return self.setdefault(number, _Runner(self._split.division.pieces[number], self._split))


class _Runner:
    """Runs one piece: compiled, or through its driver once it has been replaced."""

    def __init__(self, piece: Piece, split: SplitFunction) -> None:
        self._piece, self._split = piece, split
        self._compiled: tuple[OutlinedPiece, Callable[[Cells], tuple], Compiled] | None = None
        self.driver: tuple[CodeType, Callable[[Cells], tuple]] | None = None

    def run(self, cells: Cells) -> tuple | None:
        """Return the jump that the piece ends in, if any. See `Jump`."""
        if self._piece.replacement is None:
            outline, closure, compiled = self._compiled or self._prepare()
            function = FunctionType(outline.code, cells[_GLOBALS], None, None, closure(cells))
            try:
                observer = self._split.splitter.observer
                result = compiled(function) if observer is None else observer.piece(compiled, function)
            except GraphBreak as reason:
                refusal = reason.refusal
            except TraceError as error:
                self._split.splitter.refusals.setdefault(threading.get_ident(), error)
                raise _PastHandlers from None
            else:
                for name, item in zip(outline.outputs, result[2:]):
                    cells[name].cell_contents = item
                for name in outline.dead:
                    cells[name].cell_contents = _NEVER_COMPUTED
                if None in compiled.traces.warned:
                    self._split.division.halve(self._piece, _KEEPS_CHANGING)
                    self._split.outdate()
                return result if result[0] else None
            self.divide(refusal)
        code, closure = self.driver or self._drive()
        return FunctionType(code, cells[_GLOBALS], None, None, closure(cells))(self._split, cells)

    def _prepare(self) -> tuple[OutlinedPiece, Callable[[Cells], tuple], Compiled]:
        fewest = 2 if self._piece.is_repeated else 1  # in Python's loop, a lone operation would not repay the guards
        outline, compiled = self._split.division.outline(self._piece), self._split.splitter.compile_piece(fewest)
        compiled.__qualname__ = outline.code.co_qualname
        self._compiled = outline, _cells_of(outline.code), compiled
        return self._compiled

    def _drive(self) -> tuple[CodeType, Callable[[Cells], tuple]]:
        code = self._split.division.driver(self._piece, is_timed=self._split.splitter.observer is not None)
        self.driver = driver = code, _cells_of(code)
        return driver

    def divide(self, refusal: TraceError | None) -> None:
        division, self._compiled = self._split.division, None
        if refusal is None:
            division.leave_to_python(self._piece, _NOTHING_TO_FUSE)
        else:
            files = [span.file for span in refusal.spans]
            own = [*itertools.takewhile(lambda file: not is_foreign(file, self._split.splitter.home), files)]
            package = installed_package(files[len(own)]) if own != files else None
            reason = f"it uses the package `{package}`." if package else cause_of(refusal)
            division.break_at(self._piece, refusal.spans, reason, entered=max(len(own) - 1, 0))
        self._split.outdate()
