"""The template for maps that read across the axis they write along: a tile is turned in shared memory."""

from __future__ import annotations

from tracejit.codegen.cuda.instructions import WARP, barrier
from tracejit.codegen.cuda.scope import CudaScope, both
from tracejit.codegen.cuda.sizes import is_ragged
from tracejit.codegen.vectors import Vector, intrinsic
from tracejit.ir.assumptions import choice
from tracejit.ir.expressions import Read
from tracejit.ir.index import Variable, ceil_divide, volume
from tracejit.ir.locality import point_cost
from tracejit.ir.loops import Kernel

_THREADS = 256
_BUSY_BLOCKS = 512
_MOST_COST = 24
_SHORTEST_SIDE = 16
_MOST_TILES = 4


def _crosswise(kernel: Kernel, along: Variable, across: Variable) -> list[Read]:
    reads = [read for read in kernel.reads if isinstance(read, Read) and not read.offset.lookups()]
    return [r for r in reads if r.offset.stride(across) == 1 and abs(r.offset.stride(along) or 0) > 1][:_MOST_TILES]


@choice
def transposed_axes(kernel: Kernel) -> tuple[Variable, Variable] | None:
    """Return the axis that the kernel writes along and one that it reads along, if they differ."""
    axes = () if kernel.inner or kernel.ordered or kernel.dynamic_bounds else kernel.axes
    written = [axis for axis in axes if kernel.writes[0].offset.stride(axis) == 1]
    pairs = [(along, across) for along in written for across in axes if _crosswise(kernel, along, across)]
    return next((pair for pair in pairs if all(axis.extent >= _SHORTEST_SIDE for axis in pair)), None)


class TransposeTemplate:
    threads = _THREADS

    def __init__(self, kernel: Kernel, along: Variable, across: Variable) -> None:
        self._kernel, self._along, self._across = kernel, along, across
        self._reads = _crosswise(kernel, along, across)
        self._axes = [*[axis for axis in kernel.axes if axis not in (along, across)], across, along]
        self._side = self._choose_side()
        self.blocks = self._tiles(self._side)

    @choice
    def _choose_side(self) -> int:
        """Return a tile's side. A larger one has more loads in flight, but pads more and makes fewer blocks."""
        is_light = sum(read.dtype.itemsize for read in self._reads) <= 8 and point_cost(self._kernel) <= _MOST_COST
        large = self._tiles(2 * WARP)
        return 2 * WARP if is_light and large >= _BUSY_BLOCKS and 3 * large <= self._tiles(WARP) else WARP

    def _tiles(self, side: int) -> int:
        return volume(self._axes[:-2]) * ceil_divide(self._along.extent, side) * ceil_divide(self._across.extent, side)

    def emit(self, scope: CudaScope) -> None:
        along, across, side = self._along, self._across, self._side
        scope = scope.enter(self._axes, scope.block, {along: side, across: side})
        lane, first = scope.thread & side - 1, scope.thread >> side.bit_length() - 1
        lines = [first + line for line in range(0, side, _THREADS // side)]
        pitch = side + 1  # so that a column of the tile is spread over the banks
        tiles = {read: scope.shared.take(read.dtype, side * pitch) for read in self._reads}

        def at(steps: dict[Variable, Vector]) -> tuple[CudaScope, Vector | None]:
            """Return a point of the tile, clamped into the array, and whether it was inside."""
            inside, valid = scope, None
            for axis, step in steps.items():
                counter = scope.counters[axis] + step
                if is_ragged(axis.extent, side):
                    valid, counter = both(valid, counter < axis.extent), intrinsic("smin", counter, axis.extent - 1)
                inside = inside.bind(axis, counter)
            return inside, valid

        for line in lines:
            inside, _ = at({along: line, across: lane})
            for read, tile in tiles.items():
                (tile + (line * pitch + lane)).store(inside.evaluate(read))
        barrier(scope.builder)
        results = []
        for line in lines:
            inside, valid = at({along: lane, across: line})
            inside.values.update({read: (tile + (lane * pitch + line)).load() for read, tile in tiles.items()})
            results.append((inside, valid, [(s, inside.evaluate(s.value)) for s in self._kernel.statements]))
        for inside, valid, stores in results:
            inside.store_if(valid, stores)
