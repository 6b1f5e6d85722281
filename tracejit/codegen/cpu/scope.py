"""A place in a CPU kernel's loops."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import ClassVar

from llvmlite import ir

from tracejit.codegen import halves, scalars
from tracejit.codegen.cpu import vector_math
from tracejit.codegen.cpu.access import CpuAddress
from tracejit.codegen.cpu.masks import LiveLanes
from tracejit.codegen.cpu.wrapping import WrappingAddress
from tracejit.codegen.scope import Scope, Scratch
from tracejit.codegen.vectors import INT32, Vector, constant, loop
from tracejit.ir.dtypes import FLOAT64
from tracejit.ir.expressions import TRUE, Read
from tracejit.ir.graph import INT64
from tracejit.ir.index import Index, Remainder, Variable
from tracejit.ir.sizes import Size, lowest, maximum
from tracejit.ir.target import CpuTarget

_SHOULD_STOP = ir.FunctionType(ir.IntType(1), [ir.IntType(8).as_pointer(), ir.IntType(64)])
_FORK = ir.FunctionType(ir.IntType(1), [*[ir.IntType(8).as_pointer()] * 3, *[ir.IntType(64)] * 2])
_FORK_FIELD = 7  # of the scheduler's job


@dataclass(frozen=True, kw_only=True)
class CpuScope(Scope):
    elementary: ClassVar[scalars.FunctionTable] = {name: getattr(vector_math, name) for name in scalars.ELEMENTARY}

    target: CpuTarget
    scratch: Scratch
    watch: ir.Value  # points to the function `should_stop(watch, work)` of the thread that runs the task
    live: LiveLanes | None = None  # the lanes that count, where only the running kernel knows them

    @property
    def conversions(self) -> halves.Conversions:
        native = self.target.has("f16c") or self.target.triple.startswith(("aarch64", "arm64"))
        return halves.NativeFloat16() if native else halves.Conversions()

    def poll(self, work: Vector | int) -> None:
        """Leave the kernel if a signal has ended the call. `work` is about how many additions lie between two polls."""
        builder = self.builder
        should_stop = builder.load(builder.bitcast(self.watch, _SHOULD_STOP.as_pointer().as_pointer()))
        with builder.if_then(builder.call(should_stop, [self.watch, self.number(work).value]), likely=False):
            builder.ret_void()

    def fork(self, task: ir.Function, arguments: ir.Value, count: Vector) -> None:
        """Run tasks on the pool, and leave the kernel if a signal ends them. The kernel itself must be one task."""
        builder, address = self.builder, self.watch.type
        field = builder.gep(builder.bitcast(self.watch, _FORK.as_pointer().as_pointer()), [INT32(_FORK_FIELD)])
        operands = [self.watch, *[builder.bitcast(x, address) for x in (task, arguments)], count.value]
        with builder.if_then(builder.call(builder.load(field), [*operands, self.number(0).value]), likely=False):
            builder.ret_void()

    @contextmanager
    def loops(
        self, counts: Mapping[Variable, Vector | int], steps: Mapping[Variable, int] | None = None
    ) -> Iterator[CpuScope]:
        """Yield the scope inside a nest of plain loops, outermost first."""
        scope = self
        with ExitStack() as stack:
            for variable, count in counts.items():
                counter = stack.enter_context(loop(self.builder, 0, count, (steps or {}).get(variable, 1)))
                scope = scope.bind(variable, counter)
            yield scope

    def quotient(self, numerator: Vector, divisor: int) -> Vector:
        """Divide by a size. No processor divides vectors of integers, but for 32 bits a float64 reciprocal is exact."""
        if type(divisor) is not Size or numerator.lanes == 1 or numerator.dtype.itemsize > 4:
            return super().quotient(numerator, divisor)
        reciprocal = 1.0 / constant(self.builder, divisor, FLOAT64)
        return ((numerator.convert(FLOAT64) + 0.5) * reciprocal).convert(numerator.dtype)

    def place(self, read: Read) -> CpuAddress:
        offset, span, pointer = read.offset, read.buffer.span or (0, 0), self.pointers[read.buffer]
        mask = None if read.mask is TRUE else self.evaluate(read.mask)
        stride, live = (offset.stride(self.axis), self.live) if self.axis else (0, None)
        if stride is None and mask is None and (wrap := self._wrap(offset)):
            start, position, length = self.first(offset), self.first(Index.of(wrap)), wrap.divisor
            return WrappingAddress(
                pointer, start, 1, self.lanes, self.active, live=live, position=position, length=length
            )
        if stride is None:
            dtype = self.narrowest(offset) if maximum(-span[0], span[1]) < 2**31 else INT64
            offsets = self.across(offset, dtype).splat(self.lanes)
        else:
            offsets = self.first(offset)
        return CpuAddress(pointer, offsets, stride, self.lanes, self.active, mask, span, live)

    def _wrap(self, offset: Index) -> Remainder | None:
        """Return the remainder at which an offset starts again, if it does so at most once across the lanes."""
        assert self.axis is not None
        wrap = offset.wrap(self.axis)
        return wrap if wrap and (lowest(wrap.divisor - self.axis.extent) >= 0 or wrap.divisor >= self.active) else None
