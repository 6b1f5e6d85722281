"""What each kernel and library step of a plan does, in the user's terms."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from tracejit import pipeline
from tracejit.codegen.cpu.kernel import CpuKernel
from tracejit.codegen.cuda.kernel import CudaKernel, ptx_of
from tracejit.errors import Source
from tracejit.explain.words import Line, lines_of
from tracejit.ir.dtypes import complex_dtype
from tracejit.ir.graph import ArrayType
from tracejit.ir.index import Lookup
from tracejit.ir.loops import Apply, Kernel, Role, walk
from tracejit.ir.ops.library import OnPairs, routine_of
from tracejit.ir.plan import Launch, LibraryCall, Plan
from tracejit.ir.target import CudaTarget, Target
from tracejit.runtime.loader import Counts, fetch


@dataclass(frozen=True)
class KernelReport:
    kind: str  # "conv", "matmul", "reduce", "running", "scatter", "map" or "copy"
    operations: tuple[str, ...]  # the user's operations that it does
    description: str
    lines: tuple[Line, ...] = field(repr=False)
    _generated: CpuKernel | CudaKernel = field(repr=False, compare=False)

    @property
    def source(self) -> str:
        return self._generated.source

    @cached_property
    def ptx(self) -> str | None:
        """Of a CUDA kernel, compiled when first asked for. Timing on a GPU may prefer other tiles than these."""
        with pipeline.compiling:
            return ptx_of(fetch(self._generated, Counts())) if isinstance(self._generated, CudaKernel) else None


@dataclass(frozen=True)
class StepReport:
    """A call to NumPy or SciPy between kernels."""

    operation: str
    description: str
    lines: tuple[Line, ...] = field(repr=False)


def renaming(launch: Launch) -> Callable[[Source], Source]:
    """From the sources that a kernel was planned for to those of one launch of it."""
    renamed = launch.renamed or {}

    def rename(source: Source) -> Source:
        if source.operation != "pack":
            return renamed.get(source, source)
        packing = (new._replace(operation="pack") for old, new in renamed.items() if old[:2] == source[:2])
        return next(packing, source)

    return rename


def sources_of(step: Launch | LibraryCall) -> tuple[Source, ...]:
    if isinstance(step, LibraryCall):
        return (step.source,)
    return tuple(map(renaming(step), step.kernel.sources)) if step.renamed else step.kernel.sources


def type_text(type: ArrayType, kernel: Kernel) -> str:
    """An extent that changes from launch to launch is planned as a bound, which would mean nothing to the user."""
    bounds = {
        atom.extent - 1 for limit in kernel.dynamic_bounds.values() for atom in limit.terms if isinstance(atom, Lookup)
    }
    return f"{type.dtype}[{','.join('n' if extent in bounds else str(extent) for extent in type.shape)}]"


def result_types(step: Launch | LibraryCall) -> list[str]:
    if isinstance(step, LibraryCall):
        types, routine = (
            [view.buffer.type.with_shape(view.shape) for view in step.results],
            routine_of(step.op),
        )
        paired = routine.paired[len(step.operands) :] if isinstance(routine, OnPairs) else [False] * len(types)
        return [str(ArrayType(t.shape[:-1], complex_dtype(t.dtype)) if both else t) for t, both in zip(types, paired)]
    written = {access.buffer for access in step.kernel.writes if access.buffer.role is not Role.LOCAL}
    # Stores at several offsets of one array are several parameters.
    arrays = {buffer: p.type for p, (buffer, _) in zip(step.parameters, step.arguments) if p in written}
    return [type_text(type, step.kernel) for type in arrays.values()]


def _kind(kernel: Kernel) -> str:
    if kernel.product:
        return "conv" if any("conv" in source.operation for source in kernel.sources) else "matmul"
    if kernel.inner:
        return "running" if kernel.is_cumulative else "scatter" if kernel.ordered else "reduce"
    values = walk(statement.value for statement in kernel.statements)
    return "map" if any(isinstance(value, Apply) for value in values) else "copy"


def _describe_launch(launch: Launch, generated: CpuKernel | CudaKernel) -> KernelReport:
    sources, kind = [source for source in sources_of(launch) if source.line], _kind(launch.kernel)
    operations, lines = tuple(dict.fromkeys(source.operation for source in sources)), lines_of(sources)
    description = f"{kind:<7} {' + '.join(operations) or 'result'} -> {', '.join(result_types(launch))}"
    places = f"  ({', '.join(map(str, lines))})" * bool(lines)
    return KernelReport(kind, operations, description + places, lines, generated)


def _describe_call(call: LibraryCall) -> StepReport:
    name = getattr(call.op, "name", call.source.operation)
    description = f"library {name} -> {', '.join(result_types(call))}  ({call.source})"
    return StepReport(name, description, lines_of([call.source]))


def describe_steps(plan: Plan, target: Target) -> list[KernelReport | StepReport]:
    """One for each of `plan.steps()`. The turns of a Python loop share their kernels, and so their reports."""
    generated = {
        kernel: CudaKernel(launch, target) if isinstance(target, CudaTarget) else CpuKernel(launch, target)
        for kernel, launch in plan.distinct_launches().items()
    }
    shared: dict[tuple, KernelReport | StepReport] = {}
    reports = []
    for step in plan.steps():
        if isinstance(step, LibraryCall):
            results = [(view.shape, view.buffer.type.dtype) for view in step.results]
            if (key := (getattr(step.op, "name", None), step.source, *results)) not in shared:
                shared[key] = _describe_call(step)
        elif (key := (step.kernel, *sources_of(step))) not in shared:
            shared[key] = _describe_launch(step, generated[step.kernel])
        reports.append(shared[key])
    return reports
