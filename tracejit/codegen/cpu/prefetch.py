"""Fetches memory that is needed soon, a little at a time, while the arithmetic units are busy anyway."""

from __future__ import annotations

from collections.abc import Sequence

from llvmlite import ir

from tracejit.codegen.cpu.nominal import nominal
from tracejit.codegen.cpu.scope import CpuScope
from tracejit.codegen.cpu.tiling import share_of
from tracejit.codegen.pointers import Pointer
from tracejit.codegen.vectors import INT32, StackSlot, Vector, call, loop, select
from tracejit.ir.expressions import Access
from tracejit.ir.index import ZERO, Index, Variable, volume
from tracejit.ir.sizes import Size, lowest, minimum, same

_LINE_BYTES = 64
_MOST_LINES = 24  # at a time, beyond which the requests would queue
_MOST_RUNS = 6
_SYMBOLIC_LINES = 3  # of each run, if sizes are symbolic


def prefetch(start: Pointer, count: int, level: int = 2) -> None:
    """Prefetch `count` elements, into the cache of that level."""
    for offset in range(0, count, _LINE_BYTES // start.dtype.itemsize):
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
        if type(total := lines * volume(self._others) * iterations) is Size:  # few divisions, since tasks may be short
            self._lines = _SYMBOLIC_LINES if type(lines) is Size else share_of(lines, share_of(lines, _SYMBOLIC_LINES))
            self._piece = Variable(share_of(lines, self._lines))
            runs = minimum(share_of(volume([*self._others, self._piece]), iterations), _MOST_LINES // self._lines)
        else:
            share = min(share_of(lines * volume(self._others), iterations), _MOST_LINES)
            self._lines = share_of(lines, share_of(lines, share))
            self._piece = Variable(share_of(lines, self._lines))
            runs = min(share_of(share, self._lines), _MOST_RUNS)
        self._offset = offset + Index.of(self._piece) * (self._lines * self._line)
        self._runs, self._variables = 0 if offset.lookups() else runs, [*self._others, self._piece]
        self._counters = [StackSlot(scope.number(0)) for _ in self._variables if type(total) is Size]

    def advance(self) -> None:
        if same(self._runs, 0):
            return
        builder, iteration = self._scope.builder, self._iteration.get()
        self._iteration.set(iteration + self._runs)
        with builder.if_then((iteration < volume(self._variables)).value):
            if self._counters:
                with loop(builder, 0, self._runs):
                    self._fetch(self._counted())
            else:
                for step in range(self._runs):
                    self._fetch(self._scope.enter(self._variables, iteration + step))

    def _fetch(self, scope: CpuScope) -> None:
        prefetch(self._pointer + scope.first(self._offset), self._lines * self._line)

    def _counted(self) -> CpuScope:
        """Return the scope at the counters, and move them on. That spares divisions by symbolic extents."""
        scope, carry = self._scope, self._scope.number(1)
        for variable, counter in reversed([*zip(self._variables, self._counters)]):
            scope = scope.bind(variable, value := counter.get())
            wraps = (value + carry).equal(variable.extent)
            counter.set(select(wraps, 0, value + carry))
            carry = wraps.convert(value.dtype)
        return scope
