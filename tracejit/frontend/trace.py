"""The state of one run of a function on tracers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NoReturn

import numpy as np

from tracejit.errors import Source, TraceError, user_source
from tracejit.frontend.script import Script
from tracejit.ir import ops
from tracejit.ir.graph import INT64, ArrayType, Builder, Value, current_builder
from tracejit.ir.interpret import evaluate

_MOST_NODES = 1_000_000
_REMEMBERED_BYTES = 256 << 20

active_trace: ContextVar[Trace | None] = ContextVar("trace", default=None)


class Trace:
    def __init__(self) -> None:
        self.builder, self.script = Builder(), Script()
        self.inputs: dict[str, tuple[Value, tuple[int, ...]]] = {}  # by the script's expression for each
        self.draws: dict[str, str] = {}  # the expression for each input that takes from a generator, by name
        self.refusal: TraceError | None = None
        self.needs_highest = False  # some compiled function in it asked for precision="highest"
        self.depth = 0  # of operations in progress; only the outermost is the user's
        # The number of the first check that failed (from 1) and its culprit; and each check's error.
        self.failure: tuple[Value, Value] | None = None
        self.errors: list[tuple[type[Exception], str]] = []
        self._arrays: dict[Value, np.ndarray] = {}
        self._array_bytes = 0

    def input(self, expression: str, type: ArrayType, strides: tuple[int, ...] = ()) -> Value:
        return self.inputs.setdefault(expression, (Value(type), strides))[0]

    def draw(self, expression: str, type: ArrayType, strides: tuple[int, ...]) -> Value:
        """An input whose expression has an effect, so it is evaluated once, after every guard has passed."""
        self.draws[name := self.script.fresh()] = expression
        return self.input(name, type, strides)

    def array(self, value: Value) -> np.ndarray:
        """The contents of a `known` value, which the caller must not modify."""
        pending = [value]
        while pending:
            node = pending[-1].node
            assert node is not None
            if pending[-1] in self._arrays:
                pending.pop()
            elif missing := [operand for operand in node.inputs if operand not in self._arrays]:
                pending += missing
            else:
                results = evaluate(node, [self._arrays[operand] for operand in node.inputs])
                self._arrays.update(zip(node.outputs, results))
                self._array_bytes += sum(result.nbytes for result in results if result.base is None)
        array = self._arrays[value]
        if self._array_bytes > _REMEMBERED_BYTES:
            self._arrays = {kept: self._arrays[kept] for kept in (value, *value.operands) if kept in self._arrays}
            self._array_bytes = 0
        return array

    def check(self, wrong: Value, culprits: Value, kind: type[Exception], message: str) -> None:
        """Raise `kind` if any of `wrong` is set: now if that is known, and otherwise on every such call.

        `message` has a {} for one of the culprits. The checks are ordinary values of the graph, and
        arguments are written only where all have passed, so no back end needs to know of them.
        """
        if wrong.known and culprits.known:
            if self.array(wrong).any():
                raise kind(message.format(self.array(culprits)[self.array(wrong)][0]))
            return
        largest = ops.Reduce("maximum", tuple(range(len(wrong.shape))))
        culprit = largest(ops.where(wrong, ops.cast(culprits, INT64), np.iinfo(INT64).min))
        self.errors.append((kind, f"{user_source().describe()}: ".replace("{}", "{ }") + message))
        number = ops.where(largest(wrong), ops.full(len(self.errors), culprit.type), 0)
        if self.failure:
            failed = self.failure[0] > 0
            number, culprit = (ops.where(failed, old, new) for old, new in zip(self.failure, (number, culprit)))
        self.failure = number, culprit


def current_trace() -> Trace:
    if (trace := active_trace.get()) is None:
        raise TraceError("a traced value was used outside the call that made it. Return it from the function instead.")
    return trace


def refuse(message: str, source: Source | None = None) -> NoReturn:
    """The trace remembers it, so that neither the user's `except` nor NumPy's can swallow it."""
    error = TraceError(message, source)
    if (trace := active_trace.get()) is not None:
        trace.refusal = trace.refusal or error
    raise error


def run_operation(name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function`, marking the nodes it makes with the user's line and the operation's name."""
    trace = current_trace()
    if trace.depth == 0:
        current_builder().source = user_source(name)
        if len(trace.builder.nodes) > _MOST_NODES:
            refuse("the program is too long to compile. Decorate the body of the loop instead of the whole loop.")
    trace.depth += 1
    try:
        return function(*args, **kwargs)
    finally:
        trace.depth -= 1


def operation(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def marked(*args: Any, **kwargs: Any) -> Any:
        return run_operation(name, function, *args, **kwargs)

    return marked
