"""Emits a loop of a routine as one vector, with an iteration in each lane.

Where the lanes part ways, both ways run, each under a mask. Code that touches memory or makes a check runs only if
some lane needs it, so whatever is the same in all lanes stays scalar and needs no mask.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from tracejit.codegen.cpu.access import CpuAddress, stack_array
from tracejit.codegen.cpu.masks import gather, load_masked, scatter, store_masked
from tracejit.codegen.pointers import Pointer
from tracejit.codegen.polling import Fuel, PollingEmitter
from tracejit.codegen.scope import Scope
from tracejit.codegen.sizes import opaque
from tracejit.codegen.vectors import StackSlot, Vector, constant, lane_numbers, leaving, rarely, select
from tracejit.ir.divergence import Divergence, is_cheap, is_uniform
from tracejit.ir.expressions import TRUE, Apply, Buffer, Expression, Load, Position, walk
from tracejit.ir.graph import BOOL, INT64
from tracejit.ir.routines import (
    Assign,
    Body,
    For,
    If,
    Instruction,
    Register,
    While,
    assignments,
    bodies_of,
    instructions,
    operands_of,
)
from tracejit.ir.sizes import same

_MOST_COPIED = 200  # instructions of an innermost loop that is written twice, so that it mostly runs with no new mask


class LaneEmitter(PollingEmitter):
    """The emitter of a loop's body for all its iterations at once. Each lane has a copy of the `private` arrays."""

    def __init__(
        self,
        spread: For,
        private: Sequence[Buffer],
        scope: Scope,
        given: Mapping[Register, Vector],
        fail: Callable[[], None],
        fuel: Fuel,
    ) -> None:
        builder, lanes = scope.builder, spread.variable.extent
        self._divergence, self._lanes, self._private = Divergence(spread, private), lanes, private
        copies = {buffer: stack_array(builder, buffer.type.dtype, buffer.type.size * lanes) for buffer in private}
        tests = [x for each in instructions(spread.body) if bodies_of(each) for x in operands_of(each)]
        zero = (
            0 if self._is_uniform(*tests) else Vector(builder, opaque(builder, 0), INT64)
        )  # no mask is partly constant
        scope = replace(scope, pointers=scope.pointers | copies).spread(spread.variable, zero, lanes, lanes)
        super().__init__(spread.body, scope, given, fail, fuel)
        self._axis = spread.variable
        self._mask: Vector | None = None  # of the lanes that run this code
        self._everywhere = self._under_mask = assignments(spread.body)
        self._firsts: dict[Register, Vector] = {}  # lane 0 of the registers that grow evenly across the lanes

    def zero(self, register: Register) -> Vector:
        return constant(self.builder, 0, register.dtype, 1 if self._is_uniform(register) else self._lanes)

    def _is_uniform(self, *expressions: Expression) -> bool:
        return all(is_uniform(self._divergence.stride(expression)) for expression in expressions)

    def emit_instruction(self, instruction: Instruction) -> None:
        match instruction:
            case If(condition, chosen, otherwise) if not self._is_uniform(condition):
                truth = self.evaluate(condition)
                for side, body in (truth, chosen), (~truth, otherwise):
                    mask = self._within(side)
                    skipping = nullcontext() if is_cheap(body) else self.builder.if_then(mask.any().value)
                    with skipping, self._masked(mask, body):
                        self.emit_body(body)
            case For(_, iterations, _, condition) if not self._is_uniform(iterations, condition):
                self._ragged_loop(instruction)
            case While(condition, body) if not self._is_uniform(condition):
                with self._until_all_leave(instruction, lambda: self.evaluate(condition)):
                    self.emit_body(body)
            case Assign(Register() as target, value) if self._divergence.stride(target) is not None:
                super().emit_instruction(instruction)
                if not self._is_uniform(target):
                    self._firsts[target] = self._in_first_lane([value]).values[value]
            case _:
                super().emit_instruction(instruction)

    def _within(self, condition: Vector) -> Vector:
        return condition.splat(self._lanes) if self._mask is None else self._mask & condition

    @contextmanager
    def _masked(self, mask: Vector, body: Body) -> Iterator[None]:
        outer: tuple[Vector | None, Counter[Register]] = self._mask, self._under_mask
        self._mask, self._under_mask = mask, assignments(body)
        yield
        self._mask, self._under_mask = outer

    def _ragged_loop(self, instruction: For) -> None:
        variable, iterations, body, condition, *_ = instruction
        count, counter = self.evaluate(iterations), StackSlot(self.scope.number(0))
        inside = list(instructions(body))
        if condition is TRUE and len(inside) <= _MOST_COPIED and not any(isinstance(x, For | While) for x in inside):
            least = count if self._mask is None else select(self._mask, count, 2**63 - 1)
            counter.set(least := select((least := least.reduced("smin")) < 0, 0, least))
            with self.counting(instruction, least) as number:
                self.emit_iteration(variable, number, body)
        with self._until_all_leave(instruction, lambda: (counter.get() < count) & self.evaluate(condition)):
            self.emit_iteration(variable, number := counter.get(), body)
            counter.set(number + 1)

    @contextmanager
    def _until_all_leave(self, instruction: For | While, goes_on: Callable[[], Vector]) -> Iterator[None]:
        """Enclose the body of a loop that each lane leaves when it is done."""
        builder, running = self.builder, StackSlot(self._within(constant(self.builder, True, BOOL)))
        with leaving(self.builder) as leave_unless:
            builder.branch(start := builder.append_basic_block("lanes"))
            builder.position_at_end(start)
            running.set(mask := running.get() & goes_on())
            leave_unless(mask.any())
            self.begin_iteration(instruction)
            with self._masked(mask, instruction.body):
                yield
            builder.branch(start)

    def assign(self, target: Register, value: Vector) -> None:
        if self._mask is not None and self._under_mask[target] < self._everywhere[target]:
            value = select(self._mask, value, self.slots[target].get())
        super().assign(target, value)

    def halt_if(self, fails: Vector) -> None:
        super().halt_if(fails if fails.lanes == 1 else self._within(fails).any())

    def compute(self, expression: Expression, scope: Scope) -> Vector:
        if self._is_uniform(expression):
            return super().compute(expression, scope)
        if isinstance(expression, Load):
            result = StackSlot(constant(self.builder, 0, expression.dtype, self._lanes))
            for place in self._places(expression, scope):
                result.set(self._load(place))
            return result.get()
        if isinstance(expression, Apply) and expression.name == "remainder" and self._divergence.usually(expression):
            number, divisor = (scope.values[operand] for operand in expression.operands)
            wraps = (number < 0) | (number >= divisor)
            return rarely(wraps, lambda: scope.evaluate(expression), number.splat(wraps.lanes))
        return super().compute(expression, scope)

    def store(self, target: Load, value: Vector) -> None:
        value = value.splat(self._lanes)
        for place in self._places(target, self.evaluated(target.children)):
            if self._mask is None and place.stride is not None:
                place.store(value)
            elif place.stride is not None and same(place.stride, 1):
                store_masked(place.base + place.offsets, value, self._active())
            else:
                scatter(place.base, self._offsets(place), value, self._active())

    def _load(self, place: CpuAddress) -> Vector:
        if self._mask is None:
            return place.load()
        if place.stride is not None and same(place.stride, 1):
            return load_masked(place.base + place.offsets, self._mask, constant(self.builder, 0, place.base.dtype))
        return gather(place.base, self._offsets(place), self._mask)

    def _active(self) -> Vector:
        return self._within(constant(self.builder, True, BOOL))

    def _offsets(self, place: CpuAddress) -> Vector:
        numbers = lane_numbers(self.builder, INT64, self._lanes)
        return place.offsets if place.stride is None else place.offsets + numbers * place.stride

    def _places(self, access: Load, scope: Scope) -> Iterator[CpuAddress]:
        """Yield the address of an access. One that is usually contiguous has two, each in a side of a branch."""
        base, lanes, offset = self.pointer(access.buffer), self._lanes, access.offset
        stride, numbers = self._divergence.index_stride(offset), lane_numbers(self.builder, INT64, lanes)

        def address(offsets: Vector, stride: int | None, base: Pointer = base) -> CpuAddress:
            return CpuAddress(base, offsets, stride, lanes, lanes)

        if access.buffer in self._private:
            offsets = scope.across(offset, INT64) * lanes
            yield address(offsets, 1) if offsets.lanes == 1 else address(offsets + numbers, None)
        elif stride is not None:
            yield address(self._in_first_lane(Position(offset).children).first(offset), stride)
        elif not self._divergence.usually(access):
            yield address(scope.across(offset, INT64).splat(lanes), None)
        else:
            first = (offsets := scope.across(offset, INT64).splat(lanes)).shuffle([0])
            with self.builder.if_else(self._within(offsets.not_equal(first + numbers)).any().value, False) as sides:
                for side, place in zip(sides, (address(offsets, None), address(first, 1))):
                    with side:
                        yield place

    def _in_first_lane(self, roots: Sequence[Expression]) -> Scope:
        """Return the scope of lane 0, with the values of expressions that have strides."""
        scope = replace(self.scope.spread(self._axis, 0, 1, 1), values={})
        for each in walk(roots):
            scope.values[each] = self._firsts[each] if each in self._firsts else super().compute(each, scope)
        return scope
