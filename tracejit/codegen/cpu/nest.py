"""Emits a flat kernel as a nest of loops, with one axis spread over explicit vectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tracejit.codegen.accumulators import BLOCK, Accumulator
from tracejit.codegen.cpu.access import Place, stack_array, transposed
from tracejit.codegen.cpu.prefetch import prefetch
from tracejit.codegen.cpu.scope import CpuScope
from tracejit.codegen.vectors import Slot, Vector, constant, intrinsic, loop
from tracejit.ir.index import Index, Variable, ceil_divide, power_of_two, ravel, volume
from tracejit.ir.locality import point_cost
from tracejit.ir.loops import Buffer, Expression, Kernel, Position, Read, Role, Step, walk
from tracejit.ir.target import CpuTarget

Body = Callable[[CpuScope], None]


def _varying(kernel: Kernel, axis: Variable | None) -> list[Expression]:
    return [e for e in kernel.expressions if axis in e.variables and not isinstance(e, Position)]


def register_lanes(kernel: Kernel, axis: Variable | None, target: CpuTarget) -> int:
    """As many as one register holds of the widest value."""
    return min((target.lanes(expression.dtype) for expression in _varying(kernel, axis)), default=1)


def choose_lanes(kernel: Kernel, axis: Variable | None, target: CpuTarget) -> int:
    """Several registers a step hide latency, until they spill or only make the code longer."""
    if axis is None:
        return 1
    varying, lanes = _varying(kernel, axis), register_lanes(kernel, axis, target)
    strides = [e.offset.stride(axis) for e in varying if isinstance(e, Read) and e.buffer.role is not Role.LOCAL]
    reductions = max(sum(bool(s.combine) for s in step.statements) for step in kernel.steps)
    cost = point_cost(kernel)
    if cost <= 400 and all(stride in (-1, 0, 1, 2) for stride in strides):
        lanes *= 4 if cost <= 100 and reductions <= 2 else 2
    return min(lanes, power_of_two(axis.extent))


def transposing_axis(kernel: Kernel, axis: Variable | None) -> Variable | None:
    """An axis along which some read is contiguous, though it is strided along the vector's."""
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


