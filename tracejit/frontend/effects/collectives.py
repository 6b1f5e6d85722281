"""Collectives in a trace.

They enter it with no order, since derivatives and batching make them too. Before anything is computed, each becomes a
library step that takes its number in the `journal` from the one before, which keeps them apart, alive and in program
order. A step also takes whether every test so far has held: after one has failed, its operand is nonsense, and the call
will begin again, so nothing is sent.

A region's body may be run again for a gradient, or for a branch that is not taken. So one with a collective gives up.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tracejit.frontend.core.effect import Effect
from tracejit.frontend.core.trace import Trace, active_trace, current_trace, refuse
from tracejit.frontend.effects import journal
from tracejit.frontend.effects.journal import Exchange
from tracejit.frontend.library.steps import TOKEN
from tracejit.ir.graph import ArrayType, Node, Value, current_builder
from tracejit.ir.ops.compound import Batched, Batcher, Compound
from tracejit.ir.ops.library import Routine, Tangents, UnknownTangent


@dataclass(frozen=True)
class Collective(Compound):
    """The op of a collective: (x) -> (result, number).

    A derivative is (x, number) -> result, so that ranks can tell whose it is.
    """

    exchange: Exchange
    is_derivative: bool = False

    foldable, is_library, has_effects = False, True, True

    @property
    def name(self) -> str:
        return self.exchange.name

    def infer(self, x: ArrayType, *origin: ArrayType) -> Any:
        return x if self.is_derivative else (x, TOKEN)

    def evaluate(self, x: np.ndarray, *origin: np.ndarray) -> Any:
        """Return the result as if all ranks were alike.

        Only a region is ever evaluated with no order, to find the shapes of its library steps' results.
        """
        assert active_trace.get() is not None, "a program holds only ordered collectives"
        return [self.exchange.imagine(x), np.array(journal.ALONE)][: 2 - self.is_derivative]

    def _origin(self, node: Node) -> Value:
        return node.inputs[1] if self.is_derivative else node.outputs[1]

    def jvp(self, node: Node, tangents: Tangents) -> Tangents:
        assert tangents[0] is not None
        if (exchange := self.exchange.derived(transposed=False)) is None:
            tangent = UnknownTangent(self.name, tangents[0].type, node.source)(tangents[0])
        else:
            tangent = Collective(exchange, True)(tangents[0], self._origin(node))
        return [tangent, None][: len(node.outputs)]

    def adjoint(self, node: Node, cotangent: Value, position: int) -> Value:
        exchange = self.exchange.derived(transposed=True)
        assert exchange is not None
        return Collective(exchange, True)(cotangent, self._origin(node))

    def batch_node(self, operands: Sequence[Value], is_batched: Sequence[bool], batcher: Batcher) -> Batched:
        # It works element by element, so one transfer carries every example.
        results = self.results(*operands)
        return results, [True, False][: len(results)]


@dataclass(frozen=True)
class _CollectiveRoutine(Routine):
    exchange: Exchange
    is_derivative: bool
    is_gated: bool = False

    takes_out = True

    def run(self, x: np.ndarray, *rest: np.ndarray, out: np.ndarray | None = None) -> list[Any]:
        out, number = np.empty(x.shape, x.dtype) if out is None else out, int(rest[self.is_derivative])
        if self.is_gated and not rest[-1]:
            out[...] = x
        else:
            number = journal.perform(self.exchange, number, x, int(rest[0]) if self.is_derivative else -1, out)
        return [out, np.array(number)]


@dataclass(frozen=True)
class _Ordered(Collective):
    """A collective that has its place in the order.

    It also takes the token that the last one gave and perhaps a gate, and always gives a token.
    """

    is_gated: bool = False

    @property
    def routine(self) -> _CollectiveRoutine:
        return _CollectiveRoutine(self.exchange, self.is_derivative, self.is_gated)

    def infer(self, x: ArrayType, *rest: ArrayType) -> Any:
        return x, TOKEN

    def evaluate(self, x: np.ndarray, *rest: np.ndarray) -> Any:
        return self.routine.run(x, *rest)


def collective(exchange: Exchange, x: Value) -> Value:
    trace = current_trace()
    if (
        refusal := trace.verdict.refusal or trace.verdict.late_refusal
    ):  # the function went on as it would not have in NumPy
        raise refusal
    if trace.identity.has_hidden_booleans:  # likewise, and this trace is about to be made again
        refuse("a collective cannot be compiled after `is` has been asked of a traced boolean.")
    result, _ = current_builder().add(Collective(exchange), (x,))
    trace.effect(Collectives).flush()
    return result


class Collectives(Effect):
    """The effect of exchanging arrays with other ranks, which all have to do so in the same order."""

    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self._seen, self._first_tests, self._name = 0, 0, ""
        self._start = journal.begin() if trace.options.is_called else np.array(journal.ALONE)
        self.token: Value | None = None

    def flush(self) -> None:
        """Order the collectives added since the last flush. They change in place, as others use their results."""
        trace = self.trace
        start, self._seen = self._seen, len(trace.builder.nodes)
        for position, node in enumerate(trace.builder.nodes[start:], start):
            if type(op := node.op) is Collective and trace.verdict.refusal is None:
                if regions := [region for region in trace.regions if region.spans(position)]:
                    trace.verdict.misjudged.update(region.source for region in regions)
                    regions[-1].give_up("a collective")
                gate = () if trace.tests.holds is None else (trace.tests.holds,)
                node.op = _Ordered(op.exchange, op.is_derivative, bool(gate))
                node.inputs = (*node.inputs, self.token or self._first_token(), *gate)
                node.outputs += (Value(TOKEN, node),) * op.is_derivative
                self.token = node.outputs[1]

    def _first_token(self) -> Value:
        trace = self.trace
        self._first_tests = len(trace.tests.sites)
        token = trace.late_input("", TOKEN, (), self._start)
        self._name = next(reversed(trace.late_inputs))
        return token

    def catch_up(self) -> None:
        """Make the collectives that have been traced so far."""
        self.flush()
        if self.token is not None and journal.failure() is None:
            self.trace.array(self.token)

    def complete(self) -> None:
        """Make the collectives of a call that has raised.

        For a call that has raised: NumPy would have made the collectives before the error, and others wait.
        """
        try:
            self.catch_up()
        finally:
            journal.deliver()

    def outputs(self) -> dict[str, Value]:
        trace = self.trace
        self.flush()
        if self.token is not None:
            if (failure := journal.failure()) is not None:  # the function has caught it, as later calls need not
                raise failure
            constant, may_repeat = trace.guard_function.constant, len(trace.tests.sites) > self._first_tests
            real = f"{constant(journal.begin)}({may_repeat})"
            trace.late_inputs[self._name] = real if trace.options.is_called else constant(self._start)
        return {} if self.token is None else {"last_collective": self.token}

    def epilogue(self) -> list[str]:
        return [] if self.token is None else [f"{self.trace.guard_function.constant(journal.deliver)}(last_collective)"]
