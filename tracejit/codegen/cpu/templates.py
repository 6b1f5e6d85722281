"""Chooses how a CPU kernel is emitted, and tiles those that are not products."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace

from tracejit.codegen.cpu.nest import LoopNest, choose_lanes, transposing_axis
from tracejit.codegen.cpu.product import DirectProductTemplate
from tracejit.codegen.cpu.schemes import choose_scheme, in_phases
from tracejit.codegen.cpu.scope import CpuScope
from tracejit.codegen.cpu.tiling import tile
from tracejit.codegen.cpu.winograd import WinogradTemplate
from tracejit.ir.index import Variable, ceil_divide, volume
from tracejit.ir.locality import contiguous_axis, kernel_work
from tracejit.ir.loops import Kernel, Rewriter
from tracejit.ir.target import CpuTarget

_TASK_WORK = 1 << 16  # scalar additions: below this, waking another core costs more than it saves
_TASKS_PER_THREAD = 8


class LoopTemplate:
    """The emitter of every kernel that is not a product: a task is a run of the parallel axes."""

    def __init__(self, kernel: Kernel, target: CpuTarget, threads: int) -> None:
        axis = contiguous_axis(kernel)
        across = transposing_axis(kernel, axis)
        points, work = volume(kernel.axes), kernel_work(kernel)
        tasks = min(work // _TASK_WORK, _TASKS_PER_THREAD * threads) if threads > 1 else 1
        multiples = {variable: 16 for variable in [across] if variable}
        if axis in kernel.axes:
            multiples[axis] = max(16, choose_lanes(kernel, axis, target))
        order = sorted(kernel.axes, key=lambda variable: (variable is axis, variable is across))
        tiling = tile(order, ceil_divide(points, max(tasks, 1)), multiples)
        tiled = kernel.rewritten(Rewriter(tiling.mapping), axes=tuple(tiling.locals))
        if axis in kernel.axes:
            axis = tiling.local(axis)
        dynamic_bounds = {
            variable: limit for variable, limit in tiled.dynamic_bounds.items() if variable in kernel.inner
        }
        dynamic_bounds |= tiling.dynamic_bounds
        # What is left of each parallel loop that may stop early, from where a task starts.
        self._left = {v: kernel.dynamic_bounds[v] - tiling.start(v) for v in kernel.axes if v in kernel.dynamic_bounds}
        dynamic_bounds |= {local: left for variable, left in self._left.items() if (local := tiling.local(variable))}
        self._nest = LoopNest(replace(tiled, dynamic_bounds=dynamic_bounds), axis, target)
        self.task_axes: list[Variable] = tiling.tiles

    def emit(self, scope: CpuScope) -> None:
        with ExitStack() as conditions:
            for left in self._left.values():
                conditions.enter_context(scope.builder.if_then((scope.first(left) > 0).value))
            self._nest.emit(scope)


def template_for(kernel: Kernel, target: CpuTarget) -> LoopTemplate | DirectProductTemplate | WinogradTemplate:
    """Return the emitter that suits a kernel."""
    if not kernel.product:
        return LoopTemplate(kernel, target, target.threads)
    scheme = choose_scheme(phased := in_phases(kernel), target)
    return WinogradTemplate(phased, scheme, target) if scheme else DirectProductTemplate(kernel, target)
