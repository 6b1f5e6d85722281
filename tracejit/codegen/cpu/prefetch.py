"""Fetches memory that is needed soon, a little at a time, while the arithmetic units are busy anyway."""

from __future__ import annotations

from collections.abc import Sequence

from llvmlite import ir

from tracejit.codegen.cpu.scope import CpuScope
from tracejit.codegen.pointers import Pointer
from tracejit.codegen.vectors import INT32, StackSlot, Vector, call, select
from tracejit.ir.index import ZERO, Index, Variable, ceil_divide, volume
from tracejit.ir.loops import Access

_LINE_BYTES = 64
_MOST_LINES = 16  # at a time, beyond which the requests would queue
_MOST_RUNS = 4


def prefetch(start: Pointer, count: int, level: int = 2) -> None:
    """Prefetch `count` elements, into the cache of that level."""
    for element in range(0, count, _LINE_BYTES // start.dtype.itemsize):
        arguments = [(start + element).value, INT32(0), INT32(4 - level), INT32(1)]
        call(start.builder, "llvm.prefetch.p0", ir.VoidType(), arguments)


class Prefetcher:
    """Covers what `access` touches as `variables` vary, over about `iterations` calls of `advance`.

    An address outside the buffer is harmless, so ragged ends and masks are ignored.
    """

    def __init__(
        self,
        scope: CpuScope,
        access: Access,
        variables: Sequence[Variable],
        iterations: int,
        wanted: Vector | None = None,
    ) -> None:
        offset = access.offset
        self._scope, self._pointer = scope, scope.pointers[access.buffer]
        self._iteration = StackSlot(scope.number(0) if wanted is None else select(wanted, scope.number(0), 1 << 62))
        self._line = _LINE_BYTES // access.dtype.itemsize
        self._others: list[Variable] = []
        run = 1
        for variable in sorted(
            (v for v in variables if v in offset.variables), key=lambda v: abs(offset.stride(v) or 0)
        ):
            if 0 < (stride := offset.stride(variable) or 0) <= max(run, self._line):
                run += stride * (variable.extent - 1)
                offset = offset.substitute({variable: ZERO})
            else:
                self._others.insert(0, variable)
        lines = ceil_divide(run, self._line)
        share = min(ceil_divide(lines * volume(self._others), iterations), _MOST_LINES)
        self._lines = ceil_divide(lines, ceil_divide(lines, share))
        self._piece = Variable(ceil_divide(lines, self._lines))
        self._offset = offset + Index.of(self._piece) * (self._lines * self._line)
        self._runs = 0 if offset.lookups() else min(ceil_divide(share, self._lines), _MOST_RUNS)

    def advance(self) -> None:
        if not self._runs:
            return
        builder, iteration, variables = self._scope.builder, self._iteration.get(), [*self._others, self._piece]
        self._iteration.set(iteration + self._runs)
        with builder.if_then((iteration < volume(variables)).value):
            for run in range(self._runs):
                start = self._pointer + self._scope.enter(variables, iteration + run).first(self._offset)
                prefetch(start, self._lines * self._line)
