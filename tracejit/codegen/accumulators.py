"""The running values of reductions."""

from __future__ import annotations

from tracejit.codegen import scalars
from tracejit.codegen.scope import Scope
from tracejit.codegen.vectors import Slot, Vector, constant, select
from tracejit.ir.loops import Statement
from tracejit.ir.ops import identity

# A lane adds at most this many terms in a row before they go into the compensated total. That bounds the
# error of a sum of any length by that of this many additions, which is NumPy's bound for its shortest runs.
BLOCK = 16


class Accumulator:
    def __init__(self, scope: Scope, statement: Statement, lanes: int, long: bool) -> None:
        assert statement.combine is not None
        self._combine, dtype = statement.combine, statement.value.dtype
        self._identity = constant(scope.builder, identity(self._combine, dtype), dtype, lanes)
        self._running = Slot(self._identity)
        self.compensated = long and self._combine == "add" and dtype.kind == "f"
        if self.compensated:
            self._total, self._error = Slot(self._identity), Slot(self._identity)

    def add(self, term: Vector, active: int) -> None:
        """Only the first `active` lanes of `term` count."""
        lanes = self._identity.lanes
        if active < lanes:
            term = term.shuffle([min(lane, active - 1) for lane in range(lanes)])
            term = term.shuffle([lane if lane < active else lanes for lane in range(lanes)], self._identity)
        self._running.set(scalars.apply(self._combine, term, self._running.get()))

    def end_block(self) -> None:
        if self.compensated:
            total, block = self._total.get(), self._running.get()
            new_total = total + block
            taken = new_total - total
            self._error.set(self._error.get() + ((total - (new_total - taken)) + (block - taken)))
            self._total.set(new_total)
            self._running.set(self._identity)

    def result(self, across_lanes: bool) -> Vector:
        result = self._running.get()
        if self.compensated:
            total, error = self._total.get(), self._error.get()
            result = total + (result + select(error.equal(error), error, 0))  # an infinite total has no error
        while across_lanes and result.lanes > 1:
            half = result.lanes // 2
            result = scalars.apply(self._combine, result.shuffle(range(half)), result.shuffle(range(half, 2 * half)))
        return result
