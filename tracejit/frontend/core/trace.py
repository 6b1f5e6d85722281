"""The state of one run of a function on tracers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterator
from contextvars import Context, ContextVar
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from tracejit.errors import Source, TraceError, user_source
from tracejit.frontend.core import error_state
from tracejit.frontend.core.guard_function import GuardFunction
from tracejit.frontend.core.mentions import Mentions
from tracejit.frontend.core.paths import Guard, Path
from tracejit.ir import ops
from tracejit.ir.evaluator import Evaluator
from tracejit.ir.graph import BOOL, INT64, ArrayType, Builder, Graph, Value, current_builder
from tracejit.ir.ops import Parameter

if TYPE_CHECKING:
    from tracejit.frontend.capture.environment import Environment
    from tracejit.frontend.capture.regions import Region

MOST_OPERATIONS = 300_000
_MOST_NODES = 10 * MOST_OPERATIONS  # since one operation, such as a gradient, may make many

active_trace: ContextVar[Trace | None] = ContextVar("trace", default=None)


class CheckFailed(BaseException):
    """Ends a trace that has run past an error in its data. It is too late for the user's `except` to see it."""


class Trace:
    """Its first guards take the outcomes in `forced`, which compiled code saw, in place of NumPy's rounding.

    One that is `single_use` serves only the call that it is made from, so its guards need no checking, and its checks
    raise at once. On the `eager` lines, an integer or the outcome of `max` is guarded rather than kept traced, and a
    region runs as plain Python.
    The arrays whose labels are `joined` overlap, and are traced as views of their bases.
    With `is_called`, the user has called the function, rather than asked about it.
    """

    def __init__(
        self,
        forced: Path = (),
        single_use: bool = False,
        eager: Container[Source] = (),
        joined: frozenset[str] = frozenset(),
        is_called: bool = False,
    ) -> None:
        self.builder, self.guard_function = Builder(), GuardFunction()
        self.inputs: dict[str, tuple[Value, tuple[int, ...]]] = {}  # by the script's expression for each
        self.scalars: dict[str, str] = {}  # the number in each input that may share an array with others
        self.numbers: dict[str, Any] = {}  # what the script has computed, by its expression
        self.draws: dict[str, str] = {}  # expressions with effects, by name, to run between the guards and the program
        self.generators: list[str] = []  # the expression for each that a failed call has to rewind
        self.last_draw: Value | None = None  # an output, so that draws happen whether or not they are used
        self.refusal: TraceError | None = None
        self.needs_highest = False  # some compiled function in it asked for precision="highest"
        self.depth = 0  # of operations in progress; only the outermost is the user's
        self.operations, self.is_too_long = 0, False
        self.late_refusal: TraceError | None = None  # unless the function raises an error of its own
        self.data_error: Exception | None = None  # what a check has raised
        self.usage_error: Exception | None = None  # a breach of our own rules, which plain Python might not notice
        self.is_spoilt = False  # by `CheckFailed`, even if a bare `except` has swallowed that
        self.texts: list[tuple[Callable[..., str], tuple]] = []  # the call that each marker in a string stands for
        self.text_lists: list[Any] = []  # that such a string would have been appended to
        self.joined, self.is_called = joined, is_called
        self.filters: tuple = ()  # of warnings, which the function has set
        self.environment: Environment  # that the function runs in
        self.mentions = Mentions()
        self.compared: set[str] = set()  # the names that the code has on the right of an `is`
        # The kinds of boolean that it asks `is` about, which must therefore be real, and those that have been traced.
        self.identified_booleans: set[type] = set()
        self.traced_booleans: set[type] = set()
        self.array_classes: dict[int, type] = {}  # of the arrays that were passed in, by their tracers' ids
        self.error_state, self.traps = error_state.current(), error_state.traps()
        self.is_left_to_numpy = False  # this call, that is, but not later ones
        self.differentiates = False  # a derivative has been begun, so a float's bits would hide a part of it
        self.readings: list[str] = []  # lines that read a clock after the program, or compute with what it showed
        self.timed_operations: int | None = None  # how many there had been at the first such reading
        self.deferred: set[Source] = set()  # the lines that might have been eager
        self.misjudged: set[Source] = set()  # and those that have to be
        self.only_if: Value | None = None  # where checks count, while one side of a choice is traced
        self.tests: list[Guard | None] = []  # None for a check
        self.path: list[int | None] = []
        self.flips = 0  # how often a guard has come out otherwise than the last at the same place
        self.was_overruled = False  # a forced outcome was not the one that NumPy computes
        # Whether every test has held, how many did before the first that failed, and what that one saw.
        self.holds: Value | None = None
        self.passed: Value | None = None
        self.culprit: Value | None = None
        self.region: Region | None = None  # the innermost that is open
        self.regions: list[Region] = []
        self.order_effects: Callable[[], None] = lambda: None  # before values are computed, or `holds` changes
        self._forced, self.single_use, self._eager = forced, single_use, eager
        self._expressions: dict[Value, str] = {}
        self._outcomes: dict[Source, int | None] = {}
        self._guarded: dict[Value, np.ndarray] = {}
        self._unseen: list[Value] = []  # the checks that this call has yet to be put to
        self._evaluator = Evaluator(self.builder.nodes, self._read_input)

    def release(self) -> None:
        """Let go of the call's arrays."""
        self._evaluator = Evaluator((), self._read_input)
        self.guard_function.release()
        self.mentions.release()
        del self.environment

    @property
    def has_hidden_booleans(self) -> bool:
        """Whether `is` may have been asked of a boolean's stand-in."""
        return not self.identified_booleans.isdisjoint(self.traced_booleans)

    def require_no_traps(self) -> None:
        """For an error state that the function has set itself."""
        if error_state.current() is not self.error_state and error_state.traps():
            refuse(error_state.REFUSAL)

    def input(
        self, expression: str, type: ArrayType, strides: tuple[int, ...] = (), contents: np.ndarray | None = None
    ) -> Value:
        """Without its `contents` on this call, the script is asked for them if they are needed."""
        if expression not in self.inputs:
            self.inputs[expression] = (value := Value(type)), strides
            self._expressions[value] = expression
            if contents is not None:
                self._evaluator.give(value, contents)
        return self.inputs[expression][0]

    def draw(
        self, expression: str, type: ArrayType, strides: tuple[int, ...], contents: np.ndarray | None = None
    ) -> Value:
        """An input whose expression has an effect, so it is evaluated once, after the script's guards have passed."""
        self.require_no_region("a random draw")
        self.draws[name := self.guard_function.fresh()] = expression
        return self.input(name, type, strides, contents)

    def _read_input(self, value: Value) -> np.ndarray:
        expression = self._expressions.get(value)
        if expression is None or expression in self.draws:
            refuse("this needs the contents of an array that has none until the call runs. Select with np.where.")
        return np.asarray(self.guard_function.evaluate(expression))

    def array(self, value: Value) -> np.ndarray:
        """The contents of a `known` value, which the caller must not modify."""
        self.order_effects()
        return self._evaluator.arrays([value])[0]

    def actual(self, value: Value) -> np.ndarray:
        """The contents of any value on this call, which the caller must not modify. Other calls' will differ."""
        self.order_effects()
        if self._unseen:  # what follows a failed check is computed from nonsense
            unseen, self._unseen = self._unseen, []
            if any(wrong.any() for wrong in self._evaluator.arrays(unseen)):
                self.is_spoilt = True
                raise CheckFailed
        return self.array(value)

    def remember(self, value: Value, contents: np.ndarray, keep: bool = True) -> None:
        """Spare `actual` from computing it. Without `keep` it may yet be computed, to save memory."""
        self._evaluator.give(value, contents, keep)

    def guard(self, value: Value) -> np.ndarray:
        """The contents of an integer or boolean value, which every call that uses this trace must then have too."""
        assert value.dtype.kind in "biu", "to fix a float would drop its derivative"
        if value.known:
            return self.array(value)
        if value not in self._guarded:
            for region in self._open_regions():
                if region.varies(value):
                    refuse(f"Python needs a value here, but inside `{region.name}` it varies. {region.advice}")
            contents = self.actual(value)
            if value.type.size == 1:
                contents = self._guard_element(value, contents)
            elif value.type.size:
                differs = ops.apply("not_equal", value, ops.constant(contents.copy()))
                self._add_guard(ops.apply("equal", _largest(differs), False), None, None)
            self._guarded[value] = contents
        return self._guarded[value]

    def _guard_element(self, value: Value, contents: np.ndarray) -> np.ndarray:
        outcome, place = int(contents.astype(INT64).item()), len(self.path)
        if place < len(self._forced) and (forced := self._forced[place]) not in (None, outcome):
            outcome, self.was_overruled = forced, True
            self.remember(value, contents := np.full(value.shape, outcome).astype(value.dtype))
            outcome = int(contents.astype(INT64).item())
        value = ops.reshape(value, ())
        if value.dtype == BOOL:
            self._add_guard(value if outcome else ops.apply("equal", value, False), outcome, None)
        else:
            value = ops.cast(value, INT64)
            self._add_guard(ops.apply("equal", value, outcome), outcome, value)
        return contents

    def may_defer(self) -> bool:
        """Whether this line may put off a guard, in the hope that none will be needed."""
        if (source := current_builder().source) in self._eager or (self.single_use and self.region is None):
            return False
        self.deferred.add(source)
        return True

    def may_roll(self, source: Source) -> bool:
        return source not in self._eager

    def _open_regions(self) -> Iterator[Region]:
        region = self.region
        while region is not None:
            yield region
            region = region.outer

    def require_no_region(self, effect: str) -> None:
        """For what has to happen anew each time that the code runs."""
        if regions := [*self._open_regions()]:
            self.misjudged.update(region.source for region in regions)
            regions[0].give_up(effect)

    def require_closed(self, graph: Graph) -> None:
        for node in graph.nodes if self.regions else ():
            if type(node.op) is Parameter:
                node.op.region.give_up("keeping a value for later", node.source)

    def gate(self) -> Value | None:
        """Whether every test has held so far. None if there has been none."""
        if self.region is None or self.holds is None:
            return self.holds if self.region is None else self.region.holds
        return _BOTH(self.holds, self.region.holds)

    def expect(self, condition: Value) -> None:
        """A guard on a boolean scalar that the caller knows to be true on this call."""
        if condition.known:
            return
        if self.region is None:
            self._add_guard(condition, None, None)
        else:
            condition = condition if self.only_if is None else condition | ops.apply("invert", self.only_if)
            self.region.holds = _BOTH(self.region.holds, condition)

    def is_usual(self, condition: Value) -> bool:
        """A guard on what is hardly ever false, which a region may therefore take for granted."""
        if self.region is None or condition.known:
            return bool(self.guard(condition))
        self.expect(condition)
        return True

    def _add_guard(self, holds: Value, outcome: int | None, culprit: Value | None) -> None:
        if current_builder() is not self.builder:
            refuse("a branch on a value cannot be compiled here. Select with np.where.")
        if not self.single_use:
            self._add_test(Guard(len(self.path), self.builder.source, culprit is None), holds, culprit)
        self.path.append(outcome)
        self.flips += self._outcomes.get(self.builder.source, outcome) != outcome
        self._outcomes[self.builder.source] = outcome

    def check(self, wrong: Value, culprits: Value, kind: type[Exception], message: str) -> None:
        """Raise `kind` if any of `wrong` is set: now if that is known, and otherwise on every such call.

        `message` may have a {} for one of the culprits. A call that fails is traced again, for single use, which
        raises the error where the user's code can catch it.
        """
        if self.only_if is not None and not wrong.known:
            wrong = wrong & ops.broadcast(self.only_if, wrong.shape)
        if self.region is not None and not wrong.known:
            return self.expect(ops.apply("equal", _largest(wrong), False))
        if (wrong.known and culprits.known) or self.single_use:
            if (flags := self.array(wrong)).any():
                self.data_error = kind(message.replace("{}", str(self.array(culprits)[flags][0])))
                raise self.data_error
            return
        self._add_test(None, ops.apply("equal", _largest(wrong), False), None)
        self._unseen.append(wrong)

    def _add_test(self, test: Guard | None, holds: Value, culprit: Value | None) -> None:
        """Tests are ordinary values, and arguments are written only if all have held.

        They are counted rather than numbered, so that every iteration of a loop makes the same nodes.
        """
        self.order_effects()
        self.tests.append(test)
        if culprit is not None:
            is_first = self.holds is None or self.culprit is None
            self.culprit = culprit if is_first else ops.Map("where")(self.holds, culprit, self.culprit)  # type: ignore[arg-type]
        self.holds = holds if self.holds is None else _BOTH(self.holds, holds)
        self.passed = _COUNTED(self.holds) if self.passed is None else _SUM(self.passed, _COUNTED(self.holds))


