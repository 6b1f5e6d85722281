"""Emits a flat kernel as a nest of loops, with one axis spread over explicit vectors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from llvmlite import ir

from tracejit.codegen.accumulators import BLOCK, Accumulator, Extreme
from tracejit.codegen.cpu.access import CpuAddress, stack_array, stream, transposed
from tracejit.codegen.cpu.prefetch import prefetch
from tracejit.codegen.cpu.rows import in_bands, jammed, jammed_rows
from tracejit.codegen.cpu.scope import CpuScope
from tracejit.codegen.vectors import StackSlot, Vector, call, constant, intrinsic, loop
from tracejit.ir.index import Index, Variable, ceil_divide, position, power_of_two, volume
from tracejit.ir.locality import point_cost
from tracejit.ir.loops import (
    TRUE,
    Access,
    Apply,
    Buffer,
    Expression,
    Kernel,
    Position,
    Read,
    Role,
    Statement,
    Step,
    evaluated,
    is_masked,
    single,
    walk,
)
from tracejit.ir.plan import POLLED_WORK
from tracejit.ir.target import CpuTarget

LoopBody = Callable[[CpuScope], None]

_SHORT_TERM = 12  # additions
_STREAMED_BYTES = 24 << 20


def _varying(kernel: Kernel, axis: Variable | None) -> list[Expression]:
    return [e for e in kernel.expressions if axis in e.variables and not isinstance(e, Position)]


def register_lanes(kernel: Kernel, axis: Variable | None, target: CpuTarget) -> int:
    """Return how many lanes to use: as many as one register holds of the widest value."""
    return min((target.lanes(expression.dtype) for expression in _varying(kernel, axis)), default=1)


def choose_lanes(kernel: Kernel, axis: Variable | None, target: CpuTarget) -> int:
    """Return the width of a step along `axis`.

    Several registers a step hide latency, until they spill or only make the code longer.
    """
    if axis is None:
        return 1
    varying, lanes = _varying(kernel, axis), register_lanes(kernel, axis, target)
    reads = [e for e in varying if isinstance(e, Read) and e.buffer.role is not Role.LOCAL]
    strides = [1 if read.mask is TRUE and read.offset.wrap(axis) else read.offset.stride(axis) for read in reads]
    reductions = max(sum(bool(s.combine) for s in step.statements) for step in kernel.steps)
    cost = point_cost(kernel)
    if cost <= 400 and all(stride in (-1, 0, 1, 2) for stride in strides):
        lanes *= 4 if cost <= 100 and reductions <= 2 else 2
    return min(lanes, power_of_two(axis.extent))


def transposing_axis(kernel: Kernel, axis: Variable | None) -> Variable | None:
    """Return an axis along which some read is contiguous, though it is strided along the vector's."""
    if axis is None or kernel.inner or axis.extent < 4:
        return None
    return next((v for v in reversed(kernel.axes) if v.extent >= 4 and _crosswise(kernel, axis, v)), None)


def _crosswise(kernel: Kernel, axis: Variable, other: Variable) -> list[Read]:
    return [
        read
        for read in kernel.reads
        if isinstance(read, Read) and not read.offset.lookups() and not {axis, other} & read.mask.variables
        if read.offset.stride(other) == 1 and abs(read.offset.stride(axis) or 0) > 3
    ]


def _squared(term: Expression) -> Expression | None:
    """Return what `term` is the square of, if it is a float32 or float64."""
    match term:
        case Apply(name="multiply", operands=(first, second)) if first is second and term.dtype.char in "fd":
            return first
    return None


def _streamed(kernel: Kernel, axis: Variable, lanes: int) -> set[Read]:
    """Return the stores that fill whole cache lines of more memory than the cache could keep."""
    read = {access.buffer for access in kernel.reads}
    return {
        target
        for target, _, combine in kernel.statements
        if isinstance(target, Read) and not combine and target.buffer not in read and target.mask is TRUE
        if target.offset.stride(axis) == 1 and volume(target.variables) * target.dtype.itemsize >= _STREAMED_BYTES
        if lanes * target.dtype.itemsize % 64 == 0 and target.dtype.kind != "b" and not target.offset.lookups()
        if all(f * target.dtype.itemsize % 64 == 0 for atom, f in target.offset.terms.items() if atom is not axis)
    }


