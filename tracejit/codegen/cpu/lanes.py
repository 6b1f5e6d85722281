"""Chooses how wide a loop nest's vectors are, and which of its accesses need more than a plain load or store."""

from __future__ import annotations

import operator

from tracejit.ir.assumptions import choice
from tracejit.ir.expressions import TRUE, Expression, Position, Read, Role
from tracejit.ir.index import Variable, power_of_two, volume
from tracejit.ir.locality import is_long, varying_cost
from tracejit.ir.loops import Kernel
from tracejit.ir.sizes import Size, lowest
from tracejit.ir.target import CpuTarget

_STREAMED_BYTES = 24 << 20
_MANY_ROWS = 8


def may_reach(size: int, bound: int) -> bool:
    """Return whether a size is at least `bound`, as a symbolic one is taken to be. Only speed may rest on it."""
    return type(size) is Size or size >= bound


def _varying(kernel: Kernel, axis: Variable | None) -> list[Expression]:
    return [e for e in kernel.expressions if axis in e.variables and not isinstance(e, Position)]


def register_lanes(kernel: Kernel, axis: Variable | None, target: CpuTarget) -> int:
    """Return how many lanes to use: as many as one register holds of the widest value."""
    return min((target.lanes(expression.dtype) for expression in _varying(kernel, axis)), default=1)


@choice
def choose_lanes(kernel: Kernel, axis: Variable | None, target: CpuTarget, in_tile: bool = False) -> int:
    """Return the width of a step along `axis`.

    Several registers a step hide latency, until they spill or only make the code longer. A short axis leaves out the
    lanes that it could not fill, which would only add zeros to a sum. A copy `in_tile` of a product has no classes.
    """
    if axis is None:
        return 1
    varying = _varying(kernel, axis)
    lanes = register = register_lanes(kernel, axis, target)
    reads = [e for e in varying if isinstance(e, Read) and e.buffer.role is not Role.LOCAL]
    strides = [1 if read.mask is TRUE and read.offset.wrap(axis) else read.offset.stride(axis) for read in reads]
    reductions = max(sum(bool(s.combine) for s in step.statements) for step in kernel.steps)
    cost = varying_cost(kernel.expressions)
    if is_long(kernel):
        lanes *= 4  # which its pieces take in turn
    elif cost <= 400 and all(stride in (-1, 0, 1, 2) for stride in sorted(strides, key=lambda x: type(x) is Size)):
        lanes *= 4 if cost <= 100 and reductions <= 2 else 2
    if type(axis.extent) is not Size:
        return min(lanes, power_of_two(axis.extent))
    if in_tile:
        return max(register, power_of_two(int(min(lanes, max(lowest(axis.extent), 1))) + 1) // 2)
    return register if has_rows(kernel, axis) and axis.extent <= register else lanes


def has_rows(kernel: Kernel, axis: Variable) -> bool:
    """Return whether the loop over `axis` runs so often that the cost of starting and ending it matters."""
    return may_reach(volume(v for v in kernel.axes + kernel.inner if v is not axis), _MANY_ROWS)


def is_one_step(kernel: Kernel, axis: Variable, lanes: int, target: CpuTarget) -> bool:
    """Return whether the code may rely on one step covering a symbolic axis. Only that answer has a hard guard."""
    if type(axis.extent) is not Size or not has_rows(kernel, axis):
        return False
    if lanes > register_lanes(kernel, axis, target) and updates_in_place(kernel, axis):
        return False
    return choice(operator.le)(axis.extent, lanes) and axis.extent <= lanes


def updates_in_place(kernel: Kernel, axis: Variable) -> bool:
    """Return whether a kernel reads an array that it stores to along `axis`.

    A load then waits for any masked store that spans it, so the masks should overhang a row by little.
    """
    stored = {access.buffer for access in kernel.writes if axis in access.variables}
    return any(read.buffer in stored and read.buffer.role is not Role.LOCAL for read in kernel.reads)


def transposing_axis(kernel: Kernel, axis: Variable | None) -> Variable | None:
    """Return an axis along which some read is contiguous, though it is strided along the vector's."""
    if axis is None or kernel.inner or not may_reach(axis.extent, 4):
        return None
    return next((v for v in reversed(kernel.axes) if may_reach(v.extent, 4) and crosswise(kernel, axis, v)), None)


def crosswise(kernel: Kernel, axis: Variable, other: Variable) -> list[Read]:
    """Return the reads that are contiguous along `other`, and far from it along `axis`."""
    return [
        read
        for read in kernel.reads
        if isinstance(read, Read) and not read.offset.lookups() and not {axis, other} & read.mask.variables
        if read.offset.is_contiguous(other) and (stride := read.offset.stride(axis)) is not None
        if type(stride) is Size or abs(stride) > 3
    ]


@choice
def streamed(kernel: Kernel, axis: Variable, lanes: int) -> set[Read]:
    """Return the stores that fill whole cache lines of more memory than the cache could keep."""
    read = {access.buffer for access in kernel.reads}
    return {
        target
        for target, _, combine in kernel.statements
        if isinstance(target, Read) and not combine and target.buffer not in read and target.mask is TRUE
        if target.offset.is_contiguous(axis) and target.dtype.kind != "b" and not target.offset.lookups()
        for size in [target.dtype.itemsize]
        if lanes * size % 64 == 0
        if all(type(f) is Size or f * size % 64 == 0 for atom, f in target.offset.terms.items() if atom is not axis)
        if volume(target.variables) * size >= _STREAMED_BYTES
    }
