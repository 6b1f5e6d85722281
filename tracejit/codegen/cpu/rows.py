"""Rearranges a task's reduction so that it works on a few rows at a time: neither one, nor many."""

from __future__ import annotations

from dataclasses import replace

from tracejit.codegen.accumulators import BLOCK
from tracejit.codegen.cpu.lanes import may_reach
from tracejit.ir.assumptions import choice
from tracejit.ir.expressions import TRUE, Access, Buffer, Read, Rewriter, Role, accesses, literal, select, within
from tracejit.ir.graph import ArrayType
from tracejit.ir.index import ZERO, Index, Variable, ceil_divide, volume
from tracejit.ir.locality import point_cost
from tracejit.ir.loops import Kernel, Statement, Step
from tracejit.ir.ops import identity
from tracejit.ir.sizes import Size, same

_LEAST_TERMS = 8
_MOST_COST = 24  # additions; a longer term keeps the processor busy by itself
_MOST_ROWS = 5
_MANY_ROWS = 8  # enough for those that a last group repeats to cost little
_BAND = 4  # rows
_FAR_BYTES = 8 << 10
_UNCACHED_BYTES = 32 << 20


def streamed_matrices(kernel: Kernel, axis: Variable | None) -> list[Access]:
    """Return the reads that a matrix times a vector sweeps once, from end to end, if they outgrow the caches.

    Memory delivers one stream faster than several rows side by side, and faster still if it is prefetched.
    """
    points = volume(kernel.axes + kernel.inner)
    if axis and kernel.sequential and same(volume(kernel.inner), 1):  # a vector times a matrix, in bands of one row
        return [read for read in kernel.reads if read.offset.is_contiguous(axis) and kernel.axes[-2] in read.variables]
    if len(kernel.axes) != 1 or kernel.inner != (axis,) or type(points) is Size:
        return []
    (row,), (along,) = kernel.axes, kernel.inner
    if sum(step.inner_loops for step in kernel.steps) > 1 or all(read.variables != {along} for read in kernel.reads):
        return []
    whole = Index(0, {row: along.extent, along: 1})
    return [read for read in kernel.reads if read.offset == whole and points * read.dtype.itemsize >= _UNCACHED_BYTES]


