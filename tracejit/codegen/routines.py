"""Emits the instructions of a routine in order, one scalar at a time. A back end adds memory and interruption."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from tracejit.codegen import scalars
from tracejit.codegen.pointers import Pointer
from tracejit.codegen.scope import Scope
from tracejit.codegen.vectors import StackSlot, Vector, constant, loop, on_stack
from tracejit.ir.loops import FALSE, TRUE, Apply, Buffer, Expression, Load, Role, walk
from tracejit.ir.routines import (
    Assign,
    Body,
    For,
    If,
    Locate,
    Register,
    Require,
    RoutineKernel,
    SwapBuffers,
    While,
    instructions,
    targets_of,
)


class RoutineEmitter:
    """The emitter of a routine for one thread. `scope.pointers` has the address of each of its buffers."""

    def __init__(self, kernel: RoutineKernel, scope: Scope) -> None:
        self.kernel, self.scope, self.builder = kernel, replace(scope, clamps=False), scope.builder
        everything = list(instructions(kernel.body))
        assigned = Counter(target for each in everything for target in targets_of(each) if isinstance(target, Register))
        self._values: dict[Register, Vector] = {}
        self._slots = {r: StackSlot(constant(self.builder, 0, r.dtype)) for r, count in assigned.items() if count > 1}
        self._exchanges = [each for each in everything if isinstance(each, SwapBuffers)]
        exchanged = {buffer: None for exchange in self._exchanges for buffer in exchange}
        self._addresses = {buffer: on_stack(self.builder, scope.pointers[buffer].value.type) for buffer in exchanged}
        for buffer, slot in self._addresses.items():
            self.builder.store(scope.pointers[buffer].value, slot)

    def emit(self) -> None:
        """Write the whole routine."""
        self.emit_body(self.kernel.body)
        self._undo_exchanges()

    def emit_body(self, body: Body) -> None:
        for instruction in body:
            match instruction:
                case Assign(target, value):
                    self._assign(target, self.evaluate(value))
                case Require(condition):
                    self._halt_if(~self.evaluate(condition))
                case Locate(target, subscript, extent):
                    self._assign(target, self._position(self.evaluate(subscript), self.evaluate(extent), True))
                case SwapBuffers(first, second):
                    self._exchange(first, second)
                case If(condition, chosen, otherwise):
                    with self.builder.if_else(self.evaluate(condition).value) as sides:
                        for side, inner in zip(sides, (chosen, otherwise)):
                            with side:
                                self.emit_body(inner)
                case For():
                    with self._leaving() as leave_unless, self.counting(instruction) as counter:
                        leave_unless(instruction.condition)
                        outer, self.scope = self.scope, self.scope.bind(instruction.variable, counter)
                        self.emit_body(instruction.body)
                        self.scope = outer
                case While(condition, inner):
                    with self._leaving() as leave_unless:
                        self.builder.branch(start := self.builder.append_basic_block("while"))
                        self.builder.position_at_end(start)
                        leave_unless(condition)
                        self.begin_iteration(instruction)
                        self.emit_body(inner)
                        self.builder.branch(start)

    @contextmanager
    def counting(self, instruction: For) -> Iterator[Vector]:
        """Enclose one iteration of a counted loop, and yield its counter."""
        with loop(self.builder, 0, self.evaluate(instruction.iterations)) as counter:
            yield counter

    def begin_iteration(self, instruction: While) -> None:
        """Write what a back end does in each iteration of a while loop, once its test has passed."""

    def evaluate(self, root: Expression) -> Vector:
        """Return an expression's value at this point."""
        return self._evaluated([root]).values[root]

    def _evaluated(self, roots: Sequence[Expression]) -> Scope:
        scope = replace(self.scope, values={})
        for each in walk(roots):
            if isinstance(each, Register):
                scope.values[each] = self._slots[each].get() if each in self._slots else self._values[each]
            elif isinstance(each, Load):
                scope.values[each] = (self._pointer(each.buffer) + scope.first(each.offset)).load()
            elif isinstance(each, Apply) and each.name == "position":
                subscript, extent = (scope.values[operand] for operand in each.operands)
                scope.values[each] = self._position(subscript, extent, False)
            else:
                scope.evaluate(each)
        return scope

    def _assign(self, target: Register | Load, value: Vector) -> None:
        if isinstance(target, Load):
            (self._pointer(target.buffer) + self._evaluated(target.children).first(target.offset)).store(value)
        elif target in self._slots:
            self._slots[target].set(value)
        else:
            self._values[target] = value

    def _position(self, subscript: Vector, extent: Vector, is_required: bool) -> Vector:
        """Return `position(subscript, extent)`. A subscript that is in range as it stands costs one comparison."""
        position = StackSlot(subscript)
        with self.builder.if_then((subscript.view(np.uint64) >= extent.view(np.uint64)).value, likely=False):
            position.set(scalars.apply("position", subscript, extent))
            if is_required:
                self._halt_if(position.get() < 0)
        return position.get()

    def _halt_if(self, fails: Vector) -> None:
        assert self.kernel.flag is not None
        with self.builder.if_then(fails.value, likely=False):
            self._assign(self.kernel.flag, self.evaluate(FALSE))
            self.builder.ret_void()

    @contextmanager
    def _leaving(self) -> Iterator[Callable[[Expression], None]]:
        """Enclose a loop, and yield a function that jumps past it unless a condition holds."""
        builder, after = self.builder, self.builder.append_basic_block("after")

        def leave_unless(condition: Expression) -> None:
            if condition is not TRUE:
                builder.cbranch(self.evaluate(condition).value, rest := builder.append_basic_block(), after)
                builder.position_at_end(rest)

        yield leave_unless
        if not builder.block.is_terminated:
            builder.branch(after)
        builder.position_at_end(after)

    def _pointer(self, buffer: Buffer) -> Pointer:
        pointer = self.scope.pointers[buffer]
        return (
            replace(pointer, value=self.builder.load(self._addresses[buffer])) if buffer in self._addresses else pointer
        )

    def _exchange(self, first: Buffer, second: Buffer) -> None:
        for buffer, pointer in (first, self._pointer(second)), (second, self._pointer(first)):
            self.builder.store(pointer.value, self._addresses[buffer])

    def _undo_exchanges(self) -> None:
        """Bring the contents of each parameter back to its own address, from wherever exchanges have left them."""
        builder = self.builder
        for buffer in self._addresses:
            for other in self._exchanged_with(buffer) if buffer.role is not Role.LOCAL else ():
                here, there = self._pointer(buffer), self._pointer(other)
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
