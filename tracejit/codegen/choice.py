"""Chooses the code for each step of a plan. Running, `profile` and `explain` all go through here."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from tracejit.codegen.cpu.kernel import CpuKernel
from tracejit.codegen.cpu.small_loops import SmallLoop, is_small
from tracejit.ir.executable import Code, Compilable, Executable
from tracejit.ir.loops import Kernel
from tracejit.ir.plan import Launch, Loop, Plan
from tracejit.ir.target import CpuTarget, CudaTarget, Target

# timer(launch, codes) runs candidates on the GPU, and returns the time of each that agrees with the first.
Timer = Callable[[Launch, Sequence[Code]], Sequence[float | None]]


def choose_kernels(plan: Plan, target: Target, timer: Timer | None = None, joins_loops: bool = True) -> Executable:
    """Return the plan with its code.

    With a `timer`, large products on the GPU are tuned. With `joins_loops`, a small loop on the CPU is one kernel.
    """
    if isinstance(target, CudaTarget):
        return Executable(plan, target, _cuda_kernels(plan, target, timer))
    return Executable(plan, target, _cpu_kernels(plan, target, joins_loops))


def _cuda_kernels(plan: Plan, target: CudaTarget, timer: Timer | None) -> dict[Kernel | Loop, Compilable]:
    from tracejit.codegen.cuda.kernel import CudaKernel
    from tracejit.codegen.cuda.tuning import tuned

    outermost = {step.kernel for step in plan.launches if isinstance(step, Launch)}
    return {
        kernel: tuned(launch, target, partial(timer, launch), kernel in outermost)
        if timer
        else CudaKernel(launch, target)
        for kernel, launch in plan.distinct_launches().items()
    }


def _cpu_kernels(plan: Plan, target: CpuTarget, joins_loops: bool) -> dict[Kernel | Loop, Compilable]:
    kernels: dict[Kernel | Loop, Compilable] = {}
    pending = deque([*[launch for each in plan.plans() for launch in each.setup], *plan.launches])
    while pending:
        step = pending.popleft()
        if isinstance(step, Launch) and step.kernel not in kernels:
            kernels[step.kernel] = CpuKernel(step, target)
        elif isinstance(step, Loop) and joins_loops and is_small(step):
            kernels[step] = SmallLoop(step, target)
        elif isinstance(step, Loop):
            pending += step.body.launches
    return kernels
