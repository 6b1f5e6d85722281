"""Chooses how a CPU kernel is emitted, and cuts those that are not products into tasks."""

from __future__ import annotations

from tracejit.codegen.cpu.lanes import choose_lanes, is_one_step, may_reach, transposing_axis
from tracejit.codegen.cpu.loops import AxisCut
from tracejit.codegen.cpu.nest import LoopNest
from tracejit.codegen.cpu.product import DirectProductTemplate
from tracejit.codegen.cpu.schemes import choose_scheme, in_phases
from tracejit.codegen.cpu.scope import CpuScope
from tracejit.codegen.cpu.winograd import WinogradTemplate
from tracejit.ir.index import Variable, ceil_divide, volume
from tracejit.ir.locality import contiguous_axis, point_cost
from tracejit.ir.loops import Kernel
from tracejit.ir.sizes import lowest, maximum, minimum, same
from tracejit.ir.target import CpuTarget

_TASK_WORK = 1 << 16  # scalar additions: below this, waking another core costs more than it saves
_TASKS_PER_THREAD = 8


class LoopTemplate:
    """The emitter of every kernel that is not a product: a task is a box of the parallel axes."""

    def __init__(self, kernel: Kernel, target: CpuTarget, is_task: bool = True) -> None:
        """Plan the loops. Unless it `is_task`, the whole kernel is one part of a larger one's task."""
        axis = contiguous_axis(kernel)
        pieces = _cut(kernel, axis, target) if is_task and target.threads > 1 else []
        self._nest = LoopNest(kernel, axis, target, pieces={each.variable: each for each in pieces}, is_task=is_task)
        self.task_axes = [each.which for each in pieces]

    def emit(self, scope: CpuScope) -> None:
        self._nest.emit(scope)


def _cut(kernel: Kernel, axis: Variable | None, target: CpuTarget) -> list[AxisCut]:
    """Cut the parallel axes into tasks. An axis is cut only if those outside it have too few points.

    All of it is arithmetic, so a kernel with symbolic sizes finds its pieces when it runs.
    """
    across, most = transposing_axis(kernel, axis), _TASKS_PER_THREAD * target.threads
    order = sorted(kernel.axes, key=lambda variable: (variable is axis, variable is across))
    work = volume(kernel.inner) * point_cost(kernel)
    tasks = maximum(minimum(volume(order) * work // _TASK_WORK, most), 1)
    found, outer = [], 1
    for place, variable in enumerate(order):
        if variable is axis and is_one_step(kernel, variable, choose_lanes(kernel, axis, target)):
            break
        unit = max(16, choose_lanes(kernel, axis, target)) if variable is axis else 16 if variable is across else 1
        units = ceil_divide(variable.extent, unit)
        if not same(count := minimum((tasks - 1) // outer + 1, units), 1):
            found.append(AxisCut(variable, Variable(count), unit))
        outer *= units
        if lowest(outer) >= most or not may_reach(unit * volume(order[place + 1 :]) * work, _TASK_WORK):
            break
    return found


def template_for(kernel: Kernel, target: CpuTarget) -> LoopTemplate | DirectProductTemplate | WinogradTemplate:
    """Return the emitter that suits a kernel."""
    if not kernel.product:
        return LoopTemplate(kernel, target)
    scheme = choose_scheme(phased := in_phases(kernel), target)
    return WinogradTemplate(phased, scheme, target) if scheme else DirectProductTemplate(kernel, target)
