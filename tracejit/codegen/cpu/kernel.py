"""One launch as a numba function `kernel(arguments, task, scratch, watch)`, which runs one task of it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from llvmlite import ir

from tracejit.codegen.cpu.machine import object_code
from tracejit.codegen.cpu.nest import LoopNest, choose_lanes, transposing_axis
from tracejit.codegen.cpu.product import CpuProductTemplate
from tracejit.codegen.cpu.schemes import choose_scheme, in_phases
from tracejit.codegen.cpu.scope import CpuScope
from tracejit.codegen.cpu.tiling import tile
from tracejit.codegen.cpu.winograd import WinogradTemplate
from tracejit.codegen.keys import describe, kernel_name
from tracejit.codegen.pointers import Pointer
from tracejit.codegen.scope import Scratch
from tracejit.codegen.vectors import INT32, Vector
from tracejit.ir.graph import INT64
from tracejit.ir.index import Variable, ceil_divide, volume
from tracejit.ir.listing import format_launch
from tracejit.ir.locality import contiguous_axis, kernel_work
from tracejit.ir.loops import Kernel, Rewriter
from tracejit.ir.plan import Code, Launch
from tracejit.ir.target import CpuTarget

_TASK_WORK = 1 << 16  # scalar additions: below this, waking another core costs more than it saves
_TASKS_PER_THREAD = 8

_SOURCE = '''\
@numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False, error_model="numpy")
def {name}(arguments, task, scratch, watch):
    """
{listing}
    """
    vector_loops(arguments, task, scratch, watch)  # an intrinsic: the loops above, in explicit vectors
'''


class LoopTemplate:
    """Every kernel that is not a product: a task is a run of the parallel axes."""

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


def _template(kernel: Kernel, target: CpuTarget) -> LoopTemplate | CpuProductTemplate | WinogradTemplate:
    if not kernel.product:
        return LoopTemplate(kernel, target, target.threads)
    scheme = choose_scheme(phased := in_phases(kernel), target)
    return WinogradTemplate(phased, scheme, target) if scheme else CpuProductTemplate(kernel, target)


class NumbaKernel(ABC):
    """`listing` must say all that decides what `emit` writes, since it is the key of the compiled code."""

    def __init__(self, listing: str, target: CpuTarget) -> None:
        self._listing, self.target = listing, target
        self.description = describe(listing, target)
        self._name = kernel_name(self.description)

    @abstractmethod
    def emit(self, scope: CpuScope, table: ir.Value, task: Vector) -> int:
        """Writes the code of a task, and returns how many there are."""

    @staticmethod
    def addresses(builder: ir.IRBuilder, table: ir.Value, count: int) -> list[ir.Value]:
        return [builder.load(builder.gep(table, [INT32(number)])) for number in range(count)]

    @property
    def source(self) -> str:
        listing = "\n".join("    " + line for line in self._listing.splitlines())
        return _SOURCE.format(name=self._name, listing=listing)

    def lower(self) -> tuple[str, Code]:
        """The LLVM module as text, and the kernel's description without its object code."""
        from tracejit.codegen.cpu.compiler import lower_with_numba

        codes = []

        def vector_loops(builder: ir.IRBuilder, arguments: Sequence[ir.Value]) -> None:
            table, task, memory, watch = arguments
            scratch = Scratch(builder, memory)
            scope = CpuScope(builder=builder, pointers={}, target=self.target, scratch=scratch, watch=watch)
            tasks = self.emit(scope, table, Vector(builder, task, INT64))
            codes.append(Code(b"", self._name, tasks, scratch.size))

        return lower_with_numba(_SOURCE.format(name="kernel", listing=""), self._name, vector_loops), codes[0]

    def compile(self) -> Code:
        text, code = self.lower()
        return code._replace(object_code=object_code(text, self.target))


class CpuKernel(NumbaKernel):
    def __init__(self, launch: Launch, target: CpuTarget) -> None:
        super().__init__(format_launch(launch), target)
        self._launch = launch

    def __reduce__(self) -> tuple:
        """For another process to compile. The arguments, which hold constants' data, play no part in that."""
        return CpuKernel, (self._launch._replace(arguments=()), self.target)

    def emit(self, scope: CpuScope, table: ir.Value, task: Vector) -> int:
        template, parameters = _template(self._launch.kernel, self.target), self._launch.parameters
        addresses = self.addresses(scope.builder, table, len(parameters))
        pointers = {p: Pointer(scope.builder, address, p.type.dtype) for p, address in zip(parameters, addresses)}
        template.emit(replace(scope, pointers=pointers).enter(template.task_axes, task))
        return volume(template.task_axes)