@choice
def jammed_rows(kernel: Kernel, row: Variable, rows: int, axis: Variable, registers: int, target_registers: int) -> int:
    """Return how many of a task's `rows` to run at once, if each running value takes `registers`."""
    inner_loops = [step for step in kernel.steps if step.inner_loops]
    if (
        len(inner_loops) != 1
        or kernel.ordered
        or not may_reach(volume(kernel.inner), _LEAST_TERMS)
        or point_cost(kernel) > _MOST_COST
    ):
        return 1
    statements = inner_loops[0].statements
    if not all(s.combine for s in statements) or any(
        row in limit.variables for limit in kernel.dynamic_bounds.values()
    ):
        return 1
    reads = [read for read in accesses(s.value for s in statements) if not read.variables.isdisjoint(kernel.inner)]
    if not any(axis in read.variables and row not in read.variables for read in reads):
        return 1
    most = max(1, min(_MOST_ROWS, target_registers * 3 // 4 // (registers * len(statements))))
    if type(rows) is Size:
        return most if row.extent >= _MANY_ROWS else min(most, 2)
    return min(range(1, most + 1), key=lambda count: ceil_divide(rows, count) * (count + 1))


def jammed(kernel: Kernel, row: Variable, others: list[Variable]) -> Kernel:
    """Return the kernel with several rows unrolled and jammed together.

    Each step also does its work for `others` in place of `row`, so that what they all read is loaded once.

    This is the register tile of a product, for any term: distances, or a matrix times a vector.
    A step stores nothing until it has read everything, so it is harmless for two of them to be the same row.
    """
    copies = [kernel, *[kernel.rewritten(_renaming(row, other)) for other in others]]
    steps = [
        Step(step.inner_loops, tuple(statement for copy in copies for statement in copy.steps[number].statements))
        for number, step in enumerate(kernel.steps)
    ]
    return replace(kernel, steps=tuple(steps))


def in_bands(kernel: Kernel, axis: Variable) -> Kernel:
    """Reduce long rows into their target a band at a time, since many distant streams defeat the caches.

    The bands are a new axis, the innermost but for `axis`, which has to run in order. The first step gives the values
    from which the reductions resume, so the terms are combined one after another. That is the order of a sum of at most
    `BLOCK` terms without bands too, and a `sequential` kernel always has them.
    """
    if (height := _band_height(kernel, axis)) is None:
        return kernel
    (down,) = kernel.inner
    band, row = Variable(ceil_divide(down.extent, height)), Variable(height)
    start = Index.of(band) * height
    rewrite, starts, inner_loop, ends = Rewriter({down: start + Index.of(row)}), [], [], []
    for target, value, combine in kernel.statements:
        part = Read(Buffer(ArrayType((1,), target.dtype), Role.LOCAL), ZERO, TRUE)
        nothing = literal(identity(combine or "", target.dtype), target.dtype)
        starts.append(Statement(part, select(within(Index.of(band), 1), nothing, target)))
        inner_loop.append(Statement(part, rewrite(value), combine))
        ends.append(Statement(target, part))
    dynamic_bounds = {variable: limit for variable, limit in kernel.dynamic_bounds.items() if variable is not down}
    limit = kernel.dynamic_bounds.get(down, Index(down.extent))
    dynamic_bounds[row] = limit - start
    if height == 1:  # no address depends on `row`, so its bound would not keep the reads within the matrix
        dynamic_bounds[band] = limit
    axes = (*[variable for variable in kernel.axes if variable is not axis], band, axis)
    steps = Step(False, tuple(starts)), Step(True, tuple(inner_loop)), Step(False, tuple(ends))
    return Kernel(axes, (row,), steps, dynamic_bounds=dynamic_bounds, sequential=kernel.sequential)


def _band_height(kernel: Kernel, axis: Variable) -> int | None:
    """Return how many rows a band has, or None if there are to be no bands. One is best for memory, more for caches."""
    if len(kernel.steps) != 1 or len(kernel.inner) != 1 or kernel.ordered or axis in kernel.inner:
        return None
    (down,), read = kernel.inner, {access.buffer for access in kernel.reads}
    if kernel.sequential:
        if any(_is_uncached(x) for x in kernel.reads if {down, axis} <= x.variables):
            return 1
        return BLOCK // 2 if _has_far_rows(kernel, down, axis) else BLOCK
    if type(down.extent) is Size or not 2 * _BAND <= down.extent <= BLOCK:
        return None
    if not all(s.combine and s.target.buffer not in read and s.target.dtype.char in "fd" for s in kernel.statements):
        return None
    # Where a limit may exceed the extent, the last band could overrun it.
    if (down in kernel.dynamic_bounds and down.extent % _BAND) or not _has_far_rows(kernel, down, axis):
        return None
    return _BAND


def _is_uncached(matrix: Access) -> bool:
    """Return whether a matrix is likely to come from memory. Weights are made narrow because they do."""
    size = volume(matrix.variables) * matrix.dtype.itemsize
    return matrix.dtype.itemsize < 4 or (type(size) is not Size and size >= _UNCACHED_BYTES)


@choice
def _has_far_rows(kernel: Kernel, down: Variable, axis: Variable) -> bool:
    along = [read for read in kernel.reads if read.offset.is_contiguous(axis)]
    return any(abs(read.offset.stride(down) or 0) * read.dtype.itemsize >= _FAR_BYTES for read in along)


def _renaming(row: Variable, other: Variable) -> Rewriter:
    private: dict[Buffer, Buffer] = {}

    def own(read: Read) -> Read:
        if read.buffer.role is not Role.LOCAL:
            return read
        return Read(private.setdefault(read.buffer, replace(read.buffer)), read.index, read.mask)

    return Rewriter({row: Index.of(other)}, own)