class LoopNest:
    def __init__(self, kernel: Kernel, axis: Variable | None, target: CpuTarget, prefetched: bool = False) -> None:
        """Plan the loops, with vectors along `axis`.

        `prefetched` says that what the kernel stores to has been brought into the cache.
        """
        self._lanes = choose_lanes(kernel, axis, target)
        kernel = in_bands(kernel, axis) if axis else kernel
        self._kernel, self._axis, self._cost = kernel, axis, point_cost(kernel)
        self._register = register_lanes(kernel, axis, target)
        self._across = transposing_axis(kernel, axis)
        self._axis_is_inner = axis in kernel.inner
        self._inner = sorted(kernel.inner, key=lambda variable: variable is axis)
        self._outer = sorted(kernel.axes, key=lambda variable: (variable is axis, variable is self._across))
        self._beside: dict[Variable, list[Variable]] = {}
        if axis and (row := next((v for v in reversed(self._outer) if v is not axis), None)):
            # The lanes of an inner axis fix the order of its sum, so they cannot depend on how tasks cut the rows.
            lanes = self._lanes if self._axis_is_inner else min(self._lanes, 2 * self._register)
            count = jammed_rows(kernel, row, axis, ceil_divide(lanes, self._register), target.registers)
            if count > 1:
                self._beside[row], self._lanes = [Variable(row.extent) for _ in range(1, count)], lanes
                self._kernel = kernel = jammed(kernel, row, self._beside[row])
        self._roots = evaluated(kernel.statements)
        self._written = {access.buffer for access in kernel.writes}
        streams = target.is_x86 and not prefetched and not self._across
        self._streamed = _streamed(kernel, axis, self._lanes) if axis and streams else set()
        self._rows: set[Buffer] = set()
        if self._across and axis:
            self._crosswise = _crosswise(kernel, axis, self._across)
            self._lanes = min(8, *[target.lanes(read.dtype) for read in self._crosswise])

    def emit(self, scope: CpuScope) -> None:
        kernel = self._kernel
        for step in kernel.steps:
            for target, _, combine in step.statements:
                if target.buffer.role is Role.LOCAL and step.inner_loops and not combine:
                    count = volume(kernel.inner) * (1 if self._axis_is_inner else self._lanes)
                    scope.pointers[target.buffer] = scope.scratch.take(target.dtype, count)
                    self._rows.add(target.buffer)
        if self._across:
            self._loops(scope, self._outer[:-2], self._roots, self._written, self._transposing_loops)
        else:
            self._loops(scope, self._outer, self._roots, self._written, self._steps)
        if self._streamed:
            call(scope.builder, "llvm.x86.sse.sfence", ir.VoidType(), [])

    def _count(self, scope: CpuScope, variable: Variable) -> Vector | int:
        limit = self._kernel.dynamic_bounds.get(variable)
        count = scope.count(variable, limit)
        return intrinsic("smax", count, 0) if limit is not None and limit.low < 0 else count

    def _loops(
        self,
        scope: CpuScope,
        variables: Sequence[Variable],
        roots: list[Expression],
        changing: set[Buffer],
        body: LoopBody,
    ) -> None:
        if not variables:
            body(scope.nested())
            return
        scope = scope.nested()
        scope.hoist(roots, changing)
        self._loop(scope, variables[0], lambda inside: self._loops(inside, variables[1:], roots, changing, body))

    def _loop(
        self, scope: CpuScope, variable: Variable, body: LoopBody, block: tuple[int, Callable] | None = None
    ) -> None:
        """Emit one loop. `block` is a number of iterations, and what to emit after each run of that many."""
        count, lanes = self._count(scope, variable), self._lanes if variable is self._axis else 1
        if others := self._beside.get(variable):
            with self._polled_loop(scope, variable, count, 1 + len(others)) as first:
                for step, other in enumerate([variable, *others]):
                    scope = scope.bind(other, intrinsic("smin", first + step, count - 1) if step else first)
                body(scope)
            return

        def iteration(counter: Vector, lanes: int) -> None:
            spread = variable is self._axis
            body(scope.spread(variable, counter, lanes, lanes) if spread else scope.bind(variable, counter))

        def run(start: Vector | int, stop: Vector | int, lanes: int) -> None:
            with loop(scope.builder, start, stop, lanes) as counter:
                iteration(counter, lanes)

        whole = count & -lanes
        if block and variable.extent >= lanes:
            with self._polled_loop(scope, variable, whole, block[0] * lanes) as start:
                run(start, intrinsic("smin", start + block[0] * lanes, whole), lanes)
                block[1]()
        elif variable.extent >= lanes:
            with self._polled_loop(scope, variable, whole, lanes) as counter:
                iteration(counter, lanes)

        # A ragged end is one narrower vector if its length is known, and otherwise single registers, then scalars.
        rests = {variable.extent % lanes}
        if isinstance(count, Vector):
            limit = self._kernel.dynamic_bounds[variable]
            rests |= {limit.constant % lanes} if not any(f % lanes for f in limit.terms.values()) else {0, 1, 2}
        if len(rests - {0}) > 1 and lanes > 1:
            if lanes > self._register > 1 and not self._across:
                run(whole, whole := count & -self._register, self._register)
            run(whole, count, 1)
        elif lanes > 1 and (rest := max(rests)):
            width = lanes if self._across else power_of_two(rest)
            with scope.builder.if_then((scope.number(whole) < count).value):
                body(scope.spread(variable, whole, width, rest))

    @contextmanager
    def _polled_loop(self, scope: CpuScope, variable: Variable, stop: Vector | int, step: int) -> Iterator[Vector]:
        """Emit a loop from zero.

        If it and those within it are long work, it polls for signals every so many iterations.
        """
        loops = [*self._outer, *self._inner]
        each = self._cost * volume(loops[loops.index(variable) + 1 :])
        if each * variable.extent <= POLLED_WORK:
            with loop(scope.builder, 0, stop, step) as counter:
                yield counter
            return
        length = max(POLLED_WORK // (each * step), 1) * step
        with loop(scope.builder, 0, stop, length) as start:
            scope.poll(POLLED_WORK)
            with loop(scope.builder, start, intrinsic("smin", start + length, stop), step) as counter:
                yield counter

    def _transposing_loops(self, scope: CpuScope) -> None:
        """Walk square blocks, so that the crosswise reads are vector loads and shuffles too."""
        across, axis, size = self._across, self._axis, self._lanes
        assert across is not None and axis is not None
        scope.hoist(self._roots, self._written)
        count = self._count(scope, across)
        blocks = {read: stack_array(scope.builder, read.dtype, size * size) for read in self._crosswise}

        def block(scope: CpuScope) -> None:
            rows = intrinsic("smin", count - start, size)

            def one_by_one() -> None:
                with loop(scope.builder, 0, rows) as row:
                    for read, memory in blocks.items():
                        (memory + row * size).store(scope.bind(across, start + row).evaluate(read).splat(scope.lanes))

            def shuffled() -> None:
                for read, memory in blocks.items():
                    corner, pitch = scope.bind(across, start).place(read), read.offset.stride(axis) or 0
                    starts = [corner.offsets + pitch * min(lane, scope.active - 1) for lane in range(size)]
                    loaded = [replace(corner, offsets=at, stride=1, active=size).load() for at in starts]
                    for row, vector in enumerate(transposed(loaded)):
                        (memory + row * size).store(vector)

            if scope.lanes < size or across.extent < size:
                one_by_one()
            elif isinstance(count, int) and count % size == 0:
                shuffled()
            else:
                with scope.builder.if_else(rows.equal(size).value) as (whole, ragged):
                    with whole:
                        shuffled()
                    with ragged:
                        one_by_one()
            with loop(scope.builder, 0, rows) as row:
                inside = scope.bind(across, start + row)
                inside.values.update({read: (memory + row * size).load(scope.lanes) for read, memory in blocks.items()})
                self._steps(inside)

        with self._polled_loop(scope, across, count, size) as start:
            self._loop(scope, axis, block)

    def _steps(self, scope: CpuScope) -> None:
        private = [access.buffer for access in self._kernel.writes if access.buffer.role is Role.LOCAL]
        slots = {
            buffer: StackSlot(constant(scope.builder, 0, buffer.type.dtype, scope.lanes))
            for buffer in private
            if buffer not in self._rows
        }
        scope = replace(scope, slots=slots)
        for step in self._kernel.steps:
            if step.inner_loops:
                self._inner_loop(scope.nested(), step)
            else:
                self._statements(scope.nested(), step, {})

    def _inner_loop(self, scope: CpuScope, step: Step) -> None:
        trips = [ceil_divide(v.extent, self._lanes if v is self._axis else 1) for v in self._inner]
        level, nested_trips = len(trips) - 1, 1
        while level >= 0 and nested_trips * trips[level] <= BLOCK:
            level, nested_trips = level - 1, nested_trips * trips[level]
        blocks = math.prod(trips[:level]) * ceil_divide(trips[level], BLOCK // nested_trips) if level >= 0 else 0
        accumulators = {s.target: self._accumulator(scope, s, blocks) for s in step.statements if s.combine}
        roots = evaluated(step.statements)
        changing = {statement.target.buffer for statement in step.statements} | self._rows
        upcoming, strip = self._upcoming(step), self._next_strip()

        def loops(scope: CpuScope, variables: Sequence[Variable], body: LoopBody) -> None:
            self._loops(scope, variables, roots, changing, body)

        def point(scope: CpuScope) -> None:
            for buffer, offset in upcoming:
                prefetch(scope.pointers[buffer] + scope.first(offset), scope.active)
            for buffer, offset in strip:
                prefetch(scope.pointers[buffer] + scope.first(offset), scope.active, level=1)
            self._statements(scope, step, accumulators)

        def end_block() -> None:
            for accumulator in accumulators.values():
                accumulator.end_block()

        def in_blocks(scope: CpuScope) -> None:
            scope.hoist(roots, changing)
            rest, block = self._inner[level + 1 :], (BLOCK // nested_trips, end_block)
            self._loop(scope, self._inner[level], lambda inside: loops(inside, rest, point), block)

        if any(accumulator.in_blocks for accumulator in accumulators.values()):
            loops(scope, self._inner[:level], in_blocks)
        else:
            loops(scope, self._inner, point)
        for target, accumulator in accumulators.items():
            assert isinstance(target, Read)
            scope.store(target, accumulator.result(across_lanes=self._axis_is_inner))

    def _accumulator(self, scope: CpuScope, statement: Statement, blocks: int) -> Accumulator:
        if not self._axis_is_inner:
            return Accumulator(scope, statement, scope.lanes, blocks > 0, blocks)
        if statement.combine in ("maximum", "minimum") and statement.value.dtype.char in "fd" and self._lanes >= 4:
            return Extreme(scope, statement, self._lanes)
        # A long expression needs the registers, and leaves time for adding its lanes together.
        costly = point_cost(single(statement.target, statement.value, ())) > _SHORT_TERM
        lanes = min(self._lanes, self._register) if costly else self._lanes
        return Accumulator(scope, statement, lanes, blocks > 0, blocks, kept=self._register)

    def _upcoming(self, step: Step) -> list[tuple[Buffer, Index]]:
        """Return the reads to prefetch during a step.

        Memory would idle while a row is read again, so the second pass fetches the next row of each array.
        """
        kernel, inner_loops = self._kernel, [other for other in self._kernel.steps if other.inner_loops]
        if not (self._axis_is_inner and kernel.axes and inner_loops[1:2] == [step]):
            return []
        row = kernel.axes[-1]
        return [
            (access.buffer, access.offset.substitute({row: Index.of(row) + 1}))
            for access in dict.fromkeys(kernel.reads + kernel.writes)
            if access.buffer.role is not Role.LOCAL and row in access.variables and not access.offset.lookups()
            if self._axis and access.offset.stride(self._axis) == 1 and access not in self._streamed
        ]

    def _next_strip(self) -> list[tuple[Buffer, Index]]:
        """Prefetch for the next strip of columns.

        Rows that run side by side walk down a strip of columns, in steps too long for the processor to follow.
        """
        axis = self._axis
        if not self._beside or axis is None or self._axis_is_inner:
            return []
        return [
            (read.buffer, read.offset + self._lanes)
            for read in self._kernel.reads
            if read.offset.stride(axis) == 1 and not read.offset.lookups() and self._inner[-1] in read.variables
            if read.variables.isdisjoint([*self._beside, *itertools.chain(*self._beside.values())])
        ]

    def _statements(self, scope: CpuScope, step: Step, accumulators: dict) -> None:
        for read in self._kernel.reads if step.inner_loops else ():
            if read.buffer in self._rows and any(read in walk([s.value]) for s in step.statements):
                scope.values[read] = self._row_place(scope, read.buffer).load()
        stores: list[tuple[Access, Vector, Vector | None]] = []
        active = scope.active if self._axis_is_inner else scope.lanes
        for target, term, combine in step.statements:  # a term is added at once, which frees its registers
            if combine == "add" and (root := _squared(term)) and volume(self._inner) >= BLOCK:
                accumulators[target].add_square(scope.evaluate(root).splat(scope.lanes), active)
            elif combine:
                accumulators[target].add(scope.evaluate(term).splat(scope.lanes), active)
            elif is_masked(term):
                stores.append((target, scope.evaluate(term.operands[1]), scope.evaluate(term.operands[0])))
            else:
                stores.append((target, scope.evaluate(term), None))
        for target, value, mask in stores:
            assert isinstance(target, Read)
            if mask is not None:
                scope.place(target).store_where(mask, value)
            elif target.buffer in self._rows:
                self._row_place(scope, target.buffer).store(value)
            elif target in self._streamed and scope.active == self._lanes:
                start = scope.pointers[target.buffer] + scope.first(target.offset)
                stream(start, value.splat(scope.lanes), scope.target)
            else:
                scope.store(target, value)

    def _row_place(self, scope: CpuScope, buffer: Buffer) -> CpuAddress:
        """Return the layout of a private row.

        A private row is laid out as these loops walk it, with the lanes innermost.
        """
        offset = scope.first(position(self._inner) * (1 if self._axis_is_inner else self._lanes))
        return CpuAddress(scope.pointers[buffer], offset, 1, scope.lanes, scope.active)
