"""The running values of reductions."""

from __future__ import annotations

import math

from tracejit.codegen import scalars
from tracejit.codegen.scope import Scope
from tracejit.codegen.vectors import StackSlot, Vector, constant, intrinsic, select
from tracejit.ir.graph import INT64
from tracejit.ir.loops import Statement
from tracejit.ir.ops import identity
from tracejit.ir.sizes import Size

# A lane adds at most this many terms in a row before they go into the total, which is compensated unless it takes only
# a few blocks. That bounds the error of a sum of any length by NumPy's bound for 128 terms.
BLOCK = 16
_FEW_BLOCKS = 4


class Accumulator:
    """The running value of a reduction.

    A `long` sum is cut into blocks, of which there may be a known number, symbolic or not. Its total has `kept` lanes.
    """

    def __init__(
        self, scope: Scope, statement: Statement, lanes: int, long: bool, blocks: int | None = None, kept: int = 0
    ) -> None:
        assert statement.combine is not None
        self._combine, dtype = statement.combine, statement.value.dtype
        self._identity = constant(scope.builder, identity(self._combine, dtype), dtype, lanes)
        self._running = StackSlot(self._identity)
        self.in_blocks = long and self._combine == "add" and dtype.kind == "f"
        self._blocks, self._kept = blocks, min(kept or lanes, lanes)
        self._compensated = blocks is None or type(blocks) is Size or blocks > _FEW_BLOCKS
        if self.in_blocks:
            self._total, self._error = (StackSlot(constant(scope.builder, 0, dtype, self._kept)) for _ in range(2))

    def resume(self, running: Vector) -> None:
        """Start from the result of earlier terms."""
        self._running.set(running)

    def add(self, term: Vector, active: int) -> None:
        """Add a term to the running value.

        Only the first `active` lanes of `term` count. One that is too wide is folded in halves first.
        """
        term = self._narrowed(self._padded(term, active), self._identity.lanes)
        self._running.set(self._merged(term, self._running.get()))

    def add_square(self, root: Vector, active: int) -> None:
        """Round once where the processor can. Squares cannot cancel, so that only makes their sum more accurate."""
        root = self._padded(root, active)
        self._running.set(intrinsic("fmuladd", root, root, self._running.get()))

    def _padded(self, term: Vector, active: int) -> Vector:
        lanes = max(self._identity.lanes, term.lanes)
        if active < lanes:
            term = term.splat(lanes) if term.lanes == 1 else term
            spare = term.constant(identity(self._combine, term.dtype))
            term = term.shuffle([lane if lane < active else term.lanes for lane in range(lanes)], spare)
        return term

    def _merged(self, first: Vector, second: Vector) -> Vector:
        return scalars.apply(self._combine, first, second)

    def _narrowed(self, vector: Vector, lanes: int) -> Vector:
        while vector.lanes > lanes:
            vector = self._merged(*vector.halves())
        return vector

    def end_block(self) -> None:
        if self.in_blocks:
            total, block = self._total.get(), self._narrowed(self._running.get(), self._kept)
            new_total = total + block
            if self._compensated:
                taken = new_total - total
                self._error.set(self._error.get() + ((total - (new_total - taken)) + (block - taken)))
            self._total.set(new_total)
            self._running.set(self._identity)

    def result(self, across_lanes: bool) -> Vector:
        result = self._running.get()
        if self.in_blocks:
            result = self._narrowed(result, self._kept)
            if self._compensated:
                error = self._error.get()
                counts = error.equal(error)  # an infinite total has no error
                if type(self._blocks) is Size:
                    counts &= constant(error.builder, self._blocks, INT64) > _FEW_BLOCKS
                result = result + select(counts, error, 0)
            result = self._total.get() + result
        return self._narrowed(result, 1) if across_lanes else result


class Extreme(Accumulator):
    """A maximum or minimum of floats across two or more lanes.

    A CPU's own instruction drops NaN, and keeping it takes two more for each register. Noting it on the side takes
    one comparison for every two.
    """

    def __init__(self, scope: Scope, statement: Statement, lanes: int) -> None:
        super().__init__(scope, statement, lanes, long=False)
        self._unordered = StackSlot(constant(scope.builder, 0, f"i{statement.value.dtype.itemsize}", lanes // 2))

    def add(self, term: Vector, active: int) -> None:
        term, seen = self._padded(term, active), self._unordered.get()
        unordered = term.builder.fcmp_unordered("uno", *[half.value for half in term.halves()])
        self._unordered.set(seen | seen.like(term.builder.sext(unordered, seen.value.type)))
        self._running.set(self._merged(term, self._running.get()))

    def _merged(self, first: Vector, second: Vector) -> Vector:
        return select(first > second if self._combine == "maximum" else first < second, first, second)

    def result(self, across_lanes: bool) -> Vector:
        return select((self._unordered.get() < 0).any(), math.nan, super().result(across_lanes))
