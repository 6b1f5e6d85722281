"""How a reduction is spread over threads.

The order of a sum follows from this layout, so it depends on the kernel alone and never on the card.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from tracejit.codegen.cuda.instructions import WARP
from tracejit.codegen.cuda.lanes import Lanes, in_memory
from tracejit.ir.index import ceil_divide, power_of_two
from tracejit.ir.locality import point_cost
from tracejit.ir.loops import Kernel

_THREADS = 256
_LARGEST_BLOCK = 512  # any more, and a thread is left too few registers
_BUSY_THREADS = 1 << 17
_BUSY_BLOCKS = 256
_LINE_BYTES, _SECTOR_BYTES = 128, 32
_TRIPS = 4  # of wide accesses for each member, which are in flight together. Narrow ones take twice as many
_MOST_UNROLLED = 8  # likewise
_MOST_UNROLLED_COST = 1400
_MOST_REGISTERS = 40  # that wait for loads
_MOST_BATCH_COST = 1000


@dataclass(frozen=True)
class TeamLayout:
    """Blocks of `threads` threads, in teams of `members` that lie `spacing` threads apart."""

    threads: int
    members: int
    spacing: int
    points: int  # one for each team, including those that pad the axis
    columns: int | None  # the points along the axis with that padding, if there is any
    trips: int  # of each member, through an inner loop
    batch: int  # trips whose loads are issued together
    unrolled: bool  # whether a member's elements stay in registers from one inner loop to the next

    @property
    def blocks(self) -> int:
        return ceil_divide(self.points * self.members, self.threads)


def lay_out(kernel: Kernel, lanes: Lanes) -> TeamLayout:
    points = lanes.points(axis for axis in kernel.axes if axis is not kernel.serial)
    length, cost, columns = lanes.points(kernel.inner), lanes.count * point_cost(kernel), None
    width = max(map(lanes.width, in_memory(kernel.reads + kernel.writes)), default=1)
    narrowness = 1 if lanes.count > 1 else 2
    members = power_of_two(ceil_divide(length, _TRIPS * narrowness))
    by_rows = lanes.axis is None or lanes.axis in kernel.inner
    loops = [replace(kernel, steps=(step,)) for step in kernel.steps if step.inner_loops]
    rereads = len(loops) > 1
    if kernel.ordered:
        members = 1
    elif by_rows:
        largest = _LARGEST_BLOCK if rereads or points < _BUSY_BLOCKS else _THREADS
        if rereads:  # with fewer trips, it can be unrolled
            members = max(members, power_of_two(ceil_divide(length, max(_MOST_UNROLLED_COST // cost, 1))))
        members = min(max(members, min(power_of_two(length), 8)), largest)
    else:
        assert lanes.axis is not None
        across = lanes.extent(lanes.axis)
        least = ceil_divide(length, _MOST_UNROLLED * narrowness) if rereads else _BUSY_THREADS // points
        members = _column_members(points, power_of_two(least), members, width, power_of_two(across))
        if across < min(power_of_two(across), _THREADS // members) and members > 1 and across * width < _LINE_BYTES:
            columns = power_of_two(across)  # or a block would take its last few from another row
            points = points // across * columns
    threads = max(members, WARP, min(_THREADS, power_of_two(points * members)))
    if not by_rows and members > 1:
        threads = min(max(threads, members * min(power_of_two(points), _SECTOR_BYTES // width)), _LARGEST_BLOCK)

    trips = ceil_divide(length, members)
    unrolled = trips <= _MOST_UNROLLED * narrowness and trips * cost <= _MOST_UNROLLED_COST
    if kernel.ordered or (lanes.peeled and lanes.axis in kernel.dynamic_bounds):
        unrolled = False
    most = _MOST_UNROLLED * narrowness
    for loop in loops:
        registers = lanes.registers(read for read in in_memory(loop.reads) if read.variables & {*kernel.inner})
        most = min(most, _MOST_REGISTERS // max(registers, 1), _MOST_BATCH_COST // (lanes.count * point_cost(loop)))
    batch = 1 if kernel.ordered else max(power_of_two(most + 1) // 2, 1)
    return TeamLayout(threads, members, 1 if by_rows else threads // members, points, columns, trips, batch, unrolled)


def _column_members(points: int, least: int, most: int, width: int, across: int) -> int:
    """Return the size of a team that sums down a column, whose points are `width` bytes wide and `across` to a row.

    The more members, the fewer columns a block has. Whatever `least` asks, it keeps a cache line of each row if that
    makes enough blocks, and otherwise as little as a sector.
    """
    line, sector = (min(max(size // width, 1), WARP, across) for size in (_LINE_BYTES, _SECTOR_BYTES))
    members = min(most, least, _THREADS // line)
    while members < min(most, _THREADS // sector) and points * members < _BUSY_BLOCKS * _THREADS:
        members *= 2
    if members * sector == _THREADS and members < most and points * members < _BUSY_THREADS:
        return _LARGEST_BLOCK // sector
    return members
