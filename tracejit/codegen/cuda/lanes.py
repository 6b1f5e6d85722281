"""Chooses how many neighbouring elements a thread moves with one access, and numbers a kernel's points in that unit."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from tracejit.codegen.cuda.scope import CudaScope, is_wide, lane_choices
from tracejit.codegen.cuda.sizes import is_multiple, is_ragged
from tracejit.codegen.vectors import Vector
from tracejit.ir.dtypes import is_float
from tracejit.ir.expressions import Access, Buffer, Read, Role
from tracejit.ir.index import ZERO, Atom, Index, Variable
from tracejit.ir.locality import contiguous_axis, is_long
from tracejit.ir.loops import Kernel

_SHORTEST_PEELED = 64  # vectors in a row, so that its team has a member for each element left at the ends
_REGISTER_BYTES = 4


@dataclass(frozen=True)
class Lanes:
    """`count` neighbouring elements of `axis`.

    A `peeled` axis is not a whole number of aligned vectors, so some elements at its ends are taken one at a time.
    Its vectors start where the counter plus `phase` is a multiple of `count`.
    """

    axis: Variable | None
    count: int = 1
    peeled: bool = False
    phase: Index = ZERO

    def ordered(self, variables: Iterable[Variable]) -> list[Variable]:
        """Return the variables with the axis innermost."""
        return sorted(variables, key=lambda variable: variable is self.axis)

    def extent(self, variable: Variable) -> int:
        """Return a loop's length in vectors. It is the same for every row, whatever its phase."""
        if variable is not self.axis:
            return variable.extent
        return (variable.extent - (self.count - 1 if self.phase != ZERO else 0)) // self.count

    def points(self, variables: Iterable[Variable]) -> int:
        return math.prod(map(self.extent, variables))

    def enter(self, scope: CudaScope, variables: Sequence[Variable], number: Vector) -> CudaScope:
        """Bind `variables` to the point of this number, with the axis spread over the lanes."""
        digits = [Variable(self.extent(variable)) for variable in variables]
        scope = scope.enter(digits, number)
        for variable, digit in zip(variables, digits):
            if variable is self.axis:
                start = scope.counters[digit] * self.count + self.head(scope)
                scope = replace(scope.spread(variable, start, self.count, self.count), phase=self.phase)
            else:
                scope = scope.bind(variable, scope.counters[digit])
        return scope

    def head(self, scope: CudaScope) -> Vector:
        """Return the number of elements before a row's first vector."""
        return scope.first(self.phase * -1 % self.count)

    def width(self, access: Access) -> int:
        """Return the bytes that a thread moves for an access."""
        return access.dtype.itemsize * (self.count if self.axis in access.variables else 1)

    def registers(self, reads: Iterable[Access]) -> int:
        return sum(max(self.width(read) // _REGISTER_BYTES, 1) for read in reads)


def in_memory(accesses: Iterable[Access]) -> list[Read]:
    return [access for access in accesses if isinstance(access, Read) and access.buffer.role is not Role.LOCAL]


def choose_lanes(kernel: Kernel, aligned: frozenset[Buffer]) -> Lanes:
    """Return the most lanes that keep a warp's accesses contiguous.

    An access that cannot be wide takes one instruction for each lane, and each of those touches the sectors of all.
    So one such access leaves the kernel scalar, unless it is a gather, or an operand that all rows share in the cache.
    """
    axis = contiguous_axis(kernel)
    moving = [access for access in in_memory(kernel.reads + kernel.writes) if axis in access.variables]
    if axis is None or not moving or is_long(kernel):  # whose lanes would only multiply its code and its registers
        return Lanes(axis)
    streams = [access for access in moving if not any(axis in value.variables for value in access.offset.lookups())]
    if axis in kernel.inner:
        streams = [access for access in streams if not access.variables.isdisjoint(kernel.axes)] or streams
    for count in min(lane_choices(access.dtype) for access in moving) if streams else ():
        lanes = _vectors(kernel, axis, count, streams[0])
        if lanes and all(is_wide(access, axis, count, aligned, lanes.phase) for access in streams):
            return lanes
    return Lanes(axis)


def rounds_in_order(kernel: Kernel) -> bool:
    """Return whether the order of a kernel's reductions shows in its results."""
    return any(statement.combine and is_float(statement.value.dtype) for statement in kernel.statements)


def _vectors(kernel: Kernel, axis: Variable, count: int, stream: Read) -> Lanes | None:
    """Return how an axis is cut into vectors, if it is whole ones or long enough to peel.

    Peeling nothing changes no sum. So a symbolic length is peeled wherever that spares a class for its multiples.
    """
    lengths, is_row = [axis.extent], kernel.inner == (axis,)
    if bound := kernel.dynamic_bounds.get(axis):
        lengths += [bound.constant, *bound.terms.values()]
    if kernel.axes == (axis,) and not kernel.inner and not kernel.dynamic_bounds:
        return Lanes(axis, count, is_ragged(axis.extent, count)) if axis.extent >= count else None
    steps = {atom: step for atom, step in stream.offset.terms.items() if is_row and atom in kernel.axes}
    if is_row and not bound and not any(is_ragged(step, count) for step in steps.values()):
        if axis.extent >= _SHORTEST_PEELED * count:
            return Lanes(axis, count, is_ragged(axis.extent, count))
        if not rounds_in_order(kernel) and is_ragged(axis.extent, count):
            return None
    odd: dict[Atom, int] = {atom: step % count for atom, step in steps.items() if not is_multiple(step, count)}
    if not odd and all(is_multiple(length, count) for length in lengths):
        return Lanes(axis, count)
    return Lanes(axis, count, True, Index(0, odd)) if is_row and axis.extent >= _SHORTEST_PEELED * count else None
