"""The state of one run of a function on tracers."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextvars import Context, ContextVar
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import numpy as np

from tracejit.errors import Source, TraceError, frames_within, is_user_file, user_source
from tracejit.frontend.core import error_state
from tracejit.frontend.core.effect import Effect
from tracejit.frontend.core.guard_function import GuardFunction
from tracejit.frontend.core.hot_loops import HotLoops
from tracejit.frontend.core.interfaces import Semantics, Surroundings
from tracejit.frontend.core.lengths import Lengths
from tracejit.frontend.core.mentions import Mentions
from tracejit.frontend.core.paths import Guard
from tracejit.frontend.core.symbols import Symbols
from tracejit.frontend.core.trace_state import IdentityUses, Tests, TraceOptions, Verdict, both
from tracejit.ir import ops
from tracejit.ir.evaluator import Evaluator
from tracejit.ir.graph import BOOL, INT64, ArrayType, Builder, Graph, Value, current_builder
from tracejit.ir.ops import Parameter
from tracejit.ir.ranges import Ranges

if TYPE_CHECKING:
    from tracejit.frontend.core.regions import Region

SomeEffect = TypeVar("SomeEffect", bound=Effect)

MOST_OPERATIONS = 300_000
_MOST_SWALLOWED = 64  # refusals, after one that stands
_MOST_NODES = 10 * MOST_OPERATIONS  # since one operation, such as a gradient, may make many
_MOST_SWINGS = 2_000  # of the guards in unrolled loops, beyond which no other data would take the same path
_LOOKS_FOR_LOOPS = frozenset(1024 << doublings for doublings in range(9))  # after so many operations

active_trace: ContextVar[Trace | None] = ContextVar("trace", default=None)


class CheckFailed(BaseException):
    """Ends a trace that has run past an error in its data. It is too late for the user's `except` to see it."""


