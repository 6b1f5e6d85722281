"""The order of the passes, from a traced graph to a program that runs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tracejit.codegen.cpu.kernel import CpuKernel
from tracejit.codegen.cpu.machine import host_target
from tracejit.codegen.cpu.scheduler import Scheduler
from tracejit.ir.interpret import interpret
from tracejit.ir.plan import Boundary, Plan
from tracejit.ir.target import Target
from tracejit.passes.flatten import flatten
from tracejit.passes.fuse import fuse
from tracejit.passes.layout import assign_layouts, pack_operands
from tracejit.passes.lower import lower
from tracejit.passes.memory import bind, plan_arena, separate_setup
from tracejit.passes.simplify import simplify
from tracejit.passes.split import split_reductions
from tracejit.runtime.loader import Counts, load
from tracejit.runtime.memory import allocator
from tracejit.runtime.pool import thread_pool
from tracejit.runtime.program import Program


def optimize(boundary: Boundary) -> Boundary:
    return replace(boundary, graph=simplify(boundary.graph))


def make_plan(boundary: Boundary, target: Target, precision: str = "default") -> Plan:
    """`boundary` must have been through `optimize`."""
    inputs, outputs, kernels = lower(boundary, target.parallelism, precision)
    assign_layouts(kernels)
    constants, kernels = separate_setup(kernels)
    kernels, refusals = fuse(kernels, target.parallelism)
    packing, kernels = separate_setup(pack_operands(kernels, target))
    setup = tuple(map(bind, flatten(pack_operands(constants, target) + packing)))
    launches = tuple(map(bind, split_reductions(flatten(kernels), target.parallelism)))
    offsets, arena_bytes = plan_arena(setup + launches)
    return Plan(tuple(inputs), tuple(outputs), setup, launches, offsets, arena_bytes, tuple(refusals))


def build(boundary: Boundary, counts: Counts) -> Callable[..., list[np.ndarray]]:
    target = host_target()
    plan = make_plan(optimize(boundary), target)
    kernels = [load(CpuKernel(launch, target), counts) for launch in plan.setup + plan.launches]
    return Program(plan, kernels, thread_pool(lambda: load(Scheduler(target), Counts()), target.threads))


def interpreted(boundary: Boundary) -> Callable[..., list[np.ndarray]]:
    """A stand-in for the program that runs the graph, as traced, in NumPy."""

    def run(*inputs: np.ndarray) -> list[np.ndarray]:
        values, count = interpret(boundary.graph, inputs), len(boundary.result_strides)
        results = [allocator(v.type, strides)() for v, strides in zip(boundary.graph.outputs, boundary.result_strides)]
        contents = values[:count] + [value.copy() for value in values[count:]]
        for array, value in zip([*results, *[inputs[position] for position in boundary.written]], contents):
            array[...] = value
        return results

    return run