_BOTH, _SUM, _COUNTED = ops.Map("bitwise_and"), ops.Map("add"), ops.Cast(INT64)


def _largest(x: Value) -> Value:
    return ops.Reduce("maximum", tuple(range(len(x.shape))))(x) if x.shape else x


def current_trace() -> Trace:
    if (trace := active_trace.get()) is None:
        raise TraceError("a traced value was used outside the call that made it. Return it from the function instead.")
    return trace


def outside_trace(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return Context().run(function, *args, **kwargs)


def refuse(message: str, source: Source | None = None) -> NoReturn:
    """The trace remembers it, so that neither the user's `except` nor NumPy's can swallow it."""
    error = TraceError(message, source)
    if (trace := active_trace.get()) is not None:
        trace.refusal = trace.refusal or error
    raise error


def refuse_length() -> NoReturn:
    current_trace().is_too_long = True
    refuse(
        f"the program has more than {MOST_OPERATIONS:,} operations, which is too long to compile. Write the loop "
        "with tracejit.scan, or decorate a function that does one step of it and call that from a plain Python loop."
    )


def _start_operation(name: str) -> Trace:
    """The user's own operation, rather than one that it is made of."""
    trace = current_trace()
    current_builder().source = user_source(name)
    trace.operations += 1
    if trace.operations > MOST_OPERATIONS or len(trace.builder.nodes) > _MOST_NODES:
        refuse_length()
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
        if hasattr(type(result), "python_type") and (kind := result.python_type) in (bool, np.bool_):
            if kind in trace.identified_booleans:
                return kind(bool(result))
            trace.traced_booleans.add(kind)
        return result
    finally:
        trace.depth = 0


def operation(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def marked(*args: Any, **kwargs: Any) -> Any:
        return run_operation(name, function, *args, **kwargs)

    return marked
