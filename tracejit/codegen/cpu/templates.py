"""Chooses how a CPU kernel is emitted."""

from __future__ import annotations

from tracejit.codegen.cpu.chain import CpuChainTemplate
from tracejit.codegen.cpu.nest import LoopNest
from tracejit.codegen.cpu.product import DirectProductTemplate
from tracejit.codegen.cpu.routine import RoutineTemplate
from tracejit.codegen.cpu.schemes import choose_scheme, in_phases
from tracejit.codegen.cpu.scope import CpuScope
from tracejit.codegen.cpu.tasks import TaskBoxes
from tracejit.codegen.cpu.winograd import WinogradTemplate
from tracejit.ir.locality import contiguous_axis
from tracejit.ir.loops import Kernel
from tracejit.ir.routines import RoutineKernel
from tracejit.ir.target import CpuTarget


class LoopTemplate:
    """The emitter of every kernel that is not a product: a task is a box of the parallel axes."""

    def __init__(self, kernel: Kernel, target: CpuTarget, is_task: bool = True) -> None:
        """Plan the loops. Unless it `is_task`, the whole kernel is one part of a larger one's task."""
        axis = contiguous_axis(kernel)
        self._boxes = TaskBoxes(kernel, axis, target, target.threads if is_task else 1)
        self._nest = LoopNest(kernel, axis, target, cuts=self._boxes.cuts, is_task=is_task)
        self.task_axes = [self._boxes.task]

    def emit(self, scope: CpuScope) -> None:
        self._nest.emit(self._boxes.entered(scope))


def template_for(
    kernel: Kernel, target: CpuTarget
) -> RoutineTemplate | LoopTemplate | CpuChainTemplate | DirectProductTemplate | WinogradTemplate:
    """Return the emitter that suits a kernel."""
    if isinstance(kernel, RoutineKernel):
        return RoutineTemplate(kernel)
    if kernel.chain:
        return CpuChainTemplate(kernel, target)
    if not kernel.product:
        return LoopTemplate(kernel, target)
    scheme = choose_scheme(phased := in_phases(kernel), target)
    return WinogradTemplate(phased, scheme, target) if scheme else DirectProductTemplate(kernel, target)
