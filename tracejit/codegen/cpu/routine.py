"""A routine on the CPU: its functions, their memory, and the tasks that it gives to other threads.

The routine, and each loop that is spread over threads, is a function of its own whose outputs are `noalias`, so that
LLVM can keep elements in registers across stores.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from llvmlite import ir

from tracejit.codegen.cpu.access import stack_array
from tracejit.codegen.cpu.routine_lanes import LaneEmitter
from tracejit.codegen.cpu.scope import CpuScope
from tracejit.codegen.pointers import Pointer
from tracejit.codegen.polling import Fuel, PollingEmitter
from tracejit.codegen.sizes import bind_symbols, emit_size
from tracejit.codegen.vectors import INT32, Vector, on_stack
from tracejit.ir.expressions import FALSE, Buffer
from tracejit.ir.graph import BOOL, has_sizes
from tracejit.ir.index import Variable
from tracejit.ir.routines import (
    Body,
    For,
    Instruction,
    Register,
    RoutineKernel,
    Spread,
    instructions,
    local_uses,
    private_buffers,
    stored_buffers,
)
from tracejit.ir.sizes import named

_MOST_STACK_BYTES = 1 << 16
_BYTE = ir.IntType(8)
_ADDRESS = _BYTE.as_pointer()
# numba's calling convention for kernel(arguments, task, scratch, watch)
_TASK = ir.FunctionType(INT32, [_ADDRESS, _ADDRESS, _ADDRESS, ir.IntType(64), _ADDRESS, _ADDRESS])


class _Closure(NamedTuple):
    """What a body takes from the code around it."""

    pointers: Mapping[Buffer, Pointer]
    registers: Mapping[Register, Vector]
    counters: Mapping[Variable, Vector]
    symbols: Mapping[str, ir.Value]

    def flattened(self) -> list[ir.Value]:
        return [*[x.value for part in self[:3] for x in part.values()], *self.symbols.values()]

    def rebuilt(self, builder: ir.IRBuilder, values: Sequence[ir.Value]) -> _Closure:
        """Return the closure in another function, given its flattened values there."""
        rest = iter(values)
        return _Closure(
            {key: replace(x, builder=builder, value=next(rest)) for key, x in self.pointers.items()},
            {key: replace(x, builder=builder, value=next(rest)) for key, x in self.registers.items()},
            {key: replace(x, builder=builder, value=next(rest)) for key, x in self.counters.items()},
            dict(zip(self.symbols, rest)),
        )


class RoutineTemplate:
    """The emitter of a routine, which is one task."""

    def __init__(self, kernel: RoutineKernel) -> None:
        self._kernel, self._uses = kernel, local_uses(kernel.body)
        self.has_checks = kernel.flag is not None
        self.task_axes: list[Variable] = []

    def emit(self, scope: CpuScope) -> None:
        closure = _Closure(scope.pointers, {}, {}, self.symbols(scope.builder))
        self.call(self._kernel.body, scope, closure, scope.scratch.start)

    def symbols(self, builder: ir.IRBuilder) -> dict[str, ir.Value]:
        return {name: emit_size(builder, named(name)) for name in self._kernel.symbols}

    def private(self, body: Body) -> list[Buffer]:
        return private_buffers(body, self._uses)

    def call(
        self, body: Body, scope: CpuScope, closure: _Closure, scratch: Pointer, failed: ir.Value | None = None
    ) -> None:
        """Write a function for a body, and its call. A task has a byte to set if it has `failed`."""
        stacked, room, pointers = list[Buffer](), _MOST_STACK_BYTES, dict(closure.pointers)
        inner = [each.body for each in instructions(body) if isinstance(each, For) and each.spread]
        elsewhere = {buffer for each in inner for buffer in self.private(each)}
        for buffer in [buffer for buffer in self.private(body) if buffer not in elsewhere]:
            if not has_sizes(buffer.type.shape) and (size := buffer.type.size * buffer.type.dtype.itemsize) <= room:
                stacked.append(buffer)
                room -= size
            else:
                pointers[buffer] = scope.scratch.take(buffer.type.dtype, buffer.type.size, scratch)
        closure = closure._replace(pointers=pointers)
        arguments = [*closure.flattened(), scope.watch, _ADDRESS(None) if failed is None else failed]
        function = _function(scope.builder, ir.FunctionType(ir.VoidType(), [each.type for each in arguments]))
        scope.builder.call(function, arguments)

        builder, written = ir.IRBuilder(function.append_basic_block()), stored_buffers(body)
        *values, watch, report = function.args
        closure = closure.rebuilt(builder, values)
        bind_symbols(builder, closure.symbols)
        for buffer, pointer in closure.pointers.items():
            if buffer in written:  # a signal's handler may change the others
                pointer.value.add_attribute("noalias")
        pointers = {**closure.pointers, **{x: stack_array(builder, x.type.dtype, x.type.size) for x in stacked}}
        own = replace(scope, builder=builder, pointers=pointers, counters=dict(closure.counters), watch=watch)

        def fail() -> None:
            if failed is not None:
                builder.store_atomic(_BYTE(1), report, "monotonic", 1)
            else:
                assert self._kernel.flag is not None
                emitter.store(self._kernel.flag, emitter.evaluate(FALSE))

        def poll(work: Vector | int) -> None:
            own.poll(work)
            if failed is not None:  # Python would not have come as far as this task, which may never end
                with builder.if_then(_is_set(builder, report).value, likely=False):
                    builder.ret_void()

        emitter = _ThreadEmitter(self, body, own, closure.registers, fail, Fuel(own, poll))
        emitter.emit()
        emitter.fuel.settle()
        builder.ret_void()


def _function(builder: ir.IRBuilder, signature: ir.FunctionType) -> ir.Function:
    function = ir.Function(builder.module, signature, builder.module.get_unique_name("routine"))
    function.linkage = "internal"
    for attribute in "noinline", "nounwind":
        function.attributes.add(attribute)
    return function


def _is_set(builder: ir.IRBuilder, byte: ir.Value) -> Vector:
    return Vector(builder, builder.icmp_unsigned("!=", builder.load_atomic(byte, "monotonic", 1), _BYTE(0)), BOOL)


class _ThreadEmitter(PollingEmitter):
    """The emitter of one thread's scalar code, which hands on the loops that are spread."""

    scope: CpuScope

    def __init__(
        self,
        template: RoutineTemplate,
        body: Body,
        scope: CpuScope,
        given: Mapping[Register, Vector],
        fail: Callable[[], None],
        fuel: Fuel,
    ) -> None:
        super().__init__(body, scope, given, fail, fuel)
        self._template = template

    def emit_instruction(self, instruction: Instruction) -> None:
        if not isinstance(instruction, For) or instruction.spread is None:
            super().emit_instruction(instruction)
            return
        given, pointers = self.surroundings(instruction.body)
        if instruction.spread is Spread.LANES:
            private, scope = self._template.private(instruction.body), replace(self.scope, pointers=pointers)
            LaneEmitter(instruction, private, scope, given, self.fail, self.fuel).emit()
        else:
            self._fork(
                instruction, _Closure(pointers, given, self.scope.counters, self._template.symbols(self.builder))
            )

    def _fork(self, loop: For, closure: _Closure) -> None:
        outer, values = self.builder, closure.flattened()
        outer.store(_BYTE(0), failed := on_stack(outer, _BYTE))
        kind = ir.LiteralStructType([value.type for value in (*values, failed)])
        context = on_stack(outer, kind)
        for number, value in enumerate((*values, failed)):
            outer.store(value, outer.gep(context, [INT32(0), INT32(number)]))

        builder = ir.IRBuilder((task := _function(outer, _TASK)).append_basic_block())
        *_, address, number, scratch, watch = task.args
        whole = builder.load(builder.bitcast(address, kind.as_pointer()))
        *values, report = (builder.extract_value(whole, field) for field in range(len(kind)))
        closure = closure.rebuilt(builder, values)
        bind_symbols(builder, closure.symbols)
        counters = {**closure.counters, loop.variable: Vector(builder, number, self.scope.index_dtype)}
        with builder.if_then((~_is_set(builder, report)).value):
            scope = replace(self.scope, builder=builder, watch=watch)
            start = replace(scope.scratch.start, builder=builder, value=scratch)
            self._template.call(loop.body, scope, closure._replace(counters=counters), start, report)
        builder.ret(INT32(0))

        self.scope.fork(task, context, self.evaluate(loop.iterations))
        if self._template.has_checks:
            self.halt_if(_is_set(outer, failed))
