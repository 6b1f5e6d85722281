"""Emits the instructions of a routine in order, one scalar at a time. A back end adds memory and interruption."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from tracejit.codegen import scalars
from tracejit.codegen.pointers import Pointer
from tracejit.codegen.scope import Scope
from tracejit.codegen.vectors import StackSlot, Vector, constant, leaving, loop, on_stack
from tracejit.ir.expressions import TRUE, Apply, Buffer, Expression, Load, Role, walk
from tracejit.ir.index import Variable
from tracejit.ir.routines import (
    Assign,
    Body,
    For,
    If,
    Instruction,
    Locate,
    Register,
    Require,
    SwapBuffers,
    While,
    assignments,
    expressions_of,
    instructions,
)


class RoutineEmitter:
    """The emitter of a body for one thread.

    `scope.pointers` has the address of each of its buffers, and `given` the registers that are assigned outside it.
    """

    def __init__(self, body: Body, scope: Scope, given: Mapping[Register, Vector], fail: Callable[[], None]) -> None:
        """Prepare the registers. `fail` writes the report of a failed check, after which the thread returns."""
        self.body, self.scope, self.builder, self.fail = body, replace(scope, clamps=False), scope.builder, fail
        self.values = dict(given)
        self.slots = {r: StackSlot(self.zero(r)) for r, count in assignments(body).items() if count > 1}
        self._exchanges = [each for each in instructions(body) if isinstance(each, SwapBuffers)]
        exchanged = {buffer: None for exchange in self._exchanges for buffer in exchange if buffer in scope.pointers}
        self._addresses = {buffer: on_stack(self.builder, scope.pointers[buffer].value.type) for buffer in exchanged}
        for buffer, slot in self._addresses.items():
            self.builder.store(scope.pointers[buffer].value, slot)

    def zero(self, register: Register) -> Vector:
        return constant(self.builder, 0, register.dtype)

    def emit(self) -> None:
        """Write the whole body."""
        self.emit_body(self.body)
        self._undo_exchanges()

    def emit_body(self, body: Body) -> None:
        for instruction in body:
            self.emit_instruction(instruction)

    def emit_instruction(self, instruction: Instruction) -> None:
        match instruction:
            case Assign(Load() as target, value):
                self.store(target, self.evaluate(value))
            case Assign(Register() as target, value):
                self.assign(target, self.evaluate(value))
            case Require(condition):
                self.halt_if(~self.evaluate(condition))
            case Locate(target, subscript, extent):
                self.assign(target, self.position(self.evaluate(subscript), self.evaluate(extent), True))
            case SwapBuffers(first, second):
                self._exchange(first, second)
            case If(condition, chosen, otherwise):
                with self.builder.if_else(self.evaluate(condition).value) as sides:
                    for side, inner in zip(sides, (chosen, otherwise)):
                        with side:
                            self.emit_body(inner)
            case For(variable, iterations, inner, condition):
                count = self.evaluate(iterations)
                with leaving(self.builder) as leave_unless, self.counting(instruction, count) as counter:
                    if condition is not TRUE:
                        leave_unless(self.evaluate(condition))
                    self.emit_iteration(variable, counter, inner)
            case While(condition, inner):
                with leaving(self.builder) as leave_unless:
                    self.builder.branch(start := self.builder.append_basic_block("while"))
                    self.builder.position_at_end(start)
                    leave_unless(self.evaluate(condition))
                    self.begin_iteration(instruction)
                    self.emit_body(inner)
                    self.builder.branch(start)

    def emit_iteration(self, variable: Variable, counter: Vector, body: Body) -> None:
        outer, self.scope = self.scope, self.scope.bind(variable, counter)
        self.emit_body(body)
        self.scope = outer

    @contextmanager
    def counting(self, instruction: For, count: Vector) -> Iterator[Vector]:
        """Enclose one iteration of a counted loop, and yield its counter."""
        with loop(self.builder, 0, count) as counter:
            yield counter

    def begin_iteration(self, instruction: For | While) -> None:
        """Write what a back end does in each iteration of a loop that is not counted, once its test has passed."""

    def surroundings(self, body: Body) -> tuple[dict[Register, Vector], dict[Buffer, Pointer]]:
        """Return the present values of the registers that a body only reads, and the addresses of its buffers."""
        used, own = list(expressions_of(body)), assignments(body)
        buffers = [x.buffer for x in used if isinstance(x, Load) and x.buffer in self.scope.pointers]
        given = {x: self.evaluate(x) for x in used if isinstance(x, Register) and x not in own}
        return given, {buffer: self.pointer(buffer) for buffer in dict.fromkeys(buffers)}

    def evaluate(self, root: Expression) -> Vector:
        """Return an expression's value at this point."""
        return self.evaluated([root]).values[root]

    def evaluated(self, roots: Sequence[Expression]) -> Scope:
        """Return the scope with the present values of some expressions."""
        scope = replace(self.scope, values={})
        for each in walk(roots):
            scope.values[each] = self.compute(each, scope)
        return scope

    def compute(self, expression: Expression, scope: Scope) -> Vector:
        """Return the value of an expression whose children are in the scope."""
        if isinstance(expression, Register):
            return self.slots[expression].get() if expression in self.slots else self.values[expression]
        if isinstance(expression, Load):
            return (self.pointer(expression.buffer) + scope.first(expression.offset)).load()
        if isinstance(expression, Apply) and expression.name == "position":
            subscript, extent = (scope.values[operand] for operand in expression.operands)
            return self.position(subscript, extent, False)
        return scope.evaluate(expression)

    def store(self, target: Load, value: Vector) -> None:
        (self.pointer(target.buffer) + self.evaluated(target.children).first(target.offset)).store(value)

    def assign(self, target: Register, value: Vector) -> None:
        if target in self.slots:
            self.slots[target].set(value)
        else:
            self.values[target] = value

    def position(self, subscript: Vector, extent: Vector, is_required: bool) -> Vector:
        """Return `position(subscript, extent)`. A subscript that is in range as it stands costs one comparison."""
        position = StackSlot(subscript := subscript.splat(max(subscript.lanes, extent.lanes)))
        with self.builder.if_then((subscript.view(np.uint64) >= extent.view(np.uint64)).any().value, likely=False):
            position.set(scalars.apply("position", subscript, extent))
            if is_required:
                self.halt_if(position.get() < 0)
        return position.get()

    def halt_if(self, fails: Vector) -> None:
        with self.builder.if_then(fails.value, likely=False):
            self.fail()
            self.builder.ret_void()

    def pointer(self, buffer: Buffer) -> Pointer:
        pointer = self.scope.pointers[buffer]
        return (
            replace(pointer, value=self.builder.load(self._addresses[buffer])) if buffer in self._addresses else pointer
        )

    def _exchange(self, first: Buffer, second: Buffer) -> None:
        for buffer, pointer in (first, self.pointer(second)), (second, self.pointer(first)):
            self.builder.store(pointer.value, self._addresses[buffer])

    def _undo_exchanges(self) -> None:
        """Bring the contents of each parameter back to its own address, from wherever exchanges have left them."""
        builder = self.builder
        for buffer in self._addresses:
            for other in self._exchanged_with(buffer) if buffer.role is not Role.LOCAL else ():
                here, there = self.pointer(buffer), self.pointer(other)
                with builder.if_then(builder.icmp_unsigned("==", there.value, self.scope.pointers[buffer].value)):
                    with loop(builder, 0, buffer.type.size) as offset:
                        mine, theirs = (here + offset).load(), (there + offset).load()
                        (here + offset).store(theirs)
                        (there + offset).store(mine)
                    self._exchange(buffer, other)

    def _exchanged_with(self, buffer: Buffer) -> list[Buffer]:
        """Return the buffers that a chain of exchanges may give this one's address."""
        found = [buffer]
        for member in found:  # which grows as it goes
            for exchange in self._exchanges:
                found += [other for other in exchange if member in exchange and other not in found]
        return found[1:]
