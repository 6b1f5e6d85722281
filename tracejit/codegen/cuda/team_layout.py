"""How a reduction is spread over threads.

The order of a sum follows from this layout, so it depends on the kernel alone and never on the card.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from tracejit.codegen.cuda.instructions import WARP
from tracejit.codegen.cuda.lanes import Lanes, in_memory, rounds_in_order
from tracejit.ir.assumptions import choice
from tracejit.ir.index import ceil_divide, power_of_two
from tracejit.ir.locality import varying_cost
from tracejit.ir.loops import Kernel
from tracejit.ir.size_classes import estimate
from tracejit.ir.sizes import Size, maximum, minimum

_THREADS = 256
_LARGEST_BLOCK = 512  # any more, and a thread is left too few registers
_BUSY_THREADS = 1 << 17
_BUSY_BLOCKS = 256
_FEWEST_MEMBERS = 8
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
    trips: int  # of each member, through an inner loop. If it is `unrolled`, a constant that is no fewer
    batch: int  # trips whose loads are issued together
    last_batch: int  # likewise, after the whole batches of a symbolic length
    unrolled: bool  # whether a member's elements stay in registers from one inner loop to the next

    @property
    def blocks(self) -> int:
        return ceil_divide(self.points * self.members, self.threads)


def lay_out(kernel: Kernel, lanes: Lanes) -> TeamLayout:
    points = lanes.points(axis for axis in kernel.axes if axis is not kernel.serial)
    length, cost = lanes.points(kernel.inner), lanes.count * varying_cost(kernel.expressions)
    narrowness = 1 if lanes.count > 1 else 2
    by_rows = lanes.axis is None or lanes.axis in kernel.inner
    loops = [replace(kernel, steps=(step,)) for step in kernel.steps if step.inner_loops]
    rereads, usual = len(loops) > 1, _TRIPS * narrowness
    if kernel.ordered or by_rows:
        # With fewer trips, a row that is read again can be unrolled.
        each = min(usual, max(_MOST_UNROLLED_COST // cost, 1)) if rereads else usual
        members, columns = 1 if kernel.ordered else _row_members(kernel, points, length, each, rereads), None
        threads = _threads_for(points, members)
    else:
        threads, members, points, columns = _column_teams(kernel, lanes, points, narrowness, rereads)

    trips, longest = ceil_divide(length, members), min(_MOST_UNROLLED * narrowness, _MOST_UNROLLED_COST // cost)
    if kernel.ordered or (lanes.peeled and lanes.axis in kernel.dynamic_bounds):
        unrolled = False
    elif type(trips) is not Size:
        unrolled = trips <= longest
    elif unrolled := rereads and trips <= longest:
        trips = usual if usual < longest and trips <= usual else longest  # those past the end are masked
    most = _MOST_UNROLLED * narrowness
    for loop in loops:
        registers = lanes.registers(read for read in in_memory(loop.reads) if read.variables & {*kernel.inner})
        most = min(
            most,
            _MOST_REGISTERS // max(registers, 1),
            _MOST_BATCH_COST // (lanes.count * varying_cost(loop.expressions)),
        )
    batch = 1 if kernel.ordered else max(power_of_two(most + 1) // 2, 1)
    spacing = 1 if by_rows else threads // members
    return TeamLayout(threads, members, spacing, points, columns, trips, batch, min(batch, usual), unrolled)


def _threads_for(points: int, members: int) -> int:
    """Return the size of a block, where that has no bearing on the order of a sum."""
    return max(members, WARP, _THREADS if type(points) is Size else min(_THREADS, power_of_two(points * members)))


@choice
def _row_members(kernel: Kernel, points: int, length: int, trips: int, rereads: bool) -> int:
    """Return the size of a team that sums along a row, in about so many trips."""
    # Members that have no term change no sum, so a symbolic row need not tell the shortest lengths apart.
    fewest = _FEWEST_MEMBERS if type(length) is Size else min(length, _FEWEST_MEMBERS)
    wanted = maximum(ceil_divide(length, trips), fewest)
    if type(length) is Size and not rounds_in_order(kernel):  # any team gives the same bits, so a few classes serve
        is_alone = type(points) is not Size and points < _BUSY_BLOCKS
        return _THREADS if is_alone else max(estimate(wanted, most=_THREADS), _FEWEST_MEMBERS)
    is_large = (rereads or points < _BUSY_BLOCKS) if type(points) is not Size or wanted > _THREADS else False
    return power_of_two(minimum(wanted, _LARGEST_BLOCK if is_large else _THREADS))


@choice
def _column_teams(
    kernel: Kernel, lanes: Lanes, points: int, narrowness: int, rereads: bool
) -> tuple[int, int, int, int | None]:
    """Return the `threads`, `members`, `points` and `columns` of teams that sum down columns.

    The more members, the fewer columns a block has. It keeps a cache line of each row if that makes enough blocks, and
    otherwise as little as a sector.
    """
    assert lanes.axis is not None
    length, across, columns = lanes.points(kernel.inner), lanes.extent(lanes.axis), None
    width = max(map(lanes.width, in_memory(kernel.reads + kernel.writes)), default=1)
    line = power_of_two(minimum(across, max(_LINE_BYTES // width, 1), WARP))
    sector, most = min(max(_SECTOR_BYTES // width, 1), line), ceil_divide(length, _TRIPS * narrowness)
    least = ceil_divide(length, _MOST_UNROLLED * narrowness) if rereads else _BUSY_THREADS // points
    filling = minimum(_THREADS // sector, ceil_divide(_BUSY_BLOCKS * _THREADS, points))
    members = power_of_two(minimum(most, maximum(minimum(least, _THREADS // line), filling)))
    if members * sector == _THREADS and members < most and points * members < _BUSY_THREADS:
        members = _LARGEST_BLOCK // sector
    if members == 1:
        return _threads_for(points, 1), 1, points, None
    if across * width < _LINE_BYTES and across < min(power_of_two(across), _THREADS // members):
        columns = power_of_two(across)  # or a block would take its last few from another row
        points = points // across * columns
    teams = power_of_two(minimum(points, max(_THREADS // members, _SECTOR_BYTES // width)))
    return min(max(members * teams, WARP), _LARGEST_BLOCK), members, points, columns
