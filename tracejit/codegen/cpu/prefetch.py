"""Fetches memory that is needed soon, a little at a time, while the arithmetic units are busy anyway."""

from __future__ import annotations

from collections.abc import Sequence

from llvmlite import ir

from tracejit.codegen.cpu.nominal import nominal
from tracejit.codegen.cpu.scope import CpuScope
from tracejit.codegen.cpu.tiling import share_of
from tracejit.codegen.pointers import Pointer
from tracejit.codegen.vectors import INT32, StackSlot, Vector, call, loop, select
from tracejit.ir.index import ZERO, Index, Variable, volume
from tracejit.ir.loops import Access
from tracejit.ir.sizes import Size, lowest, minimum, same

_LINE_BYTES = 64
_MOST_LINES = 16  # at a time, beyond which the requests would queue
_MOST_RUNS = 4


def prefetch(start: Pointer, count: int, level: int = 2) -> None:
    """Prefetch `count` elements, into the cache of that level."""
    line = _LINE_BYTES // start.dtype.itemsize
    if type(count) is Size:
        with loop(start.builder, 0, count, line) as element:
            prefetch(start + element, 1, level)
        return
    for offset in range(0, count, line):
        arguments = [(start + offset).value, INT32(0), INT32(4 - level), INT32(1)]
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
        strides = {v: 0 if offset.stride(v) is None else offset.terms[v] for v in variables if v in offset.variables}
        for variable, stride in sorted(strides.items(), key=lambda item: abs(nominal(item[1]))):
            if lowest(stride) > 0 and any(lowest(n - stride) >= 0 for n in (run, self._line)):
                run += stride * (variable.extent - 1)
                offset = offset.substitute({variable: ZERO})
            else:
                self._others.insert(0, variable)
        lines = share_of(run, self._line)
        share = minimum(share_of(lines * volume(self._others), iterations), _MOST_LINES)
        self._lines = share_of(lines, share_of(lines, share))
        self._piece = Variable(share_of(lines, self._lines))
        self._offset = offset + Index.of(self._piece) * (self._lines * self._line)
        self._runs = 0 if offset.lookups() else minimum(share_of(share, self._lines), _MOST_RUNS)

    def advance(self) -> None:
        if same(self._runs, 0):
            return
        builder, iteration, variables = self._scope.builder, self._iteration.get(), [*self._others, self._piece]

        def fetch(number: Vector) -> None:
            start = self._pointer + self._scope.enter(variables, number).first(self._offset)
            prefetch(start, self._lines * self._line)

        self._iteration.set(iteration + self._runs)
        with builder.if_then((iteration < volume(variables)).value):
            if type(self._runs) is Size:
                with loop(builder, 0, self._runs) as run:
                    fetch(iteration + run)
            else:
                for step in range(self._runs):
                    fetch(iteration + step)