class Trace:
    """One run of a function on tracers: the graph so far, the guard function, and the state of each effect."""

    def __init__(self, semantics: Semantics, options: TraceOptions, effects: Iterable[type[Effect]]) -> None:
        self.semantics, self.options = semantics, options
        self.builder, self.guard_function = Builder(), GuardFunction()
        self.environment: Surroundings
        self.first_frame: FrameType | None = None  # which has called the traced function
        self.lengths, self.loops, self.ranges = Lengths(self), HotLoops(self), Ranges()
        self.sizes = Symbols(self.guard_function, self.lengths.takes)
        self.tests, self.verdict, self.identity, self.mentions = Tests(), Verdict(), IdentityUses(), Mentions()
        # The program's inputs with their strides, by the guard function's expression for each.
        self.inputs: dict[str, tuple[Value, tuple[int, ...]]] = {}
        self.late_inputs: dict[str, str] = {}  # expressions with effects, by name, which run after the guards
        self.scalars: dict[str, str] = {}  # the number in each input that may be packed into one array with others
        self.numbers: dict[str, Any] = {}  # what the guard function has computed, by its expression
        self.number_inputs: dict[Value, Any] = {}  # the `Number` in each input that holds one
        self.integer_inputs: dict[Value, tuple[str, str]] = {}  # the name and label of each host array of one integer
        self.known_sums: set[Value] = set()  # known scalars that the program computes, for the sake of their bits
        self.array_classes: dict[int, type] = {}  # of the arrays that were passed in, by their tracers' ids
        self.operations = 0  # how many of the user's have been traced
        self.depth = 0  # of operations in progress; only the outermost is the user's
        self.region: Region | None = None  # the innermost that is open
        self.regions: list[Region] = []
        # While one side of `a if test else b` is traced without a guard: whether that side is the one taken. An error
        # on the other side must not be raised.
        self.only_if: Value | None = None
        self.filters: tuple = ()  # the warning filters that the function has set
        # The caller's `np.errstate`, and whether it makes a floating-point error raise or call something.
        self.error_state, self.traps = error_state.current(), error_state.traps()
        self.needs_highest = False  # some compiled function in it asked for precision="highest"
        self.differentiates = False  # a derivative has been begun, so a float's bits would hide a part of it
        self.tapes = 0  # how many functions that are being differentiated have not returned yet
        self.effects: dict[type[Effect], Any] = {kind: kind(self) for kind in effects}
        self.opaque: Any = self.effects[semantics.opaque_steps]  # see `recording/opaque/steps.py`
        self._expressions: dict[Value, str] = {}
        self.guarded: dict[Value, np.ndarray] = {}
        self._pending_checks: list[Value] = []  # recorded, but not yet evaluated on this call's data
        self._evaluator = Evaluator(self.builder.nodes, self._read_input, options.run_loop)

    def release(self) -> None:
        """Let go of the call's arrays."""
        self._evaluator = Evaluator((), self._read_input)
        self.guard_function.release()
        self.mentions.release()
        self.loops.captured_lists.clear()
        del self.environment
        self.first_frame = None
        for error in filter(None, (self.verdict.refusal, *self.verdict.unavoidable)):
            error.__traceback__ = None  # whose frames hold them, in a cycle

    def effect(self, kind: type[SomeEffect]) -> SomeEffect:
        """Return this trace's record of one kind of effect."""
        return self.effects[kind]

    def _flush_effects(self) -> None:
        for effect in self.effects.values():
            effect.flush()

    def require_no_traps(self) -> None:
        """Refuse if the function has set an error state that traps."""
        if error_state.current() is not self.error_state and error_state.traps():
            refuse(error_state.REFUSAL)

    def input(
        self, expression: str, type: ArrayType, strides: tuple[int, ...] = (), contents: np.ndarray | None = None
    ) -> Value:
        """Return the graph input that the guard function computes by `expression`.

        Without its `contents` on this call, the guard function is asked for them if they are needed.
        """
        if expression not in self.inputs:
            self.inputs[expression] = (value := Value(type)), strides
            self._expressions[value] = expression
            if contents is not None:
                self._evaluator.give(value, contents)
        return self.inputs[expression][0]

    def late_input(
        self, expression: str, type: ArrayType, strides: tuple[int, ...], contents: np.ndarray | None = None
    ) -> Value:
        """Return an input whose expression has an effect, so it is evaluated once, after the guard function's guards
        have passed.
        """
        self.late_inputs[name := self.guard_function.fresh()] = expression
        return self.input(name, type, strides, contents)

    def _read_input(self, value: Value) -> np.ndarray:
        expression = self._expressions.get(value)
        if expression is None or expression in self.late_inputs:
            refuse("this needs the contents of an array that has none until the call runs. Select with np.where.")
        return np.asarray(self.guard_function.evaluate(expression))

    def array(self, value: Value) -> np.ndarray:
        """Return the contents of a `known` value, which the caller must not modify."""
        self._flush_effects()
        return self._evaluator.arrays([value])[0]

    def actual(self, value: Value) -> np.ndarray:
        """Return the contents of any value on this call, which the caller must not modify. Other calls' will differ."""
        self._flush_effects()
        if self._pending_checks:  # what follows a failed check is computed from nonsense
            pending, self._pending_checks = self._pending_checks, []
            if any(wrong.any() for wrong in self._evaluator.arrays(pending)):
                self.verdict.is_spoiled = True
                raise CheckFailed
        return self.array(value)

    def remember(self, value: Value, contents: np.ndarray, keep: bool = True) -> None:
        """Give a value's contents on this call, so that `actual` need not compute them.

        Without `keep` it may yet be computed, to save memory.
        """
        self._evaluator.give(value, contents, keep)

    def guard(self, value: Value) -> np.ndarray:
        """Return the contents of an integer or boolean value, and guard them, so that only calls with the same use this
        trace.
        """
        assert value.dtype.kind in "biu", "to fix a float would drop its derivative"
        if value.known:
            return self.array(value)
        if value in self.lengths.sizes:
            return np.full(value.shape, int(self.lengths.sizes[value]), value.dtype)
        if value not in self.guarded:
            for region in self.open_regions():
                if region.varies(value):
                    self.loops.note_varying_test()
                    self.loops.blame(region.source)
                    refuse(f"Python needs a value that varies inside {region.title}. {region.advice}")
            self.loops.note_test(current_builder().source, on_data=True)
            contents = self.decided(value) if value.type.size == 1 else self.actual(value)
            if value.type.size == 1:
                self._guard_element(value, int(contents.astype(INT64).item()))
            elif value.type.size:
                differs = ops.apply("not_equal", value, ops.constant(contents.copy()))
                self._add_guard(ops.apply("equal", _largest(differs), False), None, None)
            self.guarded[value] = contents
        return self.guarded[value]

    def decided(self, value: Value) -> np.ndarray:
        """Return the contents that tracing goes on with, for the single boolean or integer that is guarded next.

        Near a tie, compiled code may round to another outcome than NumPy. Its outcome is then in `options.forced`
        and wins, or the new trace would fail the same guard again.
        """
        contents = self.actual(value)
        outcome, place = int(contents.astype(INT64).item()), len(self.tests.path)
        if place < len(self.options.forced) and (forced := self.options.forced[place]) not in (None, outcome):
            self.tests.was_overruled = True
            self.remember(value, contents := np.full(value.shape, forced).astype(value.dtype))
        return contents

    def _guard_element(self, value: Value, outcome: int) -> None:
        self.loops.note_outcome((current_builder().source, value.dtype), outcome)
        if self.loops.swings > _MOST_SWINGS and self.environment.may_leave and self.loops.unrolled:
            refuse_length(f"{_MOST_SWINGS:,} steps that depend on the data")
        value = ops.reshape(value, ())
        if value.dtype == BOOL:
            self._add_guard(value if outcome else ops.apply("equal", value, False), outcome, None)
        else:
            value = ops.cast(value, INT64)
            self._add_guard(ops.apply("equal", value, outcome), outcome, value)

    def may_defer(self) -> bool:
        """Return whether this line may put off a guard, in the hope that none will be needed."""
        if (source := current_builder().source) in self.options.eager or (
            self.options.single_use and self.region is None and not self.loops.open
        ):
            return False
        if not self.loops.open:  # where a guard could hardly serve instead
            self.verdict.deferred.add(source)
        return True

    def may_roll(self, source: Source) -> bool:
        """Return whether this line's loop or branch may become a region, which no earlier attempt has ruled out."""
        return source not in self.options.eager

    def open_regions(self) -> Iterator[Region]:
        region = self.region
        while region is not None:
            yield region
            region = region.outer

    def require_no_region(self, effect: str) -> None:
        """Give up the open regions, for something that has to happen anew each time that the code runs."""
        if regions := [*self.open_regions()]:
            self.verdict.misjudged.update(region.source for region in regions)
            regions[0].give_up(effect)

    def require_closed(self, graph: Graph) -> None:
        self.lengths.require_settled(graph.nodes)
        for node in graph.nodes if self.regions else ():
            if type(node.op) is Parameter:
                node.op.region.give_up("keeping a value for later", node.source)

    def gate(self) -> Value | None:
        """Return the graph's boolean that says whether every test so far has held, or None before the first test."""
        if self.region is None or self.tests.holds is None:
            return self.tests.holds if self.region is None else self.region.holds
        return both(self.tests.holds, self.region.holds)

    def expect(self, condition: Value) -> None:
        """Add a guard on a boolean scalar that the caller knows to be true on this call."""
        if condition.known:
            return
        if self.region is None:
            self._add_guard(condition, None, None)
        else:
            condition = condition if self.only_if is None else condition | ops.apply("invert", self.only_if)
            self.region.holds = both(self.region.holds, condition)

    def is_usual(self, condition: Value) -> bool:
        """Guard a condition that is hardly ever false, and return it. A region takes it for granted."""
        if self.region is None or condition.known:
            return bool(self.guard(condition))
        self.expect(condition)
        return True

    def _add_guard(self, holds: Value, outcome: int | None, culprit: Value | None) -> None:
        """Record that `holds` must be true. `culprit` is the guarded integer, which is reported if it is not."""
        if current_builder() is not self.builder:
            refuse("a branch on a value cannot be compiled here. Select with np.where.")
        if not self.options.single_use:
            self.add_test(Guard(len(self.tests.path), self.builder.source, culprit is None), holds, culprit)
        self.tests.path.append(outcome)

    def check(self, wrong: Value, culprits: Value, kind: type[Exception], message: str) -> None:
        """Raise `kind` if any of `wrong` is set: now if that is known, and otherwise on every such call.

        `message` may have a {} for one of the culprits. A call that fails is traced again, for single use, which
        raises the error where the user's code can catch it.
        """
        if self.only_if is not None and not wrong.known:
            wrong = wrong & ops.broadcast(self.only_if, wrong.shape)
        if self.region is not None and not wrong.known:
            return self.expect(ops.apply("equal", _largest(wrong), False))
        if (wrong.known and culprits.known) or self.options.single_use:
            if (flags := self.array(wrong)).any():
                self.verdict.data_error = kind(message.replace("{}", str(self.array(culprits)[flags][0])))
                raise self.verdict.data_error
            return
        self.add_test(None, ops.apply("equal", _largest(wrong), False), None)
        self._pending_checks.append(wrong)
        if kind is TraceError:
            self.tests.refusals[len(self.tests.sites) - 1] = TraceError(message)

    def add_test(self, guard: Guard | None, holds: Value, culprit: Value | None) -> None:
        self._flush_effects()
        self.tests.add(guard, holds, culprit)


