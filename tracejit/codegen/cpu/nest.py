"""Emits a flat kernel as a nest of loops, with one axis spread over explicit vectors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from llvmlite import ir

from tracejit.codegen.accumulators import BLOCK, Accumulator, Extreme
from tracejit.codegen.cpu.access import CpuAddress, stack_array, stream, transposed
from tracejit.codegen.cpu.lanes import (
    choose_lanes,
    crosswise,
    has_rows,
    is_one_step,
    may_reach,
    register_lanes,
    streamed,
    transposing_axis,
    updates_in_place,
)
from tracejit.codegen.cpu.loops import LoopBody, NarrowEnd, SumBlocks, VectorLoops
from tracejit.codegen.cpu.pieces import FormulaPieces
from tracejit.codegen.cpu.prefetch import prefetch
from tracejit.codegen.cpu.rows import in_bands, jammed, jammed_rows, streamed_matrices
from tracejit.codegen.cpu.scope import CpuScope
from tracejit.codegen.cpu.tasks import AxisCut
from tracejit.codegen.pointers import Pointer
from tracejit.codegen.vectors import StackSlot, Vector, call, constant, intrinsic, loop, select
from tracejit.ir.assumptions import choice
from tracejit.ir.expressions import Access, Apply, Buffer, Expression, Read, Role, is_masked, walk
from tracejit.ir.index import Index, Variable, ceil_divide, round_up, volume
from tracejit.ir.locality import is_long, point_cost, varying_cost
from tracejit.ir.loops import Kernel, Statement, Step, evaluated
from tracejit.ir.ops import neutral
from tracejit.ir.sizes import exact_quotient
from tracejit.ir.target import CpuTarget

_BYTES_AHEAD = 12 << 10
_WIDE_END = 16


def _squared(term: Expression) -> Expression | None:
    """Return what `term` is the square of, if it is a float32 or float64."""
    match term:
        case Apply(name="multiply", operands=(first, second)) if first is second and term.dtype.char in "fd":
            return first
    return None


class _LaneReduction:
    """A statement's reduction over the inner loops.

    Whatever the sizes, a term goes to the lane that its position along the axis gives. So the order of a sum does not
    depend on whether its length was known while compiling.
    """

    def __init__(self, statement: Statement, accumulator: Accumulator, fuses_squares: bool) -> None:
        self.accumulator, self._statement = accumulator, statement
        self._root = _squared(statement.value) if fuses_squares else None
        self._identity = neutral(statement.combine or "", statement.value.dtype)
        self._gathered: tuple[Pointer, int] | None = None

    def add(self, scope: CpuScope, across_lanes: bool) -> None:
        term = scope.evaluate(self._root or self._statement.value).splat(scope.lanes)
        if across_lanes and scope.live is not None:
            term = select(scope.live.mask, term, self._identity)
        if self._gathered and scope.axis:
            memory, lanes = self._gathered
            (memory + (scope.counters[scope.axis] & lanes - 1)).store(term)
        else:
            self._add(term, scope.active if across_lanes else scope.lanes)

    def _add(self, term: Vector, active: int) -> None:
        (self.accumulator.add_square if self._root else self.accumulator.add)(term, active)

    @contextmanager
    def gathering(self, builder: ir.IRBuilder, lanes: int) -> Iterator[None]:
        """Enclose the narrow steps through a ragged end, whose terms are then added as one step of all the lanes."""
        dtype = self._statement.value.dtype
        (memory := stack_array(builder, dtype, lanes)).store(constant(builder, self._identity, dtype, lanes))
        self._gathered = memory, lanes
        yield
        self._gathered = None
        self._add(memory.load(lanes), lanes)


class LoopNest:
    def __init__(
        self,
        kernel: Kernel,
        axis: Variable | None,
        target: CpuTarget,
        in_tile: bool = False,
        cuts: Mapping[Variable, AxisCut] | None = None,
        is_task: bool = False,
    ) -> None:
        """Plan the loops, with vectors along `axis`.

        `in_tile` says that it is part of a product, which has brought what it stores to into the cache. Of an axis that
        has one of `cuts`, the nest covers one piece.
        """
        cuts, self._terms = cuts or {}, volume(kernel.inner)
        self._lanes = choose_lanes(kernel, axis, target, in_tile)
        banded = in_bands(kernel, axis) if axis else kernel
        kernel, self._resumes = banded, banded is not kernel
        self._kernel, self._axis, cost = kernel, axis, point_cost(kernel)
        self._register = register_lanes(kernel, axis, target)
        self._across = transposing_axis(kernel, axis)
        self._axis_is_inner = axis in kernel.inner
        self._inner = sorted(kernel.inner, key=lambda variable: variable is axis)
        self._outer = sorted(kernel.axes, key=lambda variable: (variable is axis, variable is self._across))
        self._beside: dict[Variable, list[Variable]] = {}
        self._matrices = streamed_matrices(kernel, axis)
        if axis and not self._matrices and (row := next((v for v in reversed(self._outer) if v is not axis), None)):
            # The lanes of an inner axis fix the order of its sum, so they cannot depend on how tasks cut the rows.
            lanes = self._lanes if self._axis_is_inner else min(self._lanes, 2 * self._register)
            rows = cuts[row].longest if row in cuts else row.extent
            count = jammed_rows(kernel, row, rows, axis, ceil_divide(lanes, self._register), target.registers)
            if count > 1:
                self._beside[row], self._lanes = [Variable(row.extent) for _ in range(1, count)], lanes
                self._kernel = kernel = jammed(kernel, row, self._beside[row])
        self._roots = evaluated(kernel.statements)
        self._written = {access.buffer for access in kernel.writes}
        streams = target.is_x86 and not in_tile and not self._across
        self._streamed = streamed(kernel, axis, self._lanes) if axis and streams else set()
        self._rows: set[Buffer] = set()
        if self._across and axis:
            self._crosswise = crosswise(kernel, axis, self._across)
            self._lanes = min(8, *[target.lanes(read.dtype) for read in self._crosswise])
        self._pieces = FormulaPieces(self._lanes, self._register) if is_long(kernel) else None
        self._loops = VectorLoops(
            order=[*self._outer, *self._inner],
            axis=axis,
            lanes=self._lanes,
            register=self._register,
            filler=int(any(isinstance(e, Apply) and varying_cost([e]) > 1 for e in kernel.expressions)),
            is_one_step=bool(axis and not (self._across or in_tile) and is_one_step(kernel, axis, self._lanes, target)),
            cost=cost,
            limits=kernel.dynamic_bounds,
            cuts=cuts,
            beside=self._beside,
            is_task=is_task,
            narrows=not self._across,
        )

    def emit(self, scope: CpuScope) -> None:
        kernel, self._loops = self._kernel, self._loops.entered(scope)
        for step in kernel.steps:
            for target, _, combine in step.statements:
                if target.buffer.role is Role.LOCAL and step.inner_loops and not combine:
                    count = math.prod(self._row_shape)
                    scope.pointers[target.buffer] = scope.scratch.take(target.dtype, count)
                    self._rows.add(target.buffer)
        if self._across:
            self._nested(scope, self._outer[:-2], self._roots, self._written, self._transposing_loops)
        else:
            self._nested(scope, self._outer, self._roots, self._written, self._steps)
        if self._streamed:
            call(scope.builder, "llvm.x86.sse.sfence", ir.VoidType(), [])

    def _nested(
        self,
        scope: CpuScope,
        variables: Sequence[Variable],
        roots: list[Expression],
        changing: set[Buffer],
        body: LoopBody,
        blocks: Mapping[Variable, SumBlocks] | None = None,
        reductions: Sequence[_LaneReduction] = (),
    ) -> None:
        scope = scope.nested()
        if not variables:
            body(scope)
            return
        scope.hoist(roots, changing)

        def inside(scope: CpuScope) -> None:
            self._nested(scope, variables[1:], roots, changing, body, blocks, reductions)

        @contextmanager
        def gathering() -> Iterator[None]:
            with ExitStack() as stack:
                for reduction in reductions:
                    stack.enter_context(reduction.gathering(scope.builder, self._lanes))
                yield

        # Masked registers that have nothing to do cost less than a loop, unless the work is long. They are more code.
        is_wide = (
            variables[0] is self._axis
            and has_rows(self._kernel, variables[0])
            and varying_cost(walk(roots)) <= _WIDE_END
            and not updates_in_place(self._kernel, variables[0])
        )
        end = None if is_wide else NarrowEnd(min(self._lanes, max(self._register, 2)), gathering)
        self._loops.emit(scope, variables[0], inside, (blocks or {}).get(variables[0]), end)

    def _transposing_loops(self, scope: CpuScope) -> None:
        """Walk square blocks, so that the crosswise reads are vector loads and shuffles too."""
        across, axis, size = self._across, self._axis, self._lanes
        assert across is not None and axis is not None
        scope.hoist(self._roots, self._written)
        first, stop = self._loops.bounds(scope, across)
        blocks = {read: stack_array(scope.builder, read.dtype, size * size) for read in self._crosswise}

        def block(scope: CpuScope) -> None:
            rows = intrinsic("smin", stop - start, size)

            def one_by_one() -> None:
                with loop(scope.builder, 0, rows) as row:
                    for read, memory in blocks.items():
                        (memory + row * size).store(scope.bind(across, start + row).evaluate(read).splat(scope.lanes))

            def shuffled() -> None:
                for read, memory in blocks.items():
                    corner, pitch = scope.bind(across, start).place(read), read.offset.terms[axis]
                    last = scope.number(scope.active if scope.live is None else scope.live.count) - 1
                    starts = [corner.offsets + intrinsic("smin", last, lane) * pitch for lane in range(size)]
                    loaded = [replace(corner, offsets=at, stride=1, active=size, live=None).load() for at in starts]
                    for row, vector in enumerate(transposed(loaded)):
                        (memory + row * size).store(vector)

            if scope.lanes < size or not may_reach(across.extent, size):
                one_by_one()
            elif across not in self._kernel.dynamic_bounds and exact_quotient(across.extent, size) is not None:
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

        with self._loops.polled(scope, across, first, stop, size) as start:
            self._loops.emit(scope, axis, block)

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
        statements = [statement for statement in step.statements if statement.combine]
        has_sums = any(s.combine == "add" and s.value.dtype.kind == "f" for s in statements)
        level, length, count = self._blocks() if has_sums else (0, 0, 0)
        reductions = {s.target: self._reduction(scope, s, count) for s in statements}
        for target, reduction in reductions.items() if self._resumes else ():
            reduction.accumulator.resume(scope.evaluate(target))
        roots = evaluated(step.statements)
        changing = {statement.target.buffer for statement in step.statements} | self._rows
        upcoming, strip = self._upcoming(step), self._next_strip()

        def point(scope: CpuScope) -> None:
            for buffer, offset in upcoming:
                prefetch(scope.pointers[buffer] + scope.first(offset), scope.active)
            for buffer, offset in strip:
                prefetch(scope.pointers[buffer] + scope.first(offset), scope.active, level=1)
            self._statements(scope, step, reductions)

        def end_block() -> None:
            for reduction in reductions.values():
                reduction.accumulator.end_block()

        has_blocks = any(reduction.accumulator.in_blocks for reduction in reductions.values())
        blocks = {self._inner[level]: SumBlocks(length, end_block, ends_all=level > 0)} if has_blocks else {}
        self._nested(scope, self._inner, roots, changing, point, blocks, [*reductions.values()])
        for target, reduction in reductions.items():
            assert isinstance(target, Read)
            scope.store(target, reduction.accumulator.result(across_lanes=self._axis_is_inner))

    @choice
    def _blocks(self) -> tuple[int, int, int]:
        """Return which inner loop is cut into a sum's blocks, its iterations in each, and the number of blocks.

        One block is the same as none, so the outermost loop needs no guard.
        """
        trips = [ceil_divide(v.extent, self._lanes if v is self._axis else 1) for v in self._inner]
        if self._axis_is_inner and self._loops.is_one_step:
            trips[-1] = 1
        level, nested_trips = len(trips) - 1, 1
        while level > 0 and nested_trips * trips[level] <= BLOCK:
            level, nested_trips = level - 1, nested_trips * trips[level]
        length = BLOCK // nested_trips
        return level, length, math.prod(trips[:level]) * ceil_divide(trips[level], length) if trips else 0

    @choice
    def _reduction(self, scope: CpuScope, statement: Statement, blocks: int) -> _LaneReduction:
        has_blocks, is_float = may_reach(blocks, 2), statement.value.dtype.char in "fd"
        is_square = statement.combine == "add" and _squared(statement.value) is not None
        fuses_squares = is_square and self._terms >= BLOCK
        if not self._axis_is_inner:
            accumulator = Accumulator(scope, statement, scope.lanes, has_blocks, blocks)
        elif statement.combine in ("maximum", "minimum") and is_float and self._lanes > 1:
            accumulator = Extreme(scope, statement, self._lanes)
        else:
            # The order of a sum must not rest on the work in its terms: constant sizes let some be done in advance.
            lanes = self._lanes if fuses_squares else min(self._lanes, self._register)
            accumulator = Accumulator(scope, statement, lanes, has_blocks, blocks, kept=self._register)
        return _LaneReduction(statement, accumulator, fuses_squares)

    def _upcoming(self, step: Step) -> list[tuple[Buffer, Index]]:
        """Return the reads to prefetch during a step.

        Memory would idle while a row is read again, so the second pass fetches the next row of each array.
        """
        kernel, inner_loops = self._kernel, [other for other in self._kernel.steps if other.inner_loops]
        if not (self._axis_is_inner and kernel.axes and inner_loops[1:2] == [step]):
            return [(read.buffer, read.offset + _BYTES_AHEAD // read.dtype.itemsize) for read in self._matrices]
        row = kernel.axes[-1]
        return [
            (access.buffer, access.offset.substitute({row: Index.of(row) + 1}))
            for access in dict.fromkeys(kernel.reads + kernel.writes)
            if access.buffer.role is not Role.LOCAL and row in access.variables and not access.offset.lookups()
            if self._axis and access.offset.is_contiguous(self._axis) and access not in self._streamed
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
            if read.offset.is_contiguous(axis) and not read.offset.lookups() and self._inner[-1] in read.variables
            if read.variables.isdisjoint([*self._beside, *itertools.chain(*self._beside.values())])
        ]

    def _statements(self, scope: CpuScope, step: Step, reductions: Mapping[Access, _LaneReduction]) -> None:
        for read in self._kernel.reads if step.inner_loops else ():
            if read.buffer in self._rows and any(read in walk([s.value]) for s in step.statements):
                scope.values[read] = self._row_place(scope, read.buffer).load()
        if self._pieces:
            self._pieces.evaluate(scope, step)
        stores: list[tuple[Access, Vector, Vector | None]] = []
        for target, term, combine in step.statements:  # a term is added at once, which frees its registers
            if combine:
                reductions[target].add(scope, across_lanes=self._axis_is_inner)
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
            elif target in self._streamed and scope.active == self._lanes and scope.live is None:
                start = scope.pointers[target.buffer] + scope.first(target.offset)
                stream(start, value.splat(scope.lanes), scope.target)
            else:
                scope.store(target, value)

    @property
    def _row_shape(self) -> list[int]:
        """The shape of a private row: that of the inner loops, with whole steps of lanes innermost."""
        extents = [variable.extent for variable in self._inner]
        return [*extents[:-1], round_up(extents[-1], self._lanes)] if self._axis_is_inner else [*extents, self._lanes]

    def _row_place(self, scope: CpuScope, buffer: Buffer) -> CpuAddress:
        """Return the place in a private row. It needs no mask, which would keep a load waiting for a store."""
        strides = [math.prod(self._row_shape[place + 1 :]) for place in range(len(self._inner))]
        offset = scope.first(Index(0, dict(zip(self._inner, strides))))
        return CpuAddress(scope.pointers[buffer], offset, 1, scope.lanes, scope.active)
