"""Builds a program that runs from a traced graph: plans it, generates its kernels and loads them."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tracejit import config
from tracejit.codegen.cpu.kernel import CpuKernel, NumbaKernel
from tracejit.codegen.cpu.machine import host_target
from tracejit.codegen.cpu.scheduler import Scheduler
from tracejit.codegen.cpu.small_loops import SmallLoop, is_small
from tracejit.codegen.cuda.kernel import tuned
from tracejit.ir.interpret import interpret
from tracejit.ir.loops import Kernel
from tracejit.ir.plan import Boundary, Launch, Loop, Plan
from tracejit.ir.target import CpuTarget, CudaTarget, Target
from tracejit.passes.order import make_plan, optimize
from tracejit.runtime import progress
from tracejit.runtime.copies import store_changes
from tracejit.runtime.cuda.arrays import to_gpu
from tracejit.runtime.cuda.driver import gpu
from tracejit.runtime.cuda.launch import LoadedCubin, time_kernel
from tracejit.runtime.cuda.program import CudaProgram
from tracejit.runtime.loader import Counts, LoadedCode, load, load_all
from tracejit.runtime.memory import allocator
from tracejit.runtime.pairs import with_complex_arrays
from tracejit.runtime.pool import thread_pool
from tracejit.runtime.program import Program
from tracejit.runtime.steps import Observer

Runner = Callable[..., list[Any]]  # of a graph: it takes the inputs, writes to some, and returns the results

# One thread traces or compiles at a time. A fork waits for it, or the child would inherit LLVM's locks held.
compiling = threading.RLock()
os.register_at_fork(before=compiling.acquire, after_in_parent=compiling.release, after_in_child=compiling.release)


@contextmanager
def working_on(name: str) -> Iterator[None]:
    """Around the tracing and building of the function of this name."""
    with compiling, config.few_collections(), progress.showing(name):
        yield


class Placement(NamedTuple):
    """Where and how a program runs."""

    device: str = "cpu"
    precision: str = "default"
    keeps_results: bool = False  # on the device, because some input lives there


def build(
    boundary: Boundary,
    placement: Placement,
    counts: Counts,
    observer_for: Callable[[Plan, Target], Observer] | None = None,
) -> Runner:
    progress.report("planning")
    target = gpu().target if placement.device == "cuda" else host_target()
    plan = make_plan(optimize(boundary), target, placement.precision)
    observer = observer_for(plan, target) if observer_for else None
    if isinstance(target, CudaTarget):
        launches = dict(config.staggered(list(plan.distinct_launches().items())))
        # Tuning times kernels on this process's GPU, so no other can help.
        candidates = [tuned(launch, target, partial(time_kernel, launch)) for launch in launches.values()]
        cubins = dict(zip(launches, load_all(candidates, counts, LoadedCubin, _report_kernels, in_parallel=False)))
        program: Runner = CudaProgram(plan, cubins, boundary.written, placement.keeps_results, observer)
    else:
        kernels = dict(config.staggered(list(_cpu_kernels(plan, target, joins_loops=observer is None).items())))
        codes = load_all(list(kernels.values()), counts, LoadedCode, _report_kernels)
        pool = thread_pool(lambda: load(Scheduler(target), Counts(), LoadedCode), target.threads)
        program = Program(plan, dict(zip(kernels, codes)), pool, observer).run
    return with_complex_arrays(program, boundary)


def _cpu_kernels(plan: Plan, target: CpuTarget, joins_loops: bool) -> dict[Kernel | Loop, NumbaKernel]:
    kernels: dict[Kernel | Loop, NumbaKernel] = {}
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


def _report_kernels(done: int, total: int) -> None:
    progress.report(f"{done} of {total} kernels")


def interpreted(
    boundary: Boundary, keeps_results: bool = False, run_graph: Callable[..., list[np.ndarray]] = interpret
) -> Runner:
    """A stand-in for the program that runs the graph, as traced, in NumPy."""

    def run(*inputs: Any) -> list[Any]:
        arrays, count = [*map(np.asarray, inputs)], len(boundary.result_strides)
        for position in boundary.written:
            arrays[position] = arrays[position].copy("K")
        values = run_graph(boundary.graph, arrays)
        results = [allocator(v.type, strides)() for v, strides in zip(boundary.graph.outputs, boundary.result_strides)]
        for result, value in zip(results, values):
            result[...] = value
        for position, value in zip(boundary.written, values[count:]):
            store_changes(inputs[position], arrays[position], value)
        return [*map(to_gpu, results)] if keeps_results else results

    return run