def _largest(x: Value) -> Value:
    return ops.Reduce("maximum", tuple(range(len(x.shape))))(x) if x.shape else x


def current_trace() -> Trace:
    if (trace := active_trace.get()) is None:
        raise TraceError("a traced value was used outside the call that made it. Return it from the function instead.")
    return trace


def outside_trace(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return Context().run(function, *args, **kwargs)


def refuse(message: str, source: Source | None = None, *, is_opaque: bool = False) -> NoReturn:
    """Raise a `TraceError` for something that cannot be compiled.

    The trace remembers it, so that neither the user's `except` nor NumPy's can swallow it.
    """
    error = refusal(message, source, is_opaque=is_opaque)
    if (trace := active_trace.get()) is not None:
        verdict = trace.verdict
        verdict.swallowed = verdict.swallowed + 1 if verdict.refusal else 0
        if verdict.swallowed > _MOST_SWALLOWED:  # by a loop that may try again for ever
            _leave_handlers(trace)
        verdict.refusal = verdict.refusal or error
    raise error


def _traced_frames(trace: Trace) -> list[FrameType]:
    """Return the frames from the traced function down to that of the caller's caller."""
    return frames_within(trace.first_frame, sys._getframe(2))[::-1]  # the caller's own would keep the list in a cycle


def _leave_handlers(trace: Trace) -> NoReturn:
    """End a trace from within the user's `try`. Only an error in the handler itself gets past a bare `except`."""

    def on_event(frame: FrameType, event: str, _: Any) -> Any:
        if event == "line":
            raise CheckFailed
        return on_event

    for frame in _traced_frames(trace):
        if is_user_file(frame.f_code.co_filename):
            frame.f_trace = on_event
    sys.settrace(lambda *_: None)  # the end of the attempt puts the earlier one back
    raise CheckFailed


def refusal(message: str, source: Source | None = None, *, is_opaque: bool = False) -> TraceError:
    """Return a `TraceError` that knows which of the user's expressions are being evaluated."""
    error = TraceError(message, source)
    if (trace := active_trace.get()) is not None:
        error.is_opaque = is_opaque
        error.arising_in((frame, frame.f_lasti) for frame in _traced_frames(trace))
        if error.is_opaque and trace.region is None and not trace.loops.open and not trace.options.calls_opaque:
            trace.verdict.unavoidable.append(error)
    return error


def refuse_opaque(message: str) -> NoReturn:
    """Refuse the use of something that a trace cannot see into. Where it can, `jit/` breaks the graph there."""
    refuse(message, is_opaque=True)


def refuse_length(limit: str | None = None) -> NoReturn:
    """Refuse a program that is too long. The `limit` that it has passed is by default that on operations."""
    limit = limit or f"{MOST_OPERATIONS:,} operations"
    (trace := current_trace()).verdict.is_too_long = True
    reasons = [f"The loop at {loop} is unrolled: {reason}. " for loop, reason in trace.loops.unrolled.items()]
    refuse(
        f"the program has more than {limit}, which is too long to compile. "
        f"{''.join(reasons[:3])}"
        "Change the loop so that it can be rolled, write it with tracejit.scan, or decorate a function that does one "
        "step of it and call that from a plain Python loop."
    )


def _start_operation(name: str) -> Trace:
    """Count one of the user's own operations, and mark the nodes that follow with its line."""
    trace = current_trace()
    current_builder().source = user_source(name)
    trace.operations += 1
    if trace.operations > MOST_OPERATIONS or len(trace.builder.nodes) > _MOST_NODES:
        refuse_length()
    if trace.operations in _LOOKS_FOR_LOOPS:
        trace.loops.notice()
    trace.require_no_traps()
    trace.depth = 1
    return trace


def run_operation(name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function`, marking the nodes it makes with the user's line and the operation's name."""
    if (trace := active_trace.get()) is not None and trace.depth:
        return function(*args, **kwargs)
    trace = _start_operation(name)
    try:
        result = function(*args, **kwargs)
        # `tracer is True` cannot be intercepted, so code that asks it gets a real boolean, at the cost of a guard.
        if hasattr(type(result), "python_type") and (kind := result.python_type) in (bool, np.bool_):
            if kind in trace.identity.identified_booleans:
                return kind(bool(result))
            trace.identity.traced_booleans.add(kind)
        return result
    except Exception:
        trace.verdict.has_raised = True
        raise
    finally:
        trace.depth = 0


def called_back(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that is, or that calls back, the user's. Its operations are the user's own, with their lines."""
    trace = current_trace()
    depth, trace.depth = trace.depth, 0
    try:
        return function(*args, **kwargs)
    finally:
        trace.depth = depth


def operation(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def marked(*args: Any, **kwargs: Any) -> Any:
        return run_operation(name, function, *args, **kwargs)

    return marked
