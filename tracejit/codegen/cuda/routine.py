"""The template for a routine: one thread, or one for each iteration of the loop that it ends with."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from llvmlite import ir

from tracejit.codegen.cuda.instructions import WARP
from tracejit.codegen.cuda.scope import CudaScope
from tracejit.codegen.lines import define, perform, typed
from tracejit.codegen.pointers import Pointer
from tracejit.codegen.polling import Fuel, PollingEmitter
from tracejit.codegen.scope import Scope
from tracejit.codegen.vectors import Vector, on_stack
from tracejit.ir.executable import STOP_WORD
from tracejit.ir.expressions import Expression, Role
from tracejit.ir.graph import BOOL, has_sizes
from tracejit.ir.index import ceil_divide, round_up
from tracejit.ir.routines import Body, RoutineKernel

_BYTE = ir.IntType(8)
_THREADS = 128
_MOST_STACKED = 256  # elements of a scratch array in a thread's local memory


class RoutineThreads:
    """The emitter of one phase of a routine."""

    def __init__(self, kernel: RoutineKernel) -> None:
        self._kernel, self._spread = kernel, kernel.last_spread
        self._count = self._spread.variable.extent if self._spread else 1
        self.threads = min(_THREADS, round_up(self._count, WARP))
        self.blocks = ceil_divide(self._count, self.threads)

    def emit(self, scope: CudaScope) -> None:
        kernel, builder, thread = self._kernel, scope.builder, scope.block * self.threads + scope.thread
        pointers = dict(scope.pointers)
        for buffer in [buffer for buffer in kernel.buffers if buffer.role is Role.LOCAL]:
            dtype, size = buffer.type.dtype, buffer.type.size
            if has_sizes(buffer.type.shape) or size > _MOST_STACKED:
                pointers[buffer] = scope.scratch.take(dtype, size * self._count) + thread * size
            else:
                (memory := on_stack(builder, ir.ArrayType(_BYTE, size * dtype.itemsize))).align = dtype.itemsize
                pointers[buffer] = Pointer(builder, builder.bitcast(memory, _BYTE.as_pointer()), dtype)
        scope, body = replace(scope, pointers=pointers), kernel.body
        if self._spread:
            scope, body = scope.bind(self._spread.variable, thread), (*body[:-1], *self._spread.body)

        with builder.if_then((thread < self._count).value):
            _DeviceEmitter(body, scope, kernel).emit()


class _DeviceEmitter(PollingEmitter):
    """The emitter of one thread. Its accesses to the routine's flag are volatile, since any thread may clear it."""

    def __init__(self, body: Body, scope: CudaScope, kernel: RoutineKernel) -> None:
        super().__init__(body, scope, {}, self._clear, Fuel(scope, self._poll))
        self._kernel, self._flag = kernel, kernel.flag

    def _address(self) -> ir.Value:
        assert self._flag is not None
        return (self.pointer(self._flag.buffer) + self.scope.first(self._flag.offset)).value

    def _is_set(self, address: ir.Value) -> Vector:
        byte = define(self.builder, _BYTE, f"load volatile i8, {typed(address)}, align 1")
        return Vector(self.builder, byte, np.dtype(np.uint8)).convert(BOOL)

    def _clear(self) -> None:
        perform(self.builder, f"store volatile i8 0, {typed(self._address())}, align 1")

    def _poll(self, work: Vector | int) -> None:
        """End the thread if the host asks, or if a check has failed, since Python would not have come this far."""
        if self._kernel.thread_work is None:
            word = self.builder.function.size_prologue.parameter(STOP_WORD)
            ends = self._is_set(self.builder.inttoptr(word, _BYTE.as_pointer()))
            ends = ends | ~self._is_set(self._address()) if self._flag and self._kernel.last_spread else ends
            with self.builder.if_then(ends.value):
                self.builder.ret_void()

    def compute(self, expression: Expression, scope: Scope) -> Vector:
        return self._is_set(self._address()) if expression is self._flag else super().compute(expression, scope)