class Nest:
    def __init__(self, kernel: Kernel, axis: Variable | None, target: CpuTarget) -> None:
        self._kernel, self._axis = kernel, axis
        self._lanes = choose_lanes(kernel, axis, target)
        self._register = register_lanes(kernel, axis, target)
        self._across = transposing_axis(kernel, axis)
        self._axis_is_inner = axis in kernel.inner
        self._inner = sorted(kernel.inner, key=lambda variable: variable is axis)
        self._roots = [root for s in kernel.statements for root in (s.value, *s.target.children)]
        self._written = {access.buffer for access in kernel.writes}
        self._rows: set[Buffer] = set()
        if self._across and axis:
            self._crosswise = _crosswise(kernel, axis, self._across)
            self._lanes = min(8, *[target.lanes(read.dtype) for read in self._crosswise])

    def emit(self, scope: CpuScope) -> None:
        kernel = self._kernel
        for step in kernel.steps:
            for target, _, combine in step.statements:
                if target.buffer.role is Role.LOCAL and step.sweeps and not combine:
                    count = volume(kernel.inner) * (1 if self._axis_is_inner else self._lanes)
                    scope.pointers[target.buffer] = scope.scratch.take(target.dtype, count)
                    self._rows.add(target.buffer)
        outer = sorted(kernel.axes, key=lambda variable: (variable is self._axis, variable is self._across))
        if self._across:
            self._loops(scope, outer[:-2], self._roots, self._written, self._transposing_loops)
        else:
            self._loops(scope, outer, self._roots, self._written, self._steps)

    def _count(self, scope: CpuScope, variable: Variable) -> Vector | int:
        limit = self._kernel.limits.get(variable)
        count = scope.count(variable, limit)
        return intrinsic("smax", count, 0) if limit is not None and limit.low < 0 else count

    def _loops(
        self, scope: CpuScope, variables: Sequence[Variable], roots: list[Expression], changing: set[Buffer], body: Body
    ) -> None:
        if not variables:
            body(scope.nested())
            return
        scope = scope.nested()
        scope.hoist(roots, changing)
        self._loop(scope, variables[0], lambda inside: self._loops(inside, variables[1:], roots, changing, body))

    def _loop(self, scope: CpuScope, variable: Variable, body: Body, block: tuple[int, Callable] | None = None) -> None:
        """One loop. `block` is a number of iterations, and what to emit after each run of that many."""
        count, lanes = self._count(scope, variable), self._lanes if variable is self._axis else 1

        def run(start: Vector | int, stop: Vector | int, lanes: int) -> None:
            with loop(scope.builder, start, stop, lanes) as counter:
                spread = variable is self._axis
                body(scope.spread(variable, counter, lanes, lanes) if spread else scope.bind(variable, counter))

        whole = count & -lanes
        if block and variable.extent >= lanes:
            with loop(scope.builder, 0, whole, block[0] * lanes) as start:
                run(start, intrinsic("smin", start + block[0] * lanes, whole), lanes)
                block[1]()
        elif variable.extent >= lanes:
            run(0, whole, lanes)

        # A ragged end is one narrower vector if its length is known, and otherwise single registers, then scalars.
        rests = {variable.extent % lanes}
        if isinstance(count, Vector):
            limit = self._kernel.limits[variable]
            rests |= {limit.constant % lanes} if not any(f % lanes for f in limit.terms.values()) else {0, 1, 2}
        if len(rests - {0}) > 1 and lanes > 1:
            if lanes > self._register > 1 and not self._across:
                run(whole, whole := count & -self._register, self._register)
            run(whole, count, 1)
        elif lanes > 1 and (rest := max(rests)):
            width = lanes if self._across else power_of_two(rest)
            with scope.builder.if_then((scope.number(whole) < count).value):
                body(scope.spread(variable, whole, width, rest))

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

        with loop(scope.builder, 0, count, size) as start:
            self._loop(scope, axis, block)

    def _steps(self, scope: CpuScope) -> None:
        private = [access.buffer for access in self._kernel.writes if access.buffer.role is Role.LOCAL]
        slots = {
            buffer: Slot(constant(scope.builder, 0, buffer.type.dtype, scope.lanes))
            for buffer in private
            if buffer not in self._rows
        }
        scope = replace(scope, slots=slots)
        for step in self._kernel.steps:
            if step.sweeps:
                self._sweep(scope.nested(), step)
            else:
                self._statements(scope.nested(), step, {})

    def _sweep(self, scope: CpuScope, step: Step) -> None:
        trips = [ceil_divide(v.extent, self._lanes if v is self._axis else 1) for v in self._inner]
        level, nested_trips = len(trips) - 1, 1
        while level >= 0 and nested_trips * trips[level] <= BLOCK:
            level, nested_trips = level - 1, nested_trips * trips[level]
        lanes = self._lanes if self._axis_is_inner else scope.lanes
        accumulators = {s.target: Accumulator(scope, s, lanes, long=level >= 0) for s in step.statements if s.combine}
        roots = [root for s in step.statements for root in (s.value, *s.target.children)]
        changing = {statement.target.buffer for statement in step.statements} | self._rows
        upcoming = self._upcoming(step)

        def loops(scope: CpuScope, variables: Sequence[Variable], body: Body) -> None:
            self._loops(scope, variables, roots, changing, body)

        def point(scope: CpuScope) -> None:
            for buffer, offset in upcoming:
                prefetch(scope.pointers[buffer] + scope.first(offset), scope.active)
            self._statements(scope, step, accumulators)

        def end_block() -> None:
            for accumulator in accumulators.values():
                accumulator.end_block()

        def in_blocks(scope: CpuScope) -> None:
            scope.hoist(roots, changing)
            rest, block = self._inner[level + 1 :], (BLOCK // nested_trips, end_block)
            self._loop(scope, self._inner[level], lambda inside: loops(inside, rest, point), block)

        if any(accumulator.compensated for accumulator in accumulators.values()):
            loops(scope, self._inner[:level], in_blocks)
        else:
            loops(scope, self._inner, point)
        for target, accumulator in accumulators.items():
            assert isinstance(target, Read)
            scope.store(target, accumulator.result(across_lanes=self._axis_is_inner))

    def _upcoming(self, step: Step) -> list[tuple[Buffer, Index]]:
        """Memory would idle while a row is swept again, so the second sweep fetches the next row of each array."""
        kernel, sweeps = self._kernel, [other for other in self._kernel.steps if other.sweeps]
        if not (self._axis_is_inner and kernel.axes and sweeps[1:2] == [step]):
            return []
        row = kernel.axes[-1]
        return [
            (access.buffer, access.offset.substitute({row: Index.of(row) + 1}))
            for access in dict.fromkeys(kernel.reads + kernel.writes)
            if access.buffer.role is not Role.LOCAL and row in access.variables and not access.offset.lookups()
            if self._axis and access.offset.stride(self._axis) == 1
        ]

    def _statements(self, scope: CpuScope, step: Step, accumulators: dict) -> None:
        for read in self._kernel.reads if step.sweeps else ():
            if read.buffer in self._rows and any(read in walk([s.value]) for s in step.statements):
                scope.values[read] = self._row_place(scope, read.buffer).load()
        values = [scope.evaluate(statement.value) for statement in step.statements]
        for (target, _, combine), value in zip(step.statements, values):
            assert isinstance(target, Read)
            if combine:
                accumulators[target].add(value.splat(scope.lanes), scope.active if self._axis_is_inner else scope.lanes)
            elif target.buffer in self._rows:
                self._row_place(scope, target.buffer).store(value)
            else:
                scope.store(target, value)

    def _row_place(self, scope: CpuScope, buffer: Buffer) -> Place:
        """A private row is laid out as these loops walk it, with the lanes innermost."""
        position = ravel([Index.of(variable) for variable in self._inner], [v.extent for v in self._inner])
        offset = scope.first(position * (1 if self._axis_is_inner else self._lanes))
        return Place(scope.pointers[buffer], offset, 1, scope.lanes, scope.active)
