"""Builds a program that runs from a traced graph: plans it, generates its kernels and loads them."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import Context
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tracejit import config
from tracejit.codegen.choice import Timer, choose_kernels
from tracejit.codegen.cpu.machine import host_target
from tracejit.codegen.cpu.scheduler import Scheduler
from tracejit.errors import DeviceError, Source
from tracejit.ir.assumptions import assuming
from tracejit.ir.executable import Executable
from tracejit.ir.graph import ArrayType, Op, current_builder
from tracejit.ir.index import dense_strides
from tracejit.ir.interpret import interpret
from tracejit.ir.plan import Boundary, Plan
from tracejit.ir.regions import graph_of
from tracejit.ir.sizes import holds
from tracejit.ir.specialize import specialized
from tracejit.ir.target import H100, CpuTarget, Target
from tracejit.passes.graph.stages import cut_into_stages
from tracejit.passes.order import make_plan, optimize
from tracejit.runtime import progress
from tracejit.runtime.devices import to_gpu
from tracejit.runtime.loader import Counts, LoadedCode, load, load_kernels
from tracejit.runtime.memory import allocator
from tracejit.runtime.pairs import with_complex_arrays
from tracejit.runtime.pool import thread_pool
from tracejit.runtime.program import Program
from tracejit.runtime.stages import run_in_turn
from tracejit.runtime.steps import Observer
from tracejit.runtime.variants import PlanVariant, Runner, Variants

_MOST_PLANS = 4  # of one graph, that are kept for further variants of their kernels

# One thread traces or compiles at a time. A fork waits for it, or the child would inherit LLVM's locks held.
compiling = threading.RLock()
os.register_at_fork(before=compiling.acquire, after_in_parent=compiling.release, after_in_child=compiling.release)


@contextmanager
def working_on(name: str) -> Iterator[None]:
    """Enclose the tracing and building of the function of this name."""
    with compiling, config.few_collections(), progress.showing(name):
        yield


class Placement(NamedTuple):
    """Where and how a program runs."""

    device: str = "cpu"
    precision: str = "default"
    keeps_results: bool = False  # on the device, because some input lives there
    awaited: int | None = None  # a result on the device that the caller reads at once, and so gets as a number


Planner = Callable[[Mapping[str, int]], PlanVariant]  # for the values of a graph's symbols


def _under_lock(planner: Planner, values: Mapping[str, int]) -> PlanVariant:
    with compiling:
        return planner(values)


def build(
    boundary: Boundary,
    placement: Placement,
    counts: Counts,
    observer_for: Callable[[Executable], Observer] | None = None,
    planning_again: Callable[[Planner, Mapping[str, int]], PlanVariant] = _under_lock,
) -> Runner:
    """Return the program that runs a traced graph. An observer, made from the plan, sees each of its steps.

    A call whose sizes are of a new class plans the graph again, by `planning_again`, before it changes anything.
    """
    if boundary.outcome:
        between = placement._replace(keeps_results=placement.device == "cuda", awaited=None)
        build_stage = partial(build, counts=counts, observer_for=observer_for, planning_again=planning_again)
        return _in_stages(boundary, lambda stage, is_last: build_stage(stage, placement if is_last else between))
    if not boundary.symbols:
        return _build(boundary, _plan(boundary, placement), placement, counts, observer_for)
    plans: deque[tuple[tuple[str, ...], Plan]] = deque(maxlen=_MOST_PLANS)  # each with its guards

    def variant(values: Mapping[str, int]) -> PlanVariant:
        """Return the program for these sizes. If only some kernel does not suit them, the plan is an earlier one."""
        if (found := next((each for each in plans if holds(each[0], values)), None)) is None:
            with assuming(values) as planning:
                plan = _plan(boundary, placement)
            plans.append(found := (planning.guards, plan))
        with assuming(values) as loading:
            run = _build(boundary, found[1], placement, counts, observer_for)
        return PlanVariant(tuple(dict.fromkeys(found[0] + loading.guards)), run)

    return Variants([*boundary.symbols], variant(boundary.symbols), partial(planning_again, variant)).run


def run_loop(op: Op, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Compile one op for the CPU and run it. Tracing needs that for the results of a long loop."""

    def run() -> list[np.ndarray]:
        types = [ArrayType(x.shape, x.dtype) for x in operands]
        graph = graph_of(lambda *inputs: current_builder().add(op, inputs), types, Source())
        inputs, results = (tuple(dense_strides(x.shape) for x in values) for values in (graph.inputs, graph.outputs))
        program = build(Boundary(graph, inputs, results, ()), Placement(), Counts())
        return program(*[np.array(x, order="C", copy=None) for x in operands])

    return Context().run(run)


