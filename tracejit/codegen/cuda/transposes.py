"""The template for maps that read across the axis they write along: a tile is turned in shared memory."""

from __future__ import annotations

from tracejit.codegen.cuda.instructions import WARP, barrier
from tracejit.codegen.cuda.scope import CudaScope
from tracejit.codegen.vectors import Vector, intrinsic
from tracejit.ir.index import Variable, ceil_divide, volume
from tracejit.ir.loops import Kernel, Read

_LINES = 8  # of a tile at a time
_PITCH = WARP + 1  # so that a column of the tile lies in 32 different banks
_SHORTEST_SIDE = 16
_MOST_TILES = 4


def _crosswise(kernel: Kernel, along: Variable, across: Variable) -> list[Read]:
    reads = [read for read in kernel.reads if isinstance(read, Read) and not read.offset.lookups()]
    return [r for r in reads if r.offset.stride(across) == 1 and abs(r.offset.stride(along) or 0) > 1][:_MOST_TILES]


def transposed_axes(kernel: Kernel) -> tuple[Variable, Variable] | None:
    """Return the axis that the kernel writes along and one that it reads along, if they differ."""
    axes = (
        []
        if kernel.inner or kernel.ordered or kernel.dynamic_bounds
        else [v for v in kernel.axes if v.extent >= _SHORTEST_SIDE]
    )
    written = [axis for axis in axes if kernel.writes[0].offset.stride(axis) == 1]
    return next(((along, across) for along in written for across in axes if _crosswise(kernel, along, across)), None)


class TransposeTemplate:
    threads = WARP * _LINES

    def __init__(self, kernel: Kernel, along: Variable, across: Variable) -> None:
        self._kernel, self._along, self._across = kernel, along, across
        self._axes = [*[axis for axis in kernel.axes if axis not in (along, across)], across, along]
        self.blocks = volume(self._axes[:-2]) * ceil_divide(along.extent, WARP) * ceil_divide(across.extent, WARP)

    def emit(self, scope: CudaScope) -> None:
        along, across = self._along, self._across
        scope = scope.enter(self._axes, scope.block, {along: WARP, across: WARP})
        lane, lines = scope.thread & WARP - 1, [(scope.thread >> 5) + line for line in range(0, WARP, _LINES)]
        tiles = {read: scope.shared.take(read.dtype, WARP * _PITCH) for read in _crosswise(self._kernel, along, across)}

        def at(steps: dict[Variable, Vector]) -> tuple[CudaScope, Vector]:
            """Return a point of the tile, clamped into the array, and whether it was inside."""
            inside, (first, second) = scope, [scope.counters[axis] + step for axis, step in steps.items()]
            for axis, counter in zip(steps, (first, second)):
                inside = inside.bind(axis, intrinsic("smin", counter, axis.extent - 1))
            return inside, (first < along.extent) & (second < across.extent)

        for line in lines:
            inside, _ = at({along: line, across: lane})
            for read, tile in tiles.items():
                (tile + (line * _PITCH + lane)).store(inside.evaluate(read))
        barrier(scope.builder)
        for line in lines:
            inside, valid = at({along: lane, across: line})
            inside.values.update({read: (tile + (lane * _PITCH + line)).load() for read, tile in tiles.items()})
            inside.store_if(valid, [(s, inside.evaluate(s.value)) for s in self._kernel.statements])
