"""The register tile that does the arithmetic of every matmul and convolution."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tracejit.codegen.cpu.scope import CpuScope
from tracejit.codegen.pointers import Pointer
from tracejit.codegen.vectors import Slot, Vector, constant, intrinsic, loop
from tracejit.ir.index import ceil_divide, power_of_two
from tracejit.ir.target import CpuTarget

_MOST_UNROLLED = 112  # multiply-adds in one iteration; with more, LLVM's scheduler starts to spill
_MOST_ROWS = 8  # each needs a general register for its pointer


class DepthLoop(NamedTuple):
    trips: Vector | int
    left_step: int
    right_step: int


def tile_height(target: CpuTarget, dtype: np.dtype, width: int, rows: int) -> int:
    """As many rows as leave registers for a line of the right operand, and that waste the least."""
    vectors = width // target.lanes(dtype)
    # NEON multiplies by a lane of another register, so it holds every left element at once.
    most = (target.registers - vectors - 1) // (vectors + (not target.is_x86))
    most = min(most, _MOST_ROWS)
    return min(range(most, most // 2, -1), key=lambda height: ceil_divide(rows, height) * (height + 1))


def multiply(
    scope: CpuScope, rows: Sequence[Pointer], panel: Pointer, width: int, depth: Sequence[DepthLoop]
) -> list[Vector]:
    """For each row and then each vector of the panel, the sum over `depth` of an element times that vector."""
    lanes = scope.target.lanes(panel.dtype)
    zero = constant(scope.builder, 0, panel.dtype, lanes)
    sums = [[Slot(zero) for _ in range(0, width, lanes)] for _ in rows]

    def unrolled(left: Vector, right: Vector, steps: list[tuple[int, int]]) -> None:
        starts, line = [row + left for row in rows], panel + right
        totals = [[slot.get() for slot in row] for row in sums]
        for left_step, right_step in steps:
            weights = [(line + (right_step + column)).load(lanes) for column in range(0, width, lanes)]
            for number, start in enumerate(starts):
                element = (start + left_step).load().splat(lanes)
                totals[number] = [intrinsic("fmuladd", element, w, t) for w, t in zip(weights, totals[number])]
        for slots, row in zip(sums, totals):
            for slot, total in zip(slots, row):
                slot.set(total)

    loops, steps, most_steps = _merged(depth), [(0, 0)], _MOST_UNROLLED // (len(rows) * len(sums[0]))
    while loops and isinstance(trips := loops[-1].trips, int) and trips * len(steps) <= most_steps:
        steps = _repeated(steps, loops.pop(), trips)

    def nest(level: int, left: Vector, right: Vector) -> None:
        if level == len(loops):
            unrolled(left, right, steps)
            return
        this, done = loops[level], 0
        if level == len(loops) - 1 and (factor := power_of_two(min(most_steps, 8) // len(steps) + 1) // 2) > 1:
            done = this.trips & -factor  # type: ignore[assignment]
            with loop(scope.builder, 0, done, factor) as k:
                unrolled(left + k * this.left_step, right + k * this.right_step, _repeated(steps, this, factor))
        if isinstance(this.trips, Vector) or done < this.trips:
            with loop(scope.builder, done, this.trips) as k:
                nest(level + 1, left + k * this.left_step, right + k * this.right_step)

    nest(0, scope.number(0), scope.number(0))
    return [slot.get() for row in sums for slot in row]


def _repeated(steps: list[tuple[int, int]], outer: DepthLoop, count: int) -> list[tuple[int, int]]:
    return [(a + k * outer.left_step, b + k * outer.right_step) for k in range(count) for a, b in steps]


def _merged(depth: Sequence[DepthLoop]) -> list[DepthLoop]:
    loops: list[DepthLoop] = []
    for inner in depth:
        trips, left_step, right_step = inner
        if loops and isinstance(trips, int) and loops[-1][1:] == (trips * left_step, trips * right_step):
            inner = inner._replace(trips=loops.pop().trips * trips)
        loops.append(inner)
    return loops