def stages_of(boundary: Boundary) -> list[Boundary]:
    """Return the parts of a traced graph that are planned. It is one part unless sizes come from its data."""
    if not boundary.outcome:
        return [boundary]
    return [stage.boundary for stage in cut_into_stages(boundary) if stage.boundary.graph.outputs]


def _in_stages(boundary: Boundary, build_stage: Callable[[Boundary, bool], Runner]) -> Runner:
    """Return the program of a graph that defines sizes. `build_stage(stage, is_last)` gives that of each stage."""
    stages = cut_into_stages(boundary)
    programs = [
        build_stage(stage.boundary, stage is stages[-1]) if stage.boundary.graph.outputs else None for stage in stages
    ]
    return run_in_turn(boundary, stages, programs)


def _plan(boundary: Boundary, placement: Placement) -> Plan:
    progress.report("planning")
    return make_plan(optimize(boundary), _target_of(placement)[0], placement.precision)


def _build(
    boundary: Boundary,
    plan: Plan,
    placement: Placement,
    counts: Counts,
    observer_for: Callable[[Executable], Observer] | None,
) -> Runner:
    executable = choose_kernels(plan, *_target_of(placement), observer_for is None)
    observer = observer_for(executable) if observer_for else None
    program = load_program(executable, counts, boundary.written, placement.keeps_results, observer, placement.awaited)
    return with_complex_arrays(program, boundary)


def _target_of(placement: Placement, needs_gpu: bool = True) -> tuple[Target, Timer | None]:
    """Return the device to compile for, and what times its kernels. Unless it `needs_gpu`, an H100 may stand in."""
    if placement.device == "cpu":
        return host_target(), None
    from tracejit.runtime.cuda import driver, tuning

    try:
        return driver.gpu().target, tuning.trials
    except DeviceError:
        if needs_gpu:
            raise
        return H100, None


def prepare(boundary: Boundary, placement: Placement, needs_gpu: bool = True) -> Executable:
    """Plan an optimized graph and choose its kernels, for a report on them."""
    target, timer = _target_of(placement, needs_gpu)
    return choose_kernels(make_plan(boundary, target, placement.precision), target, timer)


def load_program(
    executable: Executable,
    counts: Counts,
    written: Sequence[int],
    keeps_results: bool = False,
    observer: Observer | None = None,
    awaited: int | None = None,
) -> Runner:
    """Compile or fetch an executable's kernels, and hand it to its device's runtime. It writes the inputs `written`."""
    if isinstance(target := executable.target, CpuTarget):
        codes = load_kernels(executable, counts, LoadedCode, _report_kernels)
        pool = thread_pool(lambda: load(Scheduler(target), Counts(), LoadedCode), target.threads)
        return Program(executable, codes, pool, observer).run
    from tracejit.runtime.cuda import cublas
    from tracejit.runtime.cuda.program import CudaProgram

    cubins = load_kernels(executable, counts, cublas.load, _report_kernels)
    return CudaProgram(executable, cubins, written, keeps_results, observer, awaited)


def _report_kernels(done: int, total: int) -> None:
    progress.report(f"{done} of {total} kernels")


def interpreted(
    boundary: Boundary, keeps_results: bool = False, run_graph: Callable[..., list[np.ndarray]] = interpret
) -> Runner:
    """Return a stand-in for the program that runs the graph, as traced, in NumPy."""
    from tracejit.runtime.copies import store_changes

    if boundary.outcome:
        return _in_stages(boundary, lambda stage, is_last: interpreted(stage, keeps_results and is_last, run_graph))

    def run(*arguments: Any) -> list[Any]:
        count = len(boundary.graph.inputs)
        with assuming(dict(zip(boundary.symbols, arguments[count:]))):
            return run_arrays(specialized(boundary) if boundary.symbols else boundary, arguments[:count])

    def run_arrays(boundary: Boundary, inputs: Sequence[Any]) -> list[Any]:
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
