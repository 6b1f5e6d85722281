"""What each kernel and library step of a plan does, in the user's terms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tracejit import migrations, pipeline
from tracejit.codegen.cpu.kernel import NumbaKernel
from tracejit.codegen.source.modules import cpu_module, cuda_module
from tracejit.errors import Source
from tracejit.explain.words import Line, lines_of
from tracejit.ir.assumptions import assuming, present_values
from tracejit.ir.collectives import Sorted
from tracejit.ir.dtypes import complex_dtype
from tracejit.ir.executable import Compilable, Executable
from tracejit.ir.expressions import Apply, Buffer, Role, walk
from tracejit.ir.graph import ArrayType, has_sizes
from tracejit.ir.listing import format_launch
from tracejit.ir.loops import Kernel
from tracejit.ir.ops.library import OnPairs, routine_of
from tracejit.ir.plan import Launch, LibraryCall
from tracejit.ir.routines import RoutineKernel
from tracejit.ir.sizes import substituted, value_of
from tracejit.ir.specialize import specialized
from tracejit.ir.target import CudaTarget
from tracejit.runtime.loader import Counts, fetch
from tracejit.runtime.shells import fetch_shell

THROUGH_CUPY, THROUGH_THE_HOST = "through CuPy", "through the host"


@dataclass(frozen=True)
class KernelReport:
    kind: str  # "conv", "matmul", "reduce", "running", "scatter", "routine", "map" or "copy"
    operations: tuple[str, ...]  # the user's operations that it does
    description: str
    lines: tuple[Line, ...] = field(repr=False)
    _launch: Launch = field(repr=False, compare=False)
    _code: Compilable = field(repr=False, compare=False)
    _sizes: tuple[tuple[str, int], ...] = field(default=(), repr=False, compare=False)  # the symbols' values

    @cached_property
    def source(self) -> str:
        """A Python module with the kernel as plain loops under `@numba.njit` or `@cuda.jit`."""
        with assuming(dict(self._sizes)):
            return cpu_module(self._launch) if isinstance(self._code, NumbaKernel) else cuda_module(self._launch)

    @property
    def listing(self) -> str:
        """The kernel's loop IR, as text."""
        with assuming(dict(self._sizes)):
            return format_launch(self._launch)

    @cached_property
    def llvm(self) -> str | None:
        """The LLVM module that is compiled for a CPU kernel. For a kernel in a small loop, it is the whole loop's."""
        with pipeline.compiling, assuming(dict(self._sizes)):
            return self._code.llvm(fetch_shell) if isinstance(self._code, NumbaKernel) else None

    @cached_property
    def ptx(self) -> str | None:
        """The PTX of a CUDA kernel, which is compiled, and on a GPU tuned, when it is first asked for."""
        if isinstance(self._code, NumbaKernel):
            return None
        from tracejit.codegen.cuda.kernel import ptx_of

        with pipeline.compiling, assuming(dict(self._sizes)):
            return ptx_of(fetch(self._code, Counts()))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migrations.kernel_report(state))


@dataclass(frozen=True)
class StepReport:
    """A call to NumPy or SciPy between kernels."""

    operation: str
    description: str
    lines: tuple[Line, ...] = field(repr=False)
    route: str = ""  # in a program on the GPU, THROUGH_CUPY or THROUGH_THE_HOST


def renaming(launch: Launch) -> Callable[[Source], Source]:
    """Return the map from the sources that a kernel was planned for to those of one launch of it."""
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


def type_text(type: ArrayType) -> str:
    """Return a type on this call as text, with "n" for an extent that changes from launch to launch."""
    extents = [substituted(extent, present_values()) for extent in type.shape]
    return f"{type.dtype}[{','.join('n' if has_sizes(extent) else str(extent) for extent in extents)}]"


def result_types(step: Launch | LibraryCall) -> list[str]:
    if isinstance(step, LibraryCall):
        types, routine = (
            [view.buffer.type.with_shape([*map(value_of, view.shape)]) for view in step.results],
            routine_of(step.op),
        )
        paired = routine.paired[len(step.operands) :] if isinstance(routine, OnPairs) else [False] * len(types)
        return [str(ArrayType(t.shape[:-1], complex_dtype(t.dtype)) if both else t) for t, both in zip(types, paired)]
    written = {access.buffer for access in step.kernel.writes if access.buffer.role is not Role.LOCAL}
    # Stores at several offsets of one array are several parameters.
    arrays = {buffer: p.type for p, (buffer, _) in zip(step.parameters, step.arguments) if p in written}
    return [type_text(type) for type in arrays.values()]


def _kind(kernel: Kernel) -> str:
    if isinstance(kernel, RoutineKernel):
        return "routine"
    if kernel.product or kernel.chain:
        return "conv" if any("conv" in source.operation for source in kernel.sources) else "matmul"
    if any(isinstance(collective, Sorted) for collective in kernel.collectives):
        return "sort"
    if kernel.inner:
        return "running" if kernel.is_cumulative else "scatter" if kernel.ordered else "reduce"
    values = walk(statement.value for statement in kernel.statements)
    return "map" if any(isinstance(value, Apply) for value in values) else "copy"


def _describe_launch(launch: Launch, code: Compilable) -> KernelReport:
    sources, kind = [source for source in sources_of(launch) if source.line], _kind(launch.kernel)
    operations, lines = tuple(dict.fromkeys(source.operation for source in sources)), lines_of(sources)
    description = f"{kind:<7} {' + '.join(operations) or 'result'} -> {', '.join(result_types(launch))}"
    places = f"  ({', '.join(map(str, lines))})" * bool(lines)
    # A report must not keep the constants' data alive.
    layouts = tuple((Buffer(buffer.type, strides=buffer.strides), offset) for buffer, offset in launch.arguments)
    sizes = tuple(present_values().items())
    return KernelReport(kind, operations, description + places, lines, launch._replace(arguments=layouts), code, sizes)


def _route(call: LibraryCall) -> str:
    from tracejit.runtime.cuda.library import cupy_form

    return THROUGH_CUPY if cupy_form(call.op, specialized([view.shape for view in call.operands])) else THROUGH_THE_HOST


def describe_step(name: str, results: Sequence[str], source: Source, route: str) -> StepReport:
    words = filter(None, [f"library {name} -> {', '.join(results)}", route])
    return StepReport(name, f"{', '.join(words)}  ({source})", lines_of([source]), route)


def _describe_call(call: LibraryCall, route: str) -> StepReport:
    return describe_step(getattr(call.op, "name", call.source.operation), result_types(call), call.source, route)


def describe_steps(executable: Executable) -> list[KernelReport | StepReport]:
    """Return a report for each of `plan.steps()`.

    The iterations of a Python loop share their kernels, and so their reports.
    """
    shared: dict[tuple, KernelReport | StepReport] = {}
    reports = []
    for step, code in executable.steps():
        if isinstance(step, LibraryCall):
            results = [(view.shape, view.buffer.type.dtype) for view in step.results]
            route = _route(step) if isinstance(executable.target, CudaTarget) else ""
            if (key := (getattr(step.op, "name", None), step.source, route, *results)) not in shared:
                shared[key] = _describe_call(step, route)
        elif (key := (step.kernel, id(code), *sources_of(step))) not in shared:
            assert code is not None
            shared[key] = _describe_launch(step, code)
        reports.append(shared[key])
    return reports
