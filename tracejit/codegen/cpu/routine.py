"""A routine on one core: its memory, and its polls for signals.

It is a function of its own whose outputs are `noalias`, so that LLVM can keep elements in registers across stores.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from llvmlite import ir

from tracejit.codegen.cpu.scope import CpuScope
from tracejit.codegen.pointers import Pointer
from tracejit.codegen.routines import RoutineEmitter
from tracejit.codegen.sizes import bind_symbols, emit_size
from tracejit.codegen.vectors import StackSlot, Vector, intrinsic, loop, on_stack
from tracejit.ir.graph import has_sizes
from tracejit.ir.index import Variable
from tracejit.ir.locality import cost_of
from tracejit.ir.loops import Buffer, Role, walk
from tracejit.ir.plan import POLLED_WORK
from tracejit.ir.routines import Body, For, Instruction, RoutineKernel, While, bodies_of, instructions, operands_of
from tracejit.ir.sizes import Size, named

_MOST_STACK_BYTES = 1 << 15
_SHORT_WORK = 1 << 16  # additions, up to which a loop is counted as a part of the iteration around it
_ADDRESS = ir.IntType(8).as_pointer()


class RoutineTemplate:
    """The emitter of a routine, which is one task."""

    def __init__(self, kernel: RoutineKernel) -> None:
        self._kernel = kernel
        self.task_axes: list[Variable] = []

    def emit(self, scope: CpuScope) -> None:
        kernel, given = self._kernel, dict(scope.pointers)
        stacked, room = list[Buffer](), _MOST_STACK_BYTES
        for buffer in [buffer for buffer in kernel.buffers if buffer.role is Role.LOCAL]:
            if not has_sizes(buffer.type.shape) and _bytes(buffer) <= room:
                stacked.append(buffer)
                room -= _bytes(buffer)
            else:
                given[buffer] = scope.scratch.take(buffer.type.dtype, buffer.type.size)
        arguments = [*[pointer.value for pointer in given.values()], scope.watch]
        arguments += [emit_size(scope.builder, named(name)) for name in kernel.symbols]
        signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        function = ir.Function(scope.builder.module, signature, "routine")
        function.linkage = "internal"
        for attribute in "noinline", "nounwind":
            function.attributes.add(attribute)
        scope.builder.call(function, arguments)

        builder, pointers = ir.IRBuilder(function.append_basic_block()), {}
        watch, *symbols = function.args[len(given) :]
        bind_symbols(builder, dict(zip(kernel.symbols, symbols)))
        written = {access.buffer for access in kernel.writes}
        for buffer, address in zip(given, function.args):
            if buffer in written:  # a signal's handler may change the others
                address.add_attribute("noalias")
            pointers[buffer] = Pointer(builder, address, buffer.type.dtype)
        for buffer in stacked:  # each as one array, since LLVM leaves a counted allocation in memory
            (memory := on_stack(builder, ir.ArrayType(ir.IntType(8), _bytes(buffer)))).align = 32
            pointers[buffer] = Pointer(builder, builder.bitcast(memory, _ADDRESS), buffer.type.dtype)
        _PollingEmitter(kernel, replace(scope, builder=builder, pointers=pointers, watch=watch)).emit()
        builder.ret_void()


def _bytes(buffer: Buffer) -> int:
    return buffer.type.size * buffer.type.dtype.itemsize


def _short_work(instruction: Instruction) -> int | None:
    """Return an instruction's work in additions, or None if it is or holds a loop that has to count its own."""
    inner = [_short_work(each) for body in bodies_of(instruction) for each in body]
    if isinstance(instruction, While) or None in inner:
        return None
    work = 1 + cost_of(walk(operands_of(instruction))) + sum(filter(None, inner))
    if not isinstance(instruction, For):
        return work
    extent = instruction.variable.extent
    return None if type(extent) is Size or extent * work > _SHORT_WORK else extent * work


def _own_work(body: Body) -> int:
    """Return the work in one run of a body, apart from that of its long loops."""
    total = 1
    for each in body:
        if (work := _short_work(each)) is None:
            work = 0 if isinstance(each, For | While) else sum(map(_own_work, bodies_of(each)))
        total += work
    return total


class _PollingEmitter(RoutineEmitter):
    """An emitter whose long loops spend fuel, and look for signals when it has run out.

    An innermost counted loop spends it in large batches of iterations, so that the loop itself stays as it is.
    """

    def __init__(self, kernel: RoutineKernel, scope: CpuScope) -> None:
        super().__init__(kernel, scope)
        self._poll, self._fuel = scope.poll, StackSlot(scope.number(POLLED_WORK))

    def emit(self) -> None:
        super().emit()
        self._poll(POLLED_WORK - self._fuel.get())  # so that many short launches add up

    @contextmanager
    def counting(self, instruction: For) -> Iterator[Vector]:
        builder, count, work = self.builder, self.evaluate(instruction.iterations), _own_work(instruction.body)
        loops = [each for each in instructions(instruction.body) if isinstance(each, For | While)]
        if (is_short := _short_work(instruction) is not None) or None in map(_short_work, loops):
            with loop(builder, 0, count) as counter:
                yield counter
                if not is_short:
                    self._spend(work)
            return
        with loop(builder, 0, count, batch := max(POLLED_WORK // work, 1), rolled=True) as start:
            stop = intrinsic("smin", start + batch, count)
            self._spend((stop - start) * work)
            with loop(builder, start, stop) as counter:
                yield counter

    def begin_iteration(self, instruction: While) -> None:
        self._spend(_own_work(instruction.body))

    def _spend(self, work: Vector | int) -> None:
        self._fuel.set(left := self._fuel.get() - work)
        with self.builder.if_then((left < 0).value, likely=False):
            self._poll(POLLED_WORK)
            self._fuel.set(left.constant(POLLED_WORK))
