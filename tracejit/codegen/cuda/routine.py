"""The template for a routine: one thread, or one for each iteration of the loop that it ends with."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from llvmlite import ir

from tracejit.codegen.cuda.instructions import WARP
from tracejit.codegen.cuda.scope import CudaScope
from tracejit.codegen.lines import define, perform, typed
from tracejit.codegen.pointers import Pointer
from tracejit.codegen.routines import RoutineEmitter
from tracejit.codegen.scope import Scope
from tracejit.codegen.vectors import Vector, on_stack
from tracejit.ir.graph import has_sizes
from tracejit.ir.index import ceil_divide, round_up
from tracejit.ir.loops import Expression, Load, Role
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
                (memory := on_stack(builder, ir.ArrayType(_BYTE, size * dtype.itemsize))).align = 8
                pointers[buffer] = Pointer(builder, builder.bitcast(memory, _BYTE.as_pointer()), dtype)
        scope, body = replace(scope, pointers=pointers), kernel.body
        if self._spread:
            scope, body = scope.bind(self._spread.variable, thread), (*body[:-1], *self._spread.body)

        with builder.if_then((thread < self._count).value):
            _FlagSharingEmitter(body, scope, kernel.flag).emit()


class _FlagSharingEmitter(RoutineEmitter):
    """An emitter whose accesses to the routine's flag are volatile, since any thread may clear it."""

    def __init__(self, body: Body, scope: CudaScope, flag: Load | None) -> None:
        super().__init__(body, scope, {}, self._clear)
        self._flag = flag

    def _address(self) -> str:
        assert self._flag is not None
        return typed((self.pointer(self._flag.buffer) + self.scope.first(self._flag.offset)).value)

    def _clear(self) -> None:
        perform(self.builder, f"store volatile i8 0, {self._address()}, align 1")

    def compute(self, expression: Expression, scope: Scope) -> Vector:
        if expression is not self._flag:
            return super().compute(expression, scope)
        byte = define(self.builder, _BYTE, f"load volatile i8, {self._address()}, align 1")
        return Vector(self.builder, byte, np.dtype(np.uint8)).convert(expression.dtype)
