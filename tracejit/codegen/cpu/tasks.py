"""Cuts the parallel axes of a loop nest into tasks. It is all arithmetic, so symbolic sizes need no guard."""

from __future__ import annotations

import math
from typing import NamedTuple

from tracejit.codegen.cpu.lanes import choose_lanes, is_one_step, may_reach, transposing_axis
from tracejit.codegen.cpu.scope import CpuScope
from tracejit.codegen.sizes import sizes_from_here
from tracejit.codegen.vectors import StackSlot, Vector, intrinsic
from tracejit.ir.index import Variable, ceil_divide, volume
from tracejit.ir.locality import point_cost
from tracejit.ir.loops import Kernel
from tracejit.ir.sizes import Size, lowest, maximum, minimum, same
from tracejit.ir.target import CpuTarget

_TASK_WORK = 1 << 16  # scalar additions: below this, waking another core costs more than it saves
_TASKS_PER_THREAD = 8


class AxisCut(NamedTuple):
    """A cut of an axis into pieces that are as even as whole `unit`s allow. A task's is from `start` to `stop`."""

    extent: int
    pieces: int
    unit: int
    start: Variable
    stop: Variable

    @property
    def longest(self) -> int:
        return minimum(ceil_divide(ceil_divide(self.extent, self.unit), self.pieces) * self.unit, self.extent)

    def end(self, scope: CpuScope, piece: Vector) -> Vector:
        """Return where the pieces before this one end."""
        end = scope.quotient(piece * ceil_divide(self.extent, self.unit), self.pieces) * self.unit
        return end if self.unit == 1 else intrinsic("smin", end, self.extent)


class TaskBoxes:
    """The tasks of a kernel, each a box of its parallel axes. An axis is cut only if those outside it are too short."""

    def __init__(self, kernel: Kernel, axis: Variable | None, target: CpuTarget, threads: int) -> None:
        self.cuts: dict[Variable, AxisCut] = {}
        across, most = transposing_axis(kernel, axis), _TASKS_PER_THREAD * threads if threads > 1 else 1
        order = sorted(kernel.axes, key=lambda variable: (variable is axis, variable is across))
        work, outer = volume(kernel.inner) * point_cost(kernel), 1
        self._wanted = maximum(minimum(volume(order) * work // _TASK_WORK, most), 1) if most > 1 else 1
        for place, variable in enumerate(order if not same(self._wanted, 1) else ()):
            lanes = choose_lanes(kernel, axis, target) if variable is axis else 1
            if variable is axis and is_one_step(kernel, variable, lanes, target):
                break
            unit = max(16, lanes) if variable in (axis, across) else 1
            units = ceil_divide(variable.extent, unit)
            if not same(pieces := minimum((self._wanted - 1) // outer + 1, units), 1):
                ends = Variable(variable.extent + 1), Variable(variable.extent + 1)
                self.cuts[variable] = AxisCut(variable.extent, pieces, unit, *ends)
            outer *= units
            if lowest(outer) >= most or not may_reach(unit * volume(order[place + 1 :]) * work, _TASK_WORK):
                break
        self.task = Variable(math.prod(cut.pieces for cut in self.cuts.values()))

    def entered(self, scope: CpuScope) -> CpuScope:
        """Return the scope with the ends of the task's box. A small launch is spared the divisions that give them."""
        if type(self._wanted) is not Size or not self.cuts:
            ends = self._ends(scope)
        else:
            whole = {end: x for cut in self.cuts.values() for end, x in ((cut.start, 0), (cut.stop, cut.extent))}
            slots = {end: StackSlot(scope.number(x)) for end, x in whole.items()}
            with scope.builder.if_then((scope.number(self._wanted) > 1).value), sizes_from_here(scope.builder):
                for end, value in self._ends(scope).items():
                    slots[end].set(value)
            ends = {end: slot.get() for end, slot in slots.items()}
        for end, value in ends.items():
            scope = scope.bind(end, value)
        return scope

    def _ends(self, scope: CpuScope) -> dict[Variable, Vector]:
        pieces = {Variable(cut.pieces): cut for cut in self.cuts.values()}
        counters = scope.enter([*pieces], scope.counters[self.task]).counters if pieces else {}
        return {
            end: cut.end(scope, counters[piece] + step)
            for piece, cut in pieces.items()
            for step, end in enumerate([cut.start, cut.stop])
        }
