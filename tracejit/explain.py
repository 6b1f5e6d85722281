"""The report of what a call compiles to."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

from tracejit import pipeline
from tracejit.codegen.cpu.kernel import CpuKernel
from tracejit.codegen.cpu.machine import host_target
from tracejit.codegen.cuda.kernel import CudaKernel, ptx_of
from tracejit.errors import DeviceError, Source
from tracejit.frontend.recording import Recording
from tracejit.ir.graph import Graph
from tracejit.ir.loops import Apply, Role, walk
from tracejit.ir.plan import Launch, LibraryCall, Plan
from tracejit.ir.printer import format_graph
from tracejit.ir.target import H100, CudaTarget, Target
from tracejit.runtime.cuda.driver import gpu
from tracejit.runtime.loader import Counts, fetch

_MOST_LISTED = 60


@dataclass(frozen=True)
class KernelReport:
    kind: str  # "conv", "matmul", "reduce", "scatter", "map" or "copy"
    operations: tuple[str, ...]  # the user's operations that it does
    description: str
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


@dataclass(frozen=True)
class Report:
    name: str
    kernels: tuple[KernelReport, ...]  # the launches of one call, in order
    _graph: Graph | None
    _overview: tuple[str, ...]
    _refusals: tuple[str, ...] = ()
    library_steps: tuple[StepReport, ...] = ()  # of one call, in order
    _listing: tuple[str, ...] = ()

    @cached_property
    def graph(self) -> str:
        """The simplified graph, as text."""
        return format_graph(self._graph) if self._graph else ""

    def summary(self) -> str:
        return "\n".join(self._overview)

    def __str__(self) -> str:
        lines = [self.summary(), *_shortened([f"{number:4}. {line}" for number, line in enumerate(self._listing, 1)])]
        if self._refusals:
            lines += ["Not fused:", *_shortened([f"      {refusal}" for refusal in self._refusals])]
        return "\n".join(lines)

    __repr__ = __str__


def _shortened(lines: list[str]) -> list[str]:
    return (
        lines if len(lines) <= _MOST_LISTED else [*lines[:_MOST_LISTED], f"      and {len(lines) - _MOST_LISTED} more"]
    )


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _named(source: Source) -> str:
    return f"{source.operation} at {source}" if source.line else "the copy of a result"


def _kind(launch: Launch) -> str:
    kernel = launch.kernel
    if kernel.product:
        return "conv" if any("conv" in source.operation for source in kernel.sources) else "matmul"
    if kernel.inner:
        return "scatter" if kernel.ordered else "reduce"
    values = walk(statement.value for statement in kernel.statements)
    return "map" if any(isinstance(value, Apply) for value in values) else "copy"


def _describe(launch: Launch, target: Target) -> KernelReport:
    sources, kind = [source for source in launch.kernel.sources if source.line], _kind(launch)
    operations = tuple(dict.fromkeys(source.operation for source in sources))
    written = {access.buffer for access in launch.kernel.writes if access.buffer.role is not Role.LOCAL}
    results = ", ".join(str(parameter.type) for parameter in launch.parameters if parameter in written)
    lines = ", ".join(dict.fromkeys(map(str, sources)))
    description = f"{kind:<7} {' + '.join(operations) or 'result'} -> {results}" + f"  ({lines})" * bool(lines)
    generated = CudaKernel(launch, target) if isinstance(target, CudaTarget) else CpuKernel(launch, target)
    return KernelReport(kind, operations, description, generated)


def _describe_step(call: LibraryCall) -> StepReport:
    name = getattr(call.op, "name", call.source.operation)
    results = ", ".join(str(view.buffer.type.with_shape(view.shape)) for view in call.results)
    return StepReport(name, f"library {name} -> {results}  ({call.source})")


def describe_steps(plan: Plan, target: Target) -> list[KernelReport | StepReport]:
    """The iterations of a loop share their kernels, and so their reports."""
    shared = {kernel: _describe(launch, target) for kernel, launch in plan.distinct_launches().items()}
    return [_describe_step(step) if isinstance(step, LibraryCall) else shared[step.kernel] for step in plan.launches]


def _target(device: str) -> Target:
    try:
        return host_target() if device == "cpu" else gpu().target
    except DeviceError:
        return H100


def explain(
    name: str, recording: Recording, placement: pipeline.Placement, function: object = None, retraced: str | None = None
) -> Report:
    """`function` lends the names of its parameters. `retraced` completes "It was last traced again because"."""
    if recording.boundary is None:
        return Report(name, (), None, (f"{name} runs in NumPy. {recording.refusal}",))
    boundary = pipeline.optimize(recording.boundary)
    target = _target(placement.device)
    plan = pipeline.make_plan(boundary, target, placement.precision)
    reports = describe_steps(plan, target)
    kernels = tuple(report for report in reports if isinstance(report, KernelReport))
    steps = tuple(report for report in reports if isinstance(report, StepReport))
    repeats = Counter(report.description for report in reports)
    listing = tuple(description + f"  {count:,} times" * (count > 1) for description, count in repeats.items())
    kinds = ", ".join(f"{count} {kind}" for kind, count in Counter(kernel.kind for kernel in kernels).most_common())
    overview = [
        f"{name}: {_counted(len(boundary.graph.nodes), 'operation')} in {_counted(len(kernels), 'kernel')}"
        + f" ({kinds})" * bool(kinds)
        + f" and {_counted(len(steps), 'library step')}" * bool(steps),
        f"Temporaries take {plan.arena_bytes:,} bytes."
        + f" Constants are prepared once, by {_counted(len(plan.setup), 'more kernel')}." * bool(plan.setup),
    ]
    refusals = dict.fromkeys(f"{_named(r.producer)} into {_named(r.consumer)}: {r.reason}" for r in plan.refusals)
    return Report(name, kernels, boundary.graph, tuple(overview), tuple(refusals), steps, listing)
