"""Moves sums down the columns of a matrix into a kernel that works along its rows, so that the two read it once.

The gradient of a layer norm is such a pair. Each team takes a few rows in turn, and adds them into a row of partial
sums. The kernel that summed the columns is left with those to add up.
"""

from __future__ import annotations

from dataclasses import replace

from tracejit.ir.expressions import TRUE, Apply, Buffer, Read, Rewriter, Role, accesses, within
from tracejit.ir.graph import ArrayType
from tracejit.ir.index import Index, Variable, ceil_divide, position
from tracejit.ir.locality import contiguous_axis
from tracejit.ir.loops import Kernel, Statement, Step
from tracejit.ir.size_classes import all_at_least
from tracejit.ir.sizes import exact_quotient, maximum, minimum
from tracejit.ir.target import Parallelism
from tracejit.passes.kernels.sweeps import conflict

_REACH = 16  # kernels between the two
_PARTIAL_SUMS = 1 << 20  # of each statement: enough to fill a large GPU, and few enough to stay in its cache
_FEWEST_ROWS, _MOST_ROWS = 4, 128  # of a part. They are added one after another, so the error grows with their number
_SHORTEST_ROW, _LONGEST_ROW = 128, 1 << 13  # whose sums fit in registers
_MOST_SUMS = 3


def join_column_sums(kernels: list[Kernel], parallelism: Parallelism) -> list[Kernel]:
    """Return the kernels with the column sums moved. They must be flat."""
    kernels = list(kernels)
    for guest in [kernel for kernel in kernels if parallelism.teams and _sums_columns(kernel)]:
        place = kernels.index(guest)
        for other in range(max(place - _REACH, 0), min(place + _REACH, len(kernels))):
            if other < place:
                summed = {read.buffer for read in accesses(s.value for s in guest.steps[0].statements)}
                may_move = all(summed.isdisjoint(_written(kernel)) for kernel in kernels[other + 1 : place])
            else:
                may_move = not any(conflict(guest, kernel) for kernel in kernels[place + 1 : other + 1])
            if may_move and (joined := _joined(kernels[other], guest)):
                kernels[other], kernels[place] = joined
                kernels.insert(max(other, place), kernels.pop(place))
                break
    return kernels


def _written(kernel: Kernel) -> set[Buffer]:
    return {access.buffer for access in kernel.writes}


def _is_matrix_loop(kernel: Kernel) -> bool:
    is_plain = not (kernel.product or kernel.chain or kernel.ordered or kernel.dynamic_bounds)
    return is_plain and len(kernel.axes) == len(kernel.inner) == 1


def _sums_columns(kernel: Kernel) -> bool:
    if not _is_matrix_loop(kernel) or any(step.inner_loops for step in kernel.steps[1:]):
        return False
    (column,), (row,), sums = kernel.axes, kernel.inner, kernel.steps[0].statements
    is_large = row.extent * column.extent, _FEWEST_ROWS * _PARTIAL_SUMS
    return (
        len(sums) <= _MOST_SUMS
        and all(statement.combine == "add" for statement in sums)
        and all_at_least(is_large, (column.extent, _SHORTEST_ROW), (_LONGEST_ROW, column.extent))
        and contiguous_axis(kernel) is column
    )


def _joined(host: Kernel, guest: Kernel) -> tuple[Kernel, Kernel] | None:
    """Return the host with the guest's partial sums, and what is left of the guest, if they share a matrix."""
    if not _is_matrix_loop(host):
        return None
    (row,), (column,), (own_column,), (own_row,) = host.axes, host.inner, guest.axes, guest.inner
    if (row.extent, column.extent) != (own_row.extent, own_column.extent) or contiguous_axis(host) is not column:
        return None
    sums = guest.steps[0].statements
    rename = Rewriter({own_row: Index.of(row), own_column: Index.of(column)})
    reads = accesses(terms := [rename(statement.value) for statement in sums])
    shared = {*host.reads, *host.writes}
    if not any(read in shared and read.variables == {row, column} for read in reads):
        return None
    # A point may read only what it wrote itself.
    after = 0
    for number, step in enumerate(host.steps, 1):
        for target in (
            statement.target for statement in step.statements if statement.target.buffer.role is not Role.LOCAL
        ):
            if found := {read for read in reads if read.buffer is target.buffer}:
                if found != {target}:
                    return None
                after = number

    rows = maximum(minimum(ceil_divide(row.extent * column.extent, _PARTIAL_SUMS), _MOST_ROWS), _FEWEST_ROWS)
    part_row, part = Variable(rows), Variable(ceil_divide(row.extent, rows))
    adding, merging = [], []
    for statement, term in zip(sums, terms):
        partial = Buffer(ArrayType((part.extent * column.extent,), term.dtype), strides=(1,))
        so_far = Read(partial, position((part, column)), within(Index.of(part_row) - 1, rows))
        adding.append(Statement(Read(partial, so_far.index, TRUE), Apply("add", term.dtype, (so_far, term))))
        merging.append(statement._replace(value=Read(partial, position((part, own_column)), TRUE)))
    steps = (*host.steps[:after], Step(True, tuple(adding)), *host.steps[after:])
    summing, finishing = guest.stages or (guest.sources, guest.sources)
    start = Index.of(part) * rows
    host = replace(host, steps=steps, sources=(*dict.fromkeys(host.sources + summing),)).rewritten(
        Rewriter({row: start + Index.of(part_row)}),
        axes=(part, part_row),
        serial=part_row,
        dynamic_bounds={part_row: start * -1 + row.extent} if exact_quotient(row.extent, rows) is None else {},
    )
    steps = Step(True, tuple(merging)), *guest.steps[1:]
    return host, replace(guest, inner=(part,), steps=steps, sources=finishing, stages=())
