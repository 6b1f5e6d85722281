"""The template for elementwise kernels. A thread takes a few points, and loads them all before it computes any."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext

from tracejit.codegen.cuda.instructions import WARP
from tracejit.codegen.cuda.lanes import choose_lanes, in_memory
from tracejit.codegen.cuda.pieces import evaluate_all
from tracejit.codegen.cuda.scope import CudaScope, both
from tracejit.codegen.cuda.sizes import is_ragged
from tracejit.codegen.vectors import Vector, intrinsic
from tracejit.ir.assumptions import choice
from tracejit.ir.expressions import Buffer, Role, accesses, is_masked
from tracejit.ir.index import ceil_divide, power_of_two
from tracejit.ir.locality import point_cost
from tracejit.ir.loops import Kernel
from tracejit.ir.sizes import Size

_THREADS = 256
_BUSY_THREADS = 1 << 17
_BYTES_IN_FLIGHT = 32  # of each array, for each thread
_MOST_REPEATS = 8
_MOST_REGISTERS = 48  # that wait for loads
_MOST_COST = 800


def is_map(kernel: Kernel) -> bool:
    return [step.inner_loops for step in kernel.steps] == [False]


class MapTemplate:
    def __init__(self, kernel: Kernel, aligned: frozenset[Buffer]) -> None:
        self._kernel, self._lanes = kernel, choose_lanes(kernel, aligned)
        self._points = self._lanes.points(kernel.axes)
        self._repeats = 1 if kernel.dynamic_bounds else self._choose_repeats()
        is_fixed = type(self._points) is not Size
        self.threads = max(WARP, min(_THREADS, power_of_two(self._points))) if is_fixed else _THREADS
        self.blocks = ceil_divide(self._points, self.threads * self._repeats)

    @choice
    def _choose_repeats(self) -> int:
        """Return the points for each thread: enough to hide memory latency, unless that leaves too few threads."""
        kernel, lanes = self._kernel, self._lanes
        moved = in_memory(kernel.reads + kernel.writes)
        most = min(
            _MOST_REPEATS,
            _BYTES_IN_FLIGHT // max(map(lanes.width, moved), default=1),
            _MOST_REGISTERS // max(lanes.registers(kernel.reads), 1),
            _MOST_COST // (lanes.count * point_cost(kernel)),
        )
        if type(self._points) is not Size:
            most = min(most, self._points // _BUSY_THREADS)
        elif most > 1 and self._points < most * _BUSY_THREADS // 2:
            most = 1
        return max(power_of_two(most + 1) // 2, 1)

    def emit(self, scope: CudaScope) -> None:
        kernel, lanes, total = self._kernel, self._lanes, self._points
        first = scope.block * (self.threads * self._repeats) + scope.thread
        points: list[tuple[CudaScope, Vector | None]] = []
        for repeat in range(self._repeats):
            number, live = first + repeat * self.threads, None
            if is_ragged(total, self.threads * self._repeats):  # a thread past the end redoes the last point
                number, live = intrinsic("smin", number, total - 1), number < total
            points.append((lanes.enter(scope, lanes.ordered(kernel.axes), number), live))
        inside, within = points[0][0], None
        for variable, bound in kernel.dynamic_bounds.items():
            within = both(within, inside.counters[variable] < inside.first(bound))
        with nullcontext() if within is None else scope.builder.if_then(within.value):
            self._compute(points)
        if lanes.peeled:
            (axis,), done = kernel.axes, total * lanes.count
            with scope.builder.if_then((first < axis.extent - done).value):
                self._compute([(scope.bind(axis, first + done), None)])

    def _compute(self, points: Sequence[tuple[CudaScope, Vector | None]]) -> None:
        statements = [s for s in self._kernel.statements if s.target.buffer.role is not Role.LOCAL]
        # A masked store need not read its target.
        values = [s.value.operands[1] if is_masked(s.value) else s.value for s in statements]
        masks = [s.value.operands[0] for s in statements if is_masked(s.value)]
        for scope, _ in points:
            for read in in_memory(accesses([*values, *masks, *[c for s in statements for c in s.target.children]])):
                scope.evaluate(read)
        for scope, live in points:
            scope.store_if(live, list(zip(statements, evaluate_all(scope, values))))
